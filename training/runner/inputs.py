"""Brings a node the code, the shards and the models that its program reads."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..formats.events import Journal
from ..formats.files import has_checksum, partial_path
from ..formats.launch import NodeShare, StoreKeys
from ..formats.storage import Storage
from .failure import Failure
from .threads import in_parallel
from .unpack import unpack_code


def fetch_code(store: Storage, key: str, folder: Path) -> None:
    """Code that is there stays, with whatever an earlier attempt has saved beside it."""
    if not folder.exists():
        archive, scratch = partial_path(folder), partial_path(folder)
        store.download(key, archive)
        unpack_code(str(archive), str(scratch))
        scratch.rename(folder)
        archive.unlink()


def fetch_shards(
    store: Storage, keys: StoreKeys, share: NodeShare, folder: Path, journal: Journal, room: int
) -> dict[str, int]:
    """Those that the node lacks, if its disk has `room` times their size."""
    folder.mkdir(parents=True, exist_ok=True)
    sound = in_parallel(_keep_if_sound, (folder / name for name in share.shards))
    lacking = [name for name, size in zip(share.shards, sound, strict=True) if size is None]
    total, sizes = share.shard_bytes - sum(filter(None, sound)), []
    if room * total > (free := shutil.disk_usage(folder).free):
        raise Failure(
            f"its shards need {room * total / 1e9:.3g} GB, and the disk that holds {folder} has "
            f"{free / 1e9:.3g} GB free. Free some space, or add nodes."
        )

    def fetch(name: str) -> bool:
        with suppress(FileNotFoundError):
            store.download(f"{keys.shards}/{name}", folder / name)
        if (size := _keep_if_sound(folder / name)) is not None:
            sizes.append(size)
            journal.tell("fetching", done=sum(sizes), total=total)
        return size is not None

    arrived = in_parallel(fetch, lacking)
    if damaged := [name for name, is_sound in zip(lacking, arrived, strict=True) if not is_sound]:
        url = store.url(f"{keys.shards}/{damaged[0]}")
        raise Failure(f"the shard {url} is missing or damaged", "shards", damaged)
    return {"shards": len(share.shards), "copied": len(lacking), "bytes": total}


def fetch_files(store: Storage, files: Mapping[str, Path]) -> None:
    in_parallel(lambda key: store.download(key, files[key]), files)


def _keep_if_sound(shard: Path) -> int | None:
    """Its size, or None if it is absent or damaged. A shard is named by its checksum."""
    if not has_checksum(shard, shard.stem):
        return None
    # The cache drops first what has gone unused for longest.
    shard.touch()
    return shard.stat().st_size
