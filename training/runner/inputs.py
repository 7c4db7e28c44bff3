"""Brings a node the code, the shards and the models that its program reads."""

from __future__ import annotations

import os
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..formats.events import Journal
from ..formats.files import has_checksum, partial_path, sha256_of
from ..formats.launch import NodeShare, StoreKeys
from ..formats.storage import Storage, in_parallel
from . import file_shards
from .diagnosis import Failure
from .workdir import note_as_sent


def fetch_code(store: Storage, key: str, folder: Path) -> None:
    """Unpack the code, unless it is there. What an earlier attempt has left beside it stays."""
    if not folder.exists():
        archive, scratch = partial_path(folder), partial_path(folder)
        store.download(key, archive)
        unpack_code(str(archive), str(scratch))
        note_as_sent(scratch, folder)
        scratch.rename(folder)
        archive.unlink()


def fetch_shards(
    store: Storage, keys: StoreKeys, share: NodeShare, folder: Path, journal: Journal, room: int
) -> dict[str, int]:
    """Fetch the shards that the node lacks, if its disk has `room` times their size."""
    folder.mkdir(parents=True, exist_ok=True)
    are_files = share.parts is not None
    size_in_cache = file_shards.size_if_unchanged if are_files else _keep_if_sound
    sound = in_parallel(size_in_cache, (folder / name for name in share.shards))
    lacking = [name for name, size in zip(share.shards, sound, strict=True) if size is None]
    total, sizes = share.shard_bytes - sum(filter(None, sound)), []
    if room * total > (free := shutil.disk_usage(folder).free):
        raise Failure(
            f"its shards need {room * total / 1e9:.3g} GB, and the disk that holds {folder} has "
            f"{free / 1e9:.3g} GB free. Free some space, or add nodes."
        )

    def fetch(name: str) -> bool:
        # Another run on this host may be fetching the same, and unpacking uses a shard up.
        copy = partial_path(folder / name) if are_files else folder / name
        with suppress(FileNotFoundError):
            store.download(f"{keys.shards}/{name}", copy)
        if (size := _keep_if_sound(copy, name)) is not None:
            if are_files:
                file_shards.unpack(copy, folder / name)
            sizes.append(size)
            journal.tell("fetching", done=sum(sizes), total=total)
        return size is not None

    arrived = in_parallel(fetch, lacking)
    if damaged := [name for name, is_sound in zip(lacking, arrived, strict=True) if not is_sound]:
        url = store.url(f"{keys.shards}/{damaged[0]}")
        raise Failure(f"the shard {url} is missing or damaged", "shards", damaged)
    return {"shards": len(share.shards), "copied": len(lacking), "bytes": total}


def _keep_if_sound(shard: Path, name: str = "") -> int | None:
    """Return a shard's size, or None if it is absent or its checksum is not its name."""
    if not has_checksum(shard, Path(name or shard).stem):
        return None
    # The cache drops first what has gone unused for longest.
    shard.touch()
    return shard.stat().st_size


def unpack_code(archive: str, folder: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive) as code:
        for member in code.infolist():
            Path(code.extract(member, folder)).chmod(member.external_attr >> 16 & 0o777 | 0o600)


def list_files(folder: str, note: Callable[[str], None]) -> dict[str, str]:
    """Return each file's checksum by its path below `folder`, following links within that."""
    top, checksum, found = Path(folder).resolve(), cache(sha256_of), {}

    def walk(path: Path, above: list[Path]) -> None:
        name, real = str(path.relative_to(top)), Path(os.path.realpath(path))
        if path.is_symlink() and not (
            real.is_relative_to(top) and path.exists() and real not in above
        ):
            note(f"The link {name} is left out: {path.readlink()} is no other part of the folder")
        elif path.is_file():
            found[name] = checksum(real)
        elif path.is_dir():
            for each in sorted(path.iterdir()):
                walk(each, [*above, real])

    walk(top, [])
    return found
