"""Packs the user's working folder for the nodes, leaving out what git would."""

from __future__ import annotations

import io
import os
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from pathspec import GitIgnoreSpec

from gpuflow.core.errors import BadInput
from gpuflow.core.units import size
from gpuflow.data.git import repository_of

MAX_BYTES = 100_000_000
IGNORE_FILES = (".gitignore", ".gpuflowignore")

_NEVER = (".git", "__pycache__", ".DS_Store", ".env", ".ssh", ".aws")
# The folder that they count from, the name of their file, and its patterns.
_Rules = list[tuple[Path, str, GitIgnoreSpec]]


def pack_workdir(folder: Path, needed: Collection[Path], leave_out: Collection[Path]) -> bytes:
    """A zip archive. The `needed` files go in even if they are ignored."""
    if not folder.is_dir():
        raise BadInput(f"train.workdir: {folder} is not a folder")
    return zip_files(folder, chain(needed, files_in(folder, leave_out)), "train.workdir", {})


def files_in(folder: Path, leave_out: Collection[Path]) -> Iterator[Path]:
    rules, tracked = _inherited(folder)
    return _walk(folder, rules, {path.resolve() for path in leave_out}, tracked)


def zip_files(root: Path, files: Iterable[Path], field: str, extra: Mapping[str, bytes]) -> bytes:
    """The same files always give the same bytes, as no dates are recorded."""
    sizes: dict[Path, int] = {}
    buffer, total = io.BytesIO(), 0
    try:
        for path in files:
            total += sizes.setdefault(path, path.stat().st_size)
            # Far enough to name the largest, without walking all of a home folder.
            if total > 20 * MAX_BYTES:
                break
        if sum(sizes.values()) > MAX_BYTES:
            raise _too_large(root, sizes, field)
        with zipfile.ZipFile(buffer, "w") as archive:
            for path in sorted(sizes):
                member = zipfile.ZipInfo(path.relative_to(root).as_posix())
                member.external_attr = (0o755 if os.access(path, os.X_OK) else 0o644) << 16
                archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED)
            for name, content in extra.items():
                archive.writestr(zipfile.ZipInfo(name), content)
    except OSError as error:
        raise BadInput(f"{field}: {error.filename} cannot be read: {error.strerror}") from None
    return buffer.getvalue()


def _walk(
    folder: Path, rules: _Rules, skipped: set[Path], tracked: set[Path], is_ignored: bool = False
) -> Iterator[Path]:
    """In a folder that git ignores, only what it tracks counts."""
    rules = rules + _rules_in(folder)
    # Links are followed, but not back into a folder that we are inside.
    skipped = skipped | {folder.resolve()}
    for path in sorted(folder.iterdir()):
        by_all = is_ignored or _is_ignored(path, rules)
        is_sent = not by_all or (path in tracked and not _is_ignored(path, _ours(rules)))
        if path.name in _NEVER or path.resolve() in skipped or not is_sent:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not any((path / n).exists() for n in ("pyvenv.cfg", "conda-meta")):
            yield from _walk(path, rules, skipped, tracked, by_all)


def _is_ignored(path: Path, rules: _Rules) -> bool:
    ending = "/" if path.is_dir() else ""
    for base, _, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(base).as_posix() + ending).include
        if verdict is not None:
            return verdict
    return False


def _ours(rules: _Rules) -> _Rules:
    return [rule for rule in rules if rule[1] == IGNORE_FILES[1]]


def _rules_in(folder: Path, files: Iterable[Path | str] = IGNORE_FILES) -> _Rules:
    found = (path for file in files if (path := folder / file).is_file())
    texts = ((path.name, path.read_text("utf-8-sig", "replace")) for path in found)
    return [(folder, name, GitIgnoreSpec.from_lines(text.splitlines())) for name, text in texts]


def _inherited(folder: Path) -> tuple[_Rules, set[Path]]:
    """The rules from above, up to the top of any repository that holds it, and what that tracks."""
    upwards = [folder, *folder.parents]
    top = next((index for index, each in enumerate(upwards) if (each / ".git").exists()), None)
    if top is None:
        return [], set()
    repository = repository_of(folder)
    rules = _rules_in(upwards[top], repository.excludes)
    rules += [rule for parent in reversed(upwards[1 : top + 1]) for rule in _rules_in(parent)]
    # A workdir that the repository ignores as a whole was still chosen on purpose.
    return [] if top and _is_ignored(folder, rules) else rules, repository.tracked


def _too_large(folder: Path, sizes: dict[Path, int], field: str) -> BadInput:
    by_entry: Counter[str] = Counter()
    for path, bytes_ in sizes.items():
        by_entry[path.relative_to(folder).parts[0]] += bytes_
    largest = ", ".join(f"{name} ({size(total)})" for name, total in by_entry.most_common(3))
    return BadInput(
        f"{field}: {folder} holds more than the {size(MAX_BYTES)} that can be sent. "
        f"The largest entries are {largest}. List them in .gitignore or .gpuflowignore, "
        "and give data through data.source."
    )
