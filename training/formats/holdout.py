"""Decides which samples are held out. A sample's split depends only on the sample itself."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .arrays import Array
from .files import FormatError
from .shards import SPLITS, Split

# For each split, which of some samples fall to it.
Sides = dict[Split, Array]


def hash64(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def hash_text(text: str) -> int:
    return hash64(unicodedata.normalize("NFC", text).encode(errors="surrogateescape"))


def hash_rows(rows: Iterable[Array]) -> Array:
    return np.fromiter((hash64(row.tobytes()) for row in rows), np.uint64)


def scramble(values: Array) -> Array:
    """Mix bits with SplitMix64's finalizer, a one-to-one map that sends near values far apart."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))


@dataclass(frozen=True)
class Holdout:
    fraction: float
    # Samples that agree on this stay together: a column, or a pattern in a file's path.
    by: str | None = None
    validation: float = 0

    @property
    def identity(self) -> dict[str, Any]:
        """Return the settings that go into a data version.

        An unused validation share is left out, as in format 1, so that old data keeps its version.
        """
        return {key: value for key, value in vars(self).items() if value or key != "validation"}

    def beside(self, given: Collection[Split | None]) -> Holdout:
        """Return the holdout with no validation share if the source has a validation part."""
        return replace(self, validation=0) if "validation" in given else self

    def decides(self, given: Split | None) -> bool:
        """Return whether the hash may move samples that the source puts in this split."""
        return given is None or (given == "train" and self.validation > 0)

    def sides(self, count: int, given: Split | None, hashes: Callable[[], Array]) -> Sides:
        if not self.decides(given):
            return {split: np.full(count, split == given) for split in SPLITS}
        # Validation lies above the test part, which it therefore never changes.
        hashed, low, high = hashes(), self.fraction, self.fraction + self.validation
        is_low = hashed < np.uint64(low * 2**64)
        validation = ~is_low & (hashed < np.uint64(high * 2**64))
        test = is_low & (given is None)
        return {"train": ~test & ~validation, "test": test, "validation": validation}

    def split_of_hash(self, given: Split | None, hashed: Callable[[], int]) -> Split:
        sides = self.sides(1, given, lambda: np.array([hashed()], np.uint64))
        return next(split for split in SPLITS if sides[split][0])

    def split_of_file(self, path: str, content: bytes, given: Split | None = None) -> Split:
        return self.split_of_hash(given, lambda: self._hash_of_file(path, lambda: hash64(content)))

    def split_of_known_file(self, path: str, hashed: int, given: Split | None) -> Split:
        """Return the same, for a file whose content has this hash."""
        return self.split_of_hash(given, lambda: self._hash_of_file(path, lambda: hashed))

    def _hash_of_file(self, path: str, hash_content: Callable[[], int]) -> int:
        if self.by is None:
            return hash_content()
        if match := _pattern(self.by).search(path):
            return hash_text(match.group(1 if match.groups() else 0) or "")
        raise FormatError(f"data.split.by: {self.by!r} does not match {path}")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise FormatError(f"data.split.by: {text!r} is no regular expression: {error}") from None
