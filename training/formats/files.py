"""Provides atomic writes, checksums and format versions, which every stored thing shares."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL_SUFFIX = ".gpuflow-partial"
CHUNK_BYTES = 1 << 20


class FormatError(Exception):
    """A file is not what it should be."""


class NewerFormatError(Exception):
    """A file is sound, but a later release wrote it. Never to be treated as damage."""


def partial_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = partial_path(path)
    try:
        yield scratch
        if durable:
            flush_to_disk(scratch)
        scratch.replace(path)
        if durable:
            flush_to_disk(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def copy_file(source: Path, target: Path, durable: bool = False) -> None:
    with replacing(target, durable=durable) as scratch:
        shutil.copyfile(source, scratch)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, document: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(document, indent=1))


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def has_checksum(path: Path, sha256: str) -> bool:
    return path.is_file() and sha256_of(path) == sha256


def leaves_folder(key: str) -> bool:
    """Return whether a key, which a bucket takes literally, would lead elsewhere as a path."""
    return ".." in key.split("/")


def digest_of(*values: Any) -> str:
    """Return a short, stable hash of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def dump_versioned(document: dict[str, Any], version: int) -> bytes:
    return json.dumps({"format": version, **document}).encode()


def load_versioned(data: bytes, version: int, what: str) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except ValueError as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise FormatError(f"{what} has no format version")
    found = document.pop("format")
    if found > version:
        raise NewerFormatError(
            f"{what} has format {found}, and this gpuflow reads up to {version}. Upgrade gpuflow."
        )
    return document


def is_out_of_space(text: str) -> bool:
    return "No space left on device" in text or "Disk quota exceeded" in text
