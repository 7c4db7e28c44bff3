"""Which samples are held out. A sample's split depends only on the sample itself."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .arrays import Array
from .files import FormatError
from .shards import Split


def hash64(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def hash_text(text: str) -> int:
    return hash64(unicodedata.normalize("NFC", text).encode(errors="surrogateescape"))


def hash_rows(rows: Iterable[Array]) -> Array:
    return np.fromiter((hash64(row.tobytes()) for row in rows), np.uint64)


def scramble(values: Array) -> Array:
    """SplitMix64's finalizer: a one-to-one map under which near values land far apart."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))


@dataclass(frozen=True)
class Holdout:
    fraction: float
    # Samples that agree on this stay together: a column, or a pattern in a file's path.
    by: str | None = None

    def held_out(self, hashes: Array) -> Array:
        return hashes < np.uint64(self.fraction * 2**64)

    def split_of_file(self, path: str, content: bytes) -> Split:
        if self.by is None:
            hashed = hash64(content)
        elif match := _pattern(self.by).search(path):
            hashed = hash_text(match.group(1 if match.groups() else 0) or "")
        else:
            raise FormatError(f"data.split.by: {self.by!r} does not match {path}")
        return "test" if hashed < self.fraction * 2**64 else "train"


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise FormatError(f"data.split.by: {text!r} is no regular expression: {error}") from None
