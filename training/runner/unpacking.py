"""Unpacks an input's archive under numbers, so that no name in it can lead anywhere."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..formats.archives import DAMAGE, members_of
from ..formats.files import CHUNK_BYTES, FormatError, leaves_folder
from .diagnosis import Failure
from .file_shards import stamps_of

_INDEX = "index.json"


def unpacked_files(folder: Path) -> dict[str, str] | None:
    """Return where each of an archive's files lies, or None unless all are there, unchanged."""
    with suppress(OSError, ValueError):
        index = json.loads((folder / _INDEX).read_bytes())
        if index["stamps"] == stamps_of(folder, len(index["names"])):
            return {name: f"{folder}/{row}" for row, name in enumerate(index["names"])}
    return None


def unpack(
    archive: str,
    name: str,
    folder: Path,
    part: tuple[int, int],
    require_room: Callable[[int], None],
    note: Callable[[str], None],
) -> None:
    """Unpack one of so many parts of the archive's files. After a failure, nothing is left."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        with Path(archive).open("rb") as raw:
            names: list[str] = []
            members = members_of(raw, name, "UTF-8", lambda n: require_room(n // part[1]), note)
            for number, member in enumerate(members):
                if leaves_folder(member.path) or member.path in ("", "."):
                    raise FormatError(f"it holds {member.path}, which leads out of its folder")
                if number % part[1] != part[0]:
                    continue
                require_room(member.size)
                with (path := folder / str(len(names))).open("wb") as file:
                    shutil.copyfileobj(member.content, file, CHUNK_BYTES)
                if member.is_executable:
                    path.chmod(0o755)
                # In the past, so that a write within this tick of the clock still shows.
                os.utime(path, (past := time.time() - 2, past))
                names.append(member.path)
        index = {"names": names, "stamps": stamps_of(folder, len(names))}
        (folder / _INDEX).write_text(json.dumps(index))
    except (*DAMAGE, FormatError, UnicodeDecodeError, Failure) as error:
        why = f"it is truncated or damaged ({error})" if isinstance(error, DAMAGE) else error
        raise Failure(f"{name} cannot be unpacked: {why}") from None
    finally:
        if not (folder / _INDEX).exists():
            shutil.rmtree(folder)
