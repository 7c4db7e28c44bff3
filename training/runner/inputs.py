"""Brings a node the code, the shards and the models that its program reads."""

from __future__ import annotations

import array
import json
import os
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..formats.events import Journal
from ..formats.files import CHUNK_BYTES, has_checksum, partial_path, replacing, sha256_of
from ..formats.launch import NodeShare, StoreKeys
from ..formats.storage import Storage, in_parallel
from ..formats.tensorfile import read_header
from .diagnosis import Failure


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


def _keep_if_sound(shard: Path) -> int | None:
    """Its size, or None if it is absent or damaged. A shard is named by its checksum."""
    if not has_checksum(shard, shard.stem):
        return None
    # The cache drops first what has gone unused for longest.
    shard.touch()
    return shard.stat().st_size


def unpack_code(archive: str, folder: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive) as code:
        for member in code.infolist():
            Path(code.extract(member, folder)).chmod(member.external_attr >> 16 & 0o777 | 0o600)


def unpack_files(shard_dir: str, parts: list[dict[str, Any]], folder: str) -> None:
    """Make `folder` hold exactly the given rows of the given shards."""
    shutil.rmtree(folder, ignore_errors=True)
    Path(folder).mkdir(parents=True)
    for part in parts:
        path = Path(shard_dir, part["name"])
        extents = read_header(path).extents
        with path.open("rb") as shard:
            whole = {
                name: os.pread(shard.fileno(), at.stop - at.start, at.start)
                for name, at in extents.items()
                if name in ("names", "offsets")
            }
            names, offsets = json.loads(whole["names"]), array.array("q", whole["offsets"])
            omitted = set(part["omitted"])
            rows = [row for row in range(len(names)) if row not in omitted]
            for row in rows[part["start"] : part["stop"]]:
                shard.seek(extents["bytes"].start + offsets[row])
                size = offsets[row + 1] - offsets[row]
                target = Path(folder, names[row])
                with replacing(target, durable=False) as scratch, scratch.open("wb") as file:
                    for done in range(0, size, CHUNK_BYTES):
                        file.write(shard.read(min(CHUNK_BYTES, size - done)))


def list_files(folder: str, note: Callable[[str], None]) -> dict[str, str]:
    """Each file's checksum, by its path below `folder`. Links within that are followed."""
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
