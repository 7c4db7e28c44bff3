"""Packs a requirements file, with what it refers to, so that a node can install from it."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path

from gpuflow.core.errors import BadInput
from gpuflow.data.workdir import files_in, zip_files
from gpuflow.training.formats.spec import REQUIREMENTS_POINTER

_INCLUDE = re.compile(r"\s*(?:-r|-c|--requirement|--constraint)[\s=]*([^\s#]+)")
_LOCAL = re.compile(
    r"\s*(?:(?:-e|-f|--editable|--find-links)[\s=]*)?(\.[^\s#\[;]*|[\w-]+/[^\s#\[;]*)"
)
_LINKS = re.compile(r"\s*(?:-f|--find-links)[\s=]+([\w-]+)\s*$")


def pack_requirements(file: Path, leave_out: Collection[Path]) -> bytes:
    """Zip the requirements and what they refer to. A changed archive means a new environment."""
    files = set(_with_references(file, leave_out, set()))
    root = Path(os.path.commonpath([each.parent for each in files]))
    pointer = {REQUIREMENTS_POINTER: file.relative_to(root).as_posix().encode()}
    return zip_files(root, files, "environment.requirements", pointer)


def pack_packages(requirements: list[str]) -> bytes:
    """Return the archive for a list of requirements that is in no file."""
    name, text = "requirements.txt", "".join(f"{each}\n" for each in requirements)
    members = {REQUIREMENTS_POINTER: name.encode(), name: text.encode()}
    return zip_files(Path(), [], "environment.requirements", members)


def _with_references(file: Path, leave_out: Collection[Path], seen: set[Path]) -> Iterator[Path]:
    if file in seen:
        return
    seen.add(file)
    try:
        data = file.read_bytes()
    except OSError as error:
        raise BadInput(
            f"environment.requirements: {file} cannot be read: {error.strerror}"
        ) from None
    # `pip freeze >` in PowerShell writes UTF-16.
    text = data.decode(
        "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
    )
    yield file
    for reference, is_list in _in_project(file, text) if file.suffix == ".toml" else _in_list(text):
        path = Path(os.path.normpath(file.parent / reference))
        if is_list:
            yield from _with_references(path, leave_out, seen)
        elif path.is_dir():
            yield from files_in(path, leave_out)
        elif path.is_file():
            yield path
        else:
            raise BadInput(f"environment.requirements: {file} names {path}, which does not exist")


def _in_list(text: str) -> Iterator[tuple[str, bool]]:
    for line in text.splitlines():
        included = _INCLUDE.match(line)
        match = included or _LOCAL.match(line) or _LINKS.match(line)
        # An absolute path or a URL means the same on the node.
        if match and "://" not in match[1] and not match[1].startswith("/"):
            yield match[1], included is not None


def _in_project(file: Path, text: str) -> Iterator[tuple[str, bool]]:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"environment.requirements: {file} is not valid TOML: {error}") from None
    project = document.get("project", {})
    if not project or "dependencies" in project.get("dynamic", ()):
        # Only building the project can tell its dependencies.
        yield ".", False
    for entry in document.get("tool", {}).get("uv", {}).get("sources", {}).values():
        for source in entry if isinstance(entry, list) else [entry]:
            if "path" in source and not source["path"].startswith("/"):
                yield source["path"], False
