"""Adds this Python's bytecode to the runner's archive, so that no start has to compile it."""

from __future__ import annotations

import marshal
import shutil
import zipfile
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from ..formats.files import replacing

# A .pyc that is never compared with its source. Another Python passes over it by its magic number.
_HEADER = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)


def add_bytecode(archive: Path) -> None:
    with replacing(archive, durable=False) as scratch:
        shutil.copyfile(archive, scratch)
        with zipfile.ZipFile(scratch, "a") as members:
            for name in [each for each in members.namelist() if each.endswith(".py")]:
                code = compile(members.read(name), f"{archive}/{name}", "exec", dont_inherit=True)
                members.writestr(f"{name}c", _HEADER + marshal.dumps(code))
