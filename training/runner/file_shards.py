"""Unpacks a script's data on a node, so that it takes up the disk only once.

A shard is cached as a folder with a file for each row. The script gets hard links to those, so one
that it changes is changed in the cache too, and is then fetched anew.
"""

from __future__ import annotations

import array
import errno
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from ..formats.files import CHUNK_BYTES, partial_path
from ..formats.tensorfile import read_header

_INDEX = "index.json"


def size_if_unchanged(shard: Path) -> int | None:
    """Return a shard's size if its unpacked rows in the cache are unchanged, else None."""
    folder = _rows_of(shard)
    with suppress(OSError, ValueError):
        index = json.loads((folder / _INDEX).read_bytes())
        if index["stamps"] == stamps_of(folder, len(index["names"])):
            # The cache drops first what has gone unused for longest.
            os.utime(folder)
            return int(index["size"])
    shutil.rmtree(folder, ignore_errors=True)
    return None


def unpack(copy: Path, shard: Path) -> Path:
    """Unpack a verified copy of the shard, and return its folder of rows."""
    extents, size = read_header(copy).extents, copy.stat().st_size
    (scratch := partial_path(shard)).mkdir()
    with copy.open("r+b") as packed:
        names, offsets = (
            _read(packed, at.start, at.stop) for at in (extents["names"], extents["offsets"])
        )
        starts = [extents["bytes"].start + each for each in array.array("q", offsets)]
        # From the end, which is cut off as it goes. Even one huge file then needs no more room.
        for row in reversed(range(len(starts) - 1)):
            with (scratch / str(row)).open("wb") as file:
                for at in reversed(range(starts[row], starts[row + 1], CHUNK_BYTES)):
                    file.seek(at - starts[row])
                    file.write(_read(packed, at, min(at + CHUNK_BYTES, starts[row + 1])))
                    packed.truncate(at)
            # In the past, so that a write within this tick of the clock still shows.
            os.utime(scratch / str(row), (past := copy.stat().st_mtime - 2, past))
    copy.unlink()
    index = {
        "size": size,
        "names": json.loads(names),
        "stamps": stamps_of(scratch, len(starts) - 1),
    }
    (scratch / _INDEX).write_text(json.dumps(index))
    try:
        scratch.rename(_rows_of(shard))
    except OSError:
        shutil.rmtree(scratch)
        # Unless another run was quicker.
        if not _rows_of(shard).is_dir():
            raise
    return _rows_of(shard)


def data_folder(cache: Path, usual: Path) -> Path:
    """Return a folder to which the cache's files can be hard-linked, even in a container."""
    cache.mkdir(parents=True, exist_ok=True)
    (probe := partial_path(cache / "probe")).touch()
    try:
        os.link(probe, linked := partial_path(usual))
        linked.unlink()
    except OSError as error:
        if error.errno == errno.EXDEV:
            return cache / f"{usual.parent.name}.{usual.name}"
    finally:
        probe.unlink()
    return usual


def link_files(cache: Path, parts: list[dict[str, Any]], folder: Path) -> None:
    """Make `folder` hold exactly the given rows of the given shards."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for part in parts:
        rows, omitted = _rows_of(cache / part["name"]), set(part["omitted"])
        names = json.loads((rows / _INDEX).read_bytes())["names"]
        live = [row for row in range(len(names)) if row not in omitted]
        for row in live[part["start"] : part["stop"]]:
            (target := folder / names[row]).parent.mkdir(parents=True, exist_ok=True)
            link(f"{rows}/{row}", str(target))


def link(cached: str, target: str) -> None:
    """Give a program one of the cache's files. Text is quicker than a Path, for millions."""
    if os.lstat(cached).st_nlink > 1:
        # Another run's script has it, and must not see what this one writes.
        shutil.copy(cached, target)
        return
    try:
        os.link(cached, target)
    except OSError:
        # This file system has no hard links.
        shutil.move(cached, target)


def _rows_of(shard: Path) -> Path:
    return shard.with_suffix(".rows")


def stamps_of(folder: Path, rows: int) -> list[list[int]]:
    found = ((folder / str(row)).stat() for row in range(rows))
    return [[each.st_size, each.st_mtime_ns, each.st_mode] for each in found]


def _read(file: IO[bytes], start: int, stop: int) -> bytes:
    return os.pread(file.fileno(), stop - start, start)
