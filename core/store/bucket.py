"""Implements a store in a bucket or a Databricks volume, through fsspec."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuflow.core import clock
from gpuflow.core.errors import BadInput, GpuflowError, TryAgain, describe, is_disk_full
from gpuflow.core.home import scratch_folder
from gpuflow.core.store.base import Store
from gpuflow.training.formats.grant import Grant, Scope
from gpuflow.training.formats.storage import in_parallel

_SIGNED_SECONDS = 6 * 3600
_LONGEST_GRANT_SECONDS = 36 * 3600


class BucketStore(Store):
    poll_seconds = 5.0

    def __init__(self, location: str) -> None:
        self.location = location
        self._fs, self._root = open_filesystem(location, "store")

    def read(self, key: str) -> bytes | None:
        with self._reaching(), suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._path(key)))
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._reaching():
            self._fs.pipe_file(self._path(key), data)

    def create(self, key: str, data: bytes) -> bool:
        try:
            with self._reaching():
                self._fs.pipe_file(self._path(key), data, mode="create")
        except TryAgain:
            # The refusal takes many forms, and may be of our own write, sent twice.
            if (found := self.read(key)) is None:
                raise
            return found == data
        return True

    def create_from(self, path: Path, key: str) -> bool:
        try:
            with self._reaching():
                self._fs.put_file(str(path), self._path(key), mode="create")
        except TryAgain:
            with self._reaching():
                if self._fs.exists(self._path(key)):
                    return False
            raise
        return True

    def upload(self, path: Path, key: str) -> None:
        with self._reaching():
            self._fs.put_file(str(path), self._path(key))

    @contextmanager
    def fetched(self, key: str) -> Iterator[Path]:
        with scratch_folder() as folder:
            path = folder / "file"
            with self._reaching():
                try:
                    self._fs.get_file(self._path(key), str(path))
                except FileNotFoundError:
                    path.unlink(missing_ok=True)
            yield path

    def children(self, prefix: str) -> list[str]:
        top = self._path(prefix)
        with self._reaching(), suppress(FileNotFoundError):
            names = {name.removeprefix(top).strip("/") for name in self._fs.ls(top, detail=False)}
            return sorted(names - {""})
        return []

    def sizes(self, prefix: str) -> dict[str, int]:
        top = self._path(prefix) + "/"
        with self._reaching():
            found = self._fs.find(top, detail=True)
        # Asked for what is below a file, s3fs answers with that file. A mount of the bucket makes
        # an empty object for each folder.
        below = {n: info for n, info in found.items() if n.startswith(top) and n[-1] != "/"}
        return {name.removeprefix(top): info["size"] for name, info in below.items()}

    def delete(self, key: str) -> None:
        # Not rm(), which would read brackets and stars in a user's file name as a pattern.
        below = [f"{key}/{name}" for name in self.sizes(key)]
        in_parallel(self._delete_one, below)
        # The key itself last: a file, or in a volume the folders that are now empty.
        self._delete_one(key)

    def _delete_one(self, key: str) -> None:
        with self._reaching(), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(key))

    def signed_url(self, key: str) -> str | None:
        if self.location.startswith(("gs://", "gcs://")):
            from gpuflow.core.store.gcs import token_url

            return token_url(self.url(key))
        if self.location.startswith("s3://"):
            bucket, _, name = self._path(key).partition("/")
            where = {"Bucket": bucket, "Key": name}
            return str(self._s3.generate_presigned_url("get_object", where, _SIGNED_SECONDS))
        with self._reaching():
            return str(self._fs.sign(self._path(key), expiration=_SIGNED_SECONDS))

    def grant(self, scope: Scope, until: float) -> Grant:
        # S3 allows no more, and no other cloud's should lie about for longer.
        until = min(until, clock.now() + _LONGEST_GRANT_SECONDS)
        scheme, _, path = self.location.partition("://")
        if scheme == "s3":
            from gpuflow.core.store.s3 import federated_grant

            return federated_grant(path, scope, until)
        if scheme == "oci":
            with self._reaching():
                return self._fs.grant(self._root, scope, until)  # type: ignore[no-any-return]
        from gpuflow.core.store.gcs import downscoped_grant

        return downscoped_grant(path, scope)

    @cached_property
    def _s3(self) -> Any:
        from gpuflow.core.store.s3 import regional_client

        return regional_client(self._root.partition("/")[0])

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise GpuflowError(
                f"The store {self.location} refused access ({error}). Check your credentials."
            ) from error
        except Exception as error:
            # Each SDK has its own errors for a network fault or an expired sign-in.
            if is_disk_full(error):
                raise
            raise TryAgain(f"The store {self.location} failed: {describe(error)}") from error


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
    """Return the location's fsspec file system, and its path in that."""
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
