"""Opens a store: the folder or bucket that holds runs, shards, checkpoints and models."""

from __future__ import annotations

import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from gpuflow.core.errors import BadInput, GpuflowError
from gpuflow.core.home import gpuflow_home
from gpuflow.core.job.fields import is_url
from gpuflow.core.store import keys
from gpuflow.core.store.base import Store
from gpuflow.core.store.bucket import BucketStore
from gpuflow.core.store.filesystems import ENDPOINT_SCHEMES
from gpuflow.core.store.folder import FolderStore
from gpuflow.core.store.oci_sign_in import remember_sign_in
from gpuflow.training.formats.files import dump_versioned, load_versioned

if TYPE_CHECKING:
    from gpuflow.core.job.schema import Job

__all__ = [
    "Store",
    "is_bucket",
    "keys",
    "known_store_id",
    "open_existing_store",
    "open_store",
    "require_store",
    "require_writable",
    "store_id",
    "store_of",
]

_ID_FORMAT = 1
# The file systems whose create mode is a conditional write, which leases depend on.
_SCHEMES = ("gs", "gcs", "s3", *ENDPOINT_SCHEMES, "oci", "az")


def is_bucket(location: str | None) -> bool:
    return bool(location and is_url(location) and not location.startswith("file://"))


def open_store(location: str | None) -> Store:
    if location and is_bucket(location):
        if location.partition("://")[0] not in _SCHEMES:
            kinds = "a folder or a gs://, s3://, s3+https://, az:// or oci:// URL"
            raise BadInput(f"store: should be {kinds}, not {location}")
        return BucketStore(location.rstrip("/"))
    folder = Path(location.removeprefix("file://")) if location else gpuflow_home() / "store"
    return FolderStore(folder.expanduser().absolute())


def store_of(job: Job) -> Store:
    """Open a job's store. On OCI, a bucket is reached with the sign-in of the job's target."""
    found = (target.sign_in_for(job.store or "") for target in job.targets().values())
    if settings := next(filter(None, found), None):
        remember_sign_in(str(job.store), settings)
    return open_store(job.store)


def require_store(store: Store) -> None:
    """Refuse a place that holds no store, where an empty listing would pass for good news."""
    folders = keys.RUNS, keys.CLUSTERS, keys.MODELS, keys.SHARDS
    if not any(map(store.children, folders)) and store.read(keys.STORE_ID) is None:
        raise BadInput(
            f"There is no store at {store.location}. Give --store the `store` of your job."
        )


def open_existing_store(location: str | None) -> Store:
    """Open a store to list what it has. The default one may not have been used yet."""
    store = open_store(location)
    if location:
        require_store(store)
    return store


def store_id(store: Store) -> str:
    """Return the id that tags this store's cloud resources, creating it on first use."""
    if known_store_id(store) is None:
        store.create(keys.STORE_ID, dump_versioned({"id": uuid.uuid4().hex[:16]}, _ID_FORMAT))
    if (known := known_store_id(store)) is None:
        raise GpuflowError(f"{store.url(keys.STORE_ID)} was written, and cannot be read back")
    return known


def known_store_id(store: Store) -> str | None:
    if (data := store.read(keys.STORE_ID)) is None:
        return None
    return str(load_versioned(data, _ID_FORMAT, store.url(keys.STORE_ID))["id"])


def require_writable(store: Store) -> None:
    """Try what a run depends on, above all that a second exclusive create is refused."""
    key = keys.probe(uuid.uuid4().hex)
    try:
        exclusive = store.create(key, b"first") and not store.create(key, b"second")
        store.delete(key)
    except (OSError, GpuflowError) as error:
        raise BadInput(f"store: {store.location} cannot be written to: {error}") from None
    if not exclusive:
        raise BadInput(f"store: {store.location} has no conditional writes, which leases need")
