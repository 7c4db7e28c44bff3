"""Packs the user's working folder for the nodes, leaving out credentials and what git would."""

from __future__ import annotations

import io
import os
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from gpuflow.core.errors import BadInput
from gpuflow.core.progress import note
from gpuflow.core.units import listed, size
from gpuflow.data.credentials import is_credential
from gpuflow.data.git import repository_of

MAX_BYTES = 100_000_000
IGNORE_FILES = (".gitignore", ".gpuflowignore")

_NEVER = (".git", "__pycache__", ".DS_Store")
# The folder that they count from, the name of their file, and its patterns.
_Rules = list[tuple[Path, str, GitIgnoreSpec]]


def pack_workdir(folder: Path, needed: Collection[Path], leave_out: Collection[Path]) -> bytes:
    """Zip the working folder. The `needed` files go in even if they are ignored."""
    if not folder.is_dir():
        raise BadInput(f"train.workdir: {folder} is not a folder")
    return zip_files(folder, chain(needed, files_in(folder, leave_out)), "train.workdir", {})


def files_in(folder: Path, leave_out: Collection[Path]) -> Iterator[Path]:
    rules, tracked = _inherited(folder)
    credentials: list[Path] = []
    yield from _walk(folder, rules, {path.resolve() for path in leave_out}, tracked, credentials)
    if names := [str(path.relative_to(folder)) for path in credentials]:
        note(
            f"Not sent, as they may hold credentials: {listed(names)}. Give secrets in "
            f"environment.secrets, or ask for a file with a line !{names[0]} in .gpuflowignore"
        )


def why_left_out(folder: Path, path: Path) -> str:
    """Say why a file of the working folder was not sent, and how to have it on the nodes."""
    name = path.relative_to(folder).as_posix()
    inside = [each for each in (path, *path.parents) if folder in each.parents]
    asking = f"add the line !{name} to .gpuflowignore"
    if any(map(is_credential, inside)):
        return f"it may hold credentials. Use environment.secrets, or {asking}"
    rules, _ = _inherited(folder)
    rules += [rule for each in (folder, *reversed(inside[1:])) for rule in _rules_in(each)]
    if any(_is_ignored(each, _ours(rules)) for each in inside):
        return "it is listed in .gpuflowignore. Remove it there, or give it as data.source"
    if any(_is_ignored(each, rules) for each in inside):
        return f"git ignores it. Give it as data.source, for $GPUFLOW_DATA_DIR, or {asking}"
    return "it was not there when the run began"


def zip_files(root: Path, files: Iterable[Path], field: str, extra: Mapping[str, bytes]) -> bytes:
    """Zip files with no dates, so that the same files always give the same bytes."""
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
    folder: Path,
    rules: _Rules,
    skipped: set[Path],
    tracked: set[Path],
    credentials: list[Path],
    is_ignored: bool = False,
) -> Iterator[Path]:
    """Yield the files to send. In a folder that git ignores, those are the tracked or asked for."""
    rules = rules + _rules_in(folder)
    # Links are followed, but not back into a folder that we are inside.
    skipped = skipped | {folder.resolve()}
    for path in sorted(folder.iterdir()):
        by_all = is_ignored or _is_ignored(path, rules)
        is_sent = not by_all or (path in tracked and not _is_ignored(path, _ours(rules)))
        is_wanted = _is_asked_for(path, rules)
        may_hold_wanted = path.is_dir() and _is_asked_below(path, rules)
        if path.name in _NEVER or path.resolve() in skipped:
            continue
        if not (is_sent or is_wanted or may_hold_wanted):
            continue
        if not _is_asked_by_name(path, rules) and is_credential(path):
            credentials.append(path)
            by_all = True
            if not may_hold_wanted:
                continue
        if path.is_file():
            yield path
        elif path.is_dir() and not any((path / n).exists() for n in ("pyvenv.cfg", "conda-meta")):
            yield from _walk(path, rules, skipped, tracked, credentials, by_all and not is_wanted)


def _requests(path: Path, rules: _Rules) -> Iterator[tuple[str, str]]:
    """Yield each pattern that .gpuflowignore asks for with `!`, and the path from that file."""
    for base, _, spec in _ours(rules):
        for each in spec.patterns:
            if each.include is False:
                yield str(each.pattern)[1:].strip().strip("/"), path.relative_to(base).as_posix()


def _is_asked_for(path: Path, rules: _Rules) -> bool:
    return _verdict(path, _ours(rules)) is False


def _is_asked_below(folder: Path, rules: _Rules) -> bool:
    return any(pattern.startswith(f"{name}/") for pattern, name in _requests(folder, rules))


def _is_asked_by_name(path: Path, rules: _Rules) -> bool:
    """Return whether the user asks for this very file, and not just for its folder or for all."""
    return any(
        pattern.rpartition("/")[2].strip("*") and PurePosixPath(name).match(pattern)
        for pattern, name in _requests(path, rules)
    )


def _is_ignored(path: Path, rules: _Rules) -> bool:
    return bool(_verdict(path, rules))


def _verdict(path: Path, rules: _Rules) -> bool | None:
    """Return whether the last pattern that matches ignores the path, or None if none matches."""
    ending = "/" if path.is_dir() else ""
    for base, _, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(base).as_posix() + ending).include
        if verdict is not None:
            return verdict
    return None


def _ours(rules: _Rules) -> _Rules:
    return [rule for rule in rules if rule[1] == IGNORE_FILES[1]]


def _rules_in(folder: Path, files: Iterable[Path | str] = IGNORE_FILES) -> _Rules:
    found = (path for file in files if (path := folder / file).is_file())
    texts = ((path.name, path.read_text("utf-8-sig", "replace")) for path in found)
    return [(folder, name, GitIgnoreSpec.from_lines(text.splitlines())) for name, text in texts]


def _inherited(folder: Path) -> tuple[_Rules, set[Path]]:
    """Return the ignore rules of the repository's folders above this one, and its tracked files."""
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
