"""Gathers evidence on whether a script has finished writing a save.

A script never says so. What can be seen is which files are open, whether a file's own format
closes properly, and whether the save resembles the one before it.
"""

from __future__ import annotations

import json
import os
import pickletools
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from ..formats.checkpoints import pattern_of
from ..formats.files import FormatError
from ..formats.tensorfile import read_header

# Elsewhere in a name, `temp` is as often a temperature.
_SCRATCH = re.compile(
    r"(^|[/._-])tmp([/._-]|$)|(^|[/_])temp/|\.(temp|part|partial|incomplete|lock)(/|$)|(^|/)\.nfs"
)
_LOG = re.compile(r"\.(log|jsonl|csv|out|err|wandb)$|events\.out\.tfevents|(^|/)log\.txt$")
_PICKLE_SUFFIXES = (".pkl", ".pickle")
# A part that is this small and unnumbered, such as a config, is often written only once.
_MINOR_SHARE = 0.01


def is_scratch(name: str, patterns: list[str] | None) -> bool:
    """Return whether a scratch pattern matches the path, the file's name or a folder's above it."""
    if patterns is None:
        return _SCRATCH.search(name) is not None
    return any(fnmatchcase(part, each) for part in (name, *name.split("/")) for each in patterns)


def is_log(name: str) -> bool:
    """Return whether this is a log. Logs are stored with a save, but never cause or delay one."""
    return _LOG.search(name) is not None


def open_for_writing(folder: Path) -> set[str]:
    """Return the files below a folder that a process is writing, or none if there is no /proc."""
    found = set()
    prefix = f"{folder.resolve()}/"
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    target = str(descriptor.readlink())
                    # The link's own mode mirrors how the file was opened.
                    if target.startswith(prefix) and os.lstat(descriptor).st_mode & 0o200:
                        found.add(target.removeprefix(prefix))
    return found


def closes_properly(path: Path) -> bool | None:
    """Return whether the file is complete by its own format, or None if that cannot tell."""
    with path.open("rb") as file:
        start = file.read(4)
        try:
            if start == b"PK\x03\x04":
                zipfile.ZipFile(file).close()
            elif path.suffix == ".safetensors":
                read_header(path)
            elif path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix in _PICKLE_SUFFIXES and start[:1] == b"\x80":
                file.seek(0)
                for _ in pickletools.genops(file):
                    pass
            elif not start and path.suffix in (".pt", ".pth", ".ckpt", ".npz", *_PICKLE_SUFFIXES):
                return False
            else:
                return None
        except (ValueError, FormatError, zipfile.BadZipFile):
            return False
    return True


def expected_parts(sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the name patterns of a save that the next one should have too, with their sizes."""
    total = sum(sizes.values())
    parts: dict[str, int] = {}
    for name, size in sizes.items():
        pattern = pattern_of(name)
        if "best" not in name.lower() and (pattern != name or size >= _MINOR_SHARE * total):
            parts[pattern] = min(size, parts.get(pattern, size))
    return parts


def resembles(sizes: Mapping[str, int], proven: set[str], expected: Mapping[str, int]) -> bool:
    """Return whether a save has all parts of the last one, and no unchecked part is smaller."""
    patterns = {pattern_of(name) for name in sizes}
    if patterns & expected.keys() and not patterns >= expected.keys():
        return False
    unproven = sizes.keys() - proven
    return all(sizes[name] >= expected.get(pattern_of(name), 0) for name in unproven)
