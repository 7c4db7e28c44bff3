"""Keeps a source's listing in a temporary database, as it may have millions of files."""

from __future__ import annotations

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gpuflow.data.source import SourceFile
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.holdout import hash64
from gpuflow.training.formats.inputs import InputFile
from gpuflow.training.formats.shards import Split

_KEYS_PER_QUERY = 20_000


class Entry(NamedTuple):
    path: str
    size: int
    # Changes whenever the file's name or content does.
    key: int


class Catalog:
    def __init__(self, files: Iterable[SourceFile]) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(
            "CREATE TABLE files (path BLOB PRIMARY KEY, size, key, tag) WITHOUT ROWID;"
            "CREATE TABLE chosen (path BLOB, size, key INTEGER PRIMARY KEY, split);"
        )
        rows = ((_encoded(file.path), file.size, _key(file), file.tag) for file in files)
        self._db.executemany("INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?)", rows)

    def close(self) -> None:
        self._db.close()

    def paths(self) -> Iterator[str]:
        return (_decoded(path) for (path,) in self._db.execute("SELECT path FROM files"))

    def keys(self, wanted: Callable[[str], object]) -> Array:
        """Return the sorted keys of the files whose paths are wanted."""
        rows = self._db.execute("SELECT path, key FROM files")
        return np.sort(np.fromiter((key for path, key in rows if wanted(_decoded(path))), np.int64))

    def with_keys(self, keys: Array) -> Iterator[Entry]:
        if len(keys) > _KEYS_PER_QUERY:
            # Without an index, each query would scan the whole listing.
            self._db.execute("CREATE INDEX IF NOT EXISTS by_key ON files (key)")
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            listed = json.dumps(keys[start : start + _KEYS_PER_QUERY].tolist())
            query = (
                "SELECT path, size, key FROM files WHERE key IN (SELECT value FROM json_each(?))"
            )
            yield from _entries(self._db.execute(query, (listed,)))

    def entry(self, path: str) -> Entry:
        query = "SELECT path, size, key FROM files WHERE path = ?"
        return next(_entries(self._db.execute(query, (_encoded(path),))))

    def tagged(self, wanted: Callable[[str], object]) -> Iterator[InputFile]:
        for path, size, tag in self._db.execute("SELECT path, size, tag FROM files"):
            if wanted(_decoded(path)):
                yield InputFile(_decoded(path), size, tag)

    def choose(self, files: Iterable[tuple[Entry, Split | None]]) -> None:
        """Mark the files that are to be packed."""
        rows = ((_encoded(file.path), file.size, file.key, split) for file, split in files)
        self._db.executemany("INSERT INTO chosen VALUES (?, ?, ?, ?)", rows)

    def piles(
        self, how_many: Callable[[int, int], int]
    ) -> Iterator[tuple[Split | None, float, list[Entry]]]:
        """Spread the chosen files round-robin, so that each pile has a share of every folder.

        `how_many` takes bytes and files. Yields a pile's split, its place from 0 to 1, and its
        files in a shuffled order.
        """
        totals = self._db.execute("SELECT split, sum(size), count(*) FROM chosen GROUP BY split")
        for split, size, files in totals.fetchall():
            count = how_many(size, files)
            rows = self._db.execute(
                "SELECT (row_number() OVER (ORDER BY path) - 1) % ? AS pile, path, size, key "
                "FROM chosen WHERE split IS ? ORDER BY pile, key",
                (count, split),
            )
            for pile, members in groupby(rows, key=lambda row: row[0]):
                yield split, (pile + 0.5) / count, list(_entries(row[1:] for row in members))


def version_of(settings: str, keys: Array) -> str:
    return hashlib.sha256(settings.encode() + keys.tobytes()).hexdigest()[:16]


def _encoded(path: str) -> bytes:
    # A file's name need not be valid text, which SQLite's would have to be.
    return path.encode(errors="surrogateescape")


def _decoded(path: bytes) -> str:
    return path.decode(errors="surrogateescape")


def _key(file: SourceFile) -> int:
    # SQLite's integers are signed.
    return hash64(_encoded(f"{file.path}\0{file.size}\0{file.stamp}")) >> 1


def _entries(rows: Iterable[tuple[bytes, int, int]]) -> Iterator[Entry]:
    return (Entry(_decoded(path), size, key) for path, size, key in rows)
