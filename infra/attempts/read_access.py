"""Gives an attempt's nodes the right to read its inputs in their buckets, and nothing else."""

from __future__ import annotations

import json
from dataclasses import asdict

from gpuflow.core import clock
from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, Superseded
from gpuflow.core.store import Store
from gpuflow.core.store.bucket import BucketStore
from gpuflow.training.formats.inputs import READ_ACCESS, Listing, listing_key, signatures_key
from gpuflow.training.formats.launch import Launch

# S3 allows a presigned URL no longer life. A job may wait that long in a queue.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 900, 7 * 86400


async def with_read_access(store: Store, launch: Launch, secrets: dict[str, str]) -> dict[str, str]:
    if not any(each.origin == "bucket" for each in launch.inputs):
        return secrets
    return secrets | {READ_ACCESS: await to_thread_shielded(_read_access, store, launch)}


def _read_access(store: Store, launch: Launch) -> str:
    seconds = int(min(max(launch.stop_at - clock.now(), _SHORTEST_SECONDS), _LONGEST_SECONDS))
    folder, granted = str(launch.keys.inputs), {}
    for pinned in (each for each in launch.inputs if each.origin == "bucket"):
        if (listed := store.read(key := listing_key(folder, pinned.name))) is None:
            raise GpuflowError(f"{store.url(key)} is missing from the store")
        paths = [file.path for file in Listing.load(listed).files]
        try:
            bucket = BucketStore(pinned.folder)
            access, signatures = bucket.read_access(paths, pinned.is_one_file, seconds)
        except Superseded:
            raise
        except GpuflowError as error:
            problem = f"{pinned.field}: the nodes cannot be given access to {pinned.source}"
            raise type(error)(f"{problem}. {error}") from None
        if signatures:
            store.write(signatures_key(folder, pinned.name), signatures)
        granted[pinned.name] = asdict(access)
    return json.dumps(granted)
