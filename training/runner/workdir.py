"""Finds the saves that a program makes in its working folder, as PyTorch's own tutorials do.

That folder may hold anything. A save is a file of weights that did not come with the code, and the
other new files beside it, such as one with the number of the epoch.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..formats.files import write_json
from ..formats.model import is_weights
from . import completeness

# By a file's path: its size, change time and inode.
Stamps = dict[str, list[int]]

# What programs download or install there has suffixes such as .bin and .pkl too.
_NO_SAVES_IN = re.compile(r"\..*|data|datasets?|cache|wandb|site-packages|__pycache__")
_NAMED_AS_SAVE = re.compile(r"(ckpt|checkpoint|snapshot)[\w.-]*(?<!\.py)$", re.IGNORECASE)
_PLOT = re.compile(r"\.(png|jpe?g|svg|pdf|html)$")


def stamp_of(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def note_as_sent(unpacked: Path, folder: Path) -> None:
    """Record the files of the code, which is about to be renamed to `folder`."""
    files = (path for path in unpacked.rglob("*") if path.is_file())
    sent = {str(path.relative_to(unpacked)): stamp_of(path.stat()) for path in files}
    write_json(_record(folder), sent)


def add_to_sent(folder: Path, names: Iterable[str]) -> None:
    """Count these files, as they are now, as part of the code."""
    found = {name: stamp_of((folder / name).stat()) for name in names if (folder / name).is_file()}
    write_json(_record(folder), (sent_files(folder) or {}) | found)


def sent_files(folder: Path) -> Stamps | None:
    with suppress(FileNotFoundError):
        return dict(json.loads(_record(folder).read_text()))
    return None


def saves_in(folder: Path, sent: Stamps) -> Stamps:
    saves: Stamps = {}
    beside: Stamps = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if not _NO_SAVES_IN.fullmatch(each)]
        if any(map(_is_save, names)):
            written = _written(folder, [Path(parent, name) for name in names], sent)
            own = {name: at for name, at in written.items() if _is_save(Path(name).name)}
            saves |= own
            beside |= {name: at for name, at in written.items() if own and name not in own}
    # One that stays open is a log by another name, and would hold every save up.
    writing = completeness.open_for_writing(folder) if beside else set()
    return saves | {name: stamp for name, stamp in beside.items() if name not in writing}


def _written(folder: Path, paths: list[Path], sent: Stamps) -> Stamps:
    found = {}
    for path in paths:
        name = str(path.relative_to(folder))
        if completeness.is_scratch(name, None) or completeness.is_log(name) or _PLOT.search(name):
            continue
        with suppress(FileNotFoundError):
            stamp = stamp_of(path.lstat())
            if not path.is_symlink() and path.is_file() and stamp[:2] != sent.get(name, [])[:2]:
                found[name] = stamp
    return found


def _is_save(name: str) -> bool:
    return is_weights(name) or _NAMED_AS_SAVE.search(name) is not None


def _record(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.json")
