"""Opens fsspec file systems, naming the extra that a missing one belongs to."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from gpuflow.core.errors import BadInput, describe

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_PACKAGES = {
    "gs": ("gcsfs", "gcp"),
    "gcs": ("gcsfs", "gcp"),
    "s3": ("s3fs", "aws"),
    "s3a": ("s3fs", "aws"),
    "oci": ("ocifs", "oci"),
    "databricks": ("databricks", "databricks"),
}


def require_extra(url: str, field: str) -> None:
    scheme = url.partition("://")[0]
    if scheme in _PACKAGES and find_spec(_PACKAGES[scheme][0]) is None:
        package, extra = _PACKAGES[scheme]
        raise BadInput(
            f"{field}: {scheme}:// needs {package}, which is not installed. "
            f"Install gpuflow with its {extra} extra, gpuflow[{extra}]."
        )


def open_filesystem(location: str, field: str) -> tuple[AbstractFileSystem, str]:
    """The file system, and the location's path in it."""
    import fsspec

    require_extra(location, field)
    if location.startswith("databricks://"):
        from gpuflow.core.store.databricks import VolumeFileSystem

        fsspec.register_implementation("databricks", VolumeFileSystem, clobber=True)
    if location.startswith("oci://"):
        from gpuflow.core.store.oci import BucketFileSystem

        # After the import, because importing ocifs registers its own.
        fsspec.register_implementation("oci", BucketFileSystem, clobber=True)
    if "://" not in location:
        return fsspec.filesystem("file"), str(Path(location).absolute())
    try:
        # Other processes write there too, so listings must never be remembered.
        filesystem, path = fsspec.url_to_fs(location, use_listings_cache=False)
    except Exception as error:
        # Each back end has its own errors for bad settings and missing credentials.
        raise BadInput(f"{field}: {location} cannot be opened: {describe(error)}") from None
    return filesystem, path
