"""Turns archives and shards into ordinary files, and lists what a script wrote."""

from __future__ import annotations

import array
import json
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

from ..formats.files import CHUNK_BYTES, replacing, sha256_of
from ..formats.tensorfile import read_header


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


def list_files(folder: str) -> dict[str, str]:
    """Each file's checksum, by its path below `folder`."""
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): sha256_of(path) for path in files}
