"""Gives random access to one rank's samples, through mapped shard files."""

from __future__ import annotations

import json
import os
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..formats.arrays import Array, map_arrays
from ..formats.booleans import positions_in
from ..formats.shards import Dataset, Shard, Split, overlapping
from ..formats.tokens import Encoded

# Each mapping holds a file descriptor, and the usual limit is 1,024 or, on macOS, 256.
_MAX_MAPPED = 200
_COUNTED_AT_ONCE = 100_000


@dataclass(frozen=True)
class _Mapped:
    arrays: dict[str, Array]
    live_rows: Array | None
    # A shard numbers classes and categories its own way, so that it outlives new ones.
    labels: Array
    categories: dict[int, Array]

    def labels_of(self, rows: Array) -> Array:
        stored: Array = self.arrays["y"][rows]
        return self.labels[stored] if len(self.labels) else stored


class Samples:
    def __init__(self, dataset: Dataset, split: Split, start: int, stop: int, folder: Path) -> None:
        found = overlapping(dataset.shards(split), start, stop)
        self.ids, self.in_split = range(start, stop), dataset.samples(split)
        self.are_files = dataset.kind == "images"
        self._shards = [shard for shard, _ in found]
        self._firsts = np.array([first for _, first in found], np.int64)
        self._folder = folder
        self._classes = dataset.classes
        self._columns: list[dict[str, Any]] = dataset.features.get("columns", [])
        self._shape = dataset.features.get("shape") or [len(self._columns)]
        self._dtype = np.dtype(dataset.features.get("dtype", "float32"))
        self._label_type = np.float64 if "target" in dataset.features else np.int64
        self._mapped: OrderedDict[int, _Mapped] = OrderedDict()

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self._shape) * self._dtype.itemsize)

    def arrays(self, ids: Array) -> tuple[Array, Array]:
        x, y = np.empty((len(ids), *self._shape), self._dtype), np.empty(len(ids), self._label_type)
        for shard, where, rows in self._by_shard(ids):
            x[where] = shard.arrays["x"][rows]
            y[where] = shard.labels_of(rows)
            for column, numbers in shard.categories.items():
                x[where, column] = numbers[x[where, column].astype(np.int64)]
        return x, y

    def files(self, ids: Array) -> tuple[list[bytes], Array]:
        contents, y = [b""] * len(ids), np.empty(len(ids), self._label_type)
        for shard, where, rows in self._by_shard(ids):
            y[where] = shard.labels_of(rows)
            # Images that lie on the node are not copied: their shards hold the files' paths.
            in_place = "paths" in shard.arrays
            packed = shard.arrays["paths" if in_place else "bytes"]
            offsets = shard.arrays["offsets"]
            for index, row in zip(where, rows, strict=True):
                entry = packed[offsets[row] : offsets[row + 1]].tobytes()
                if in_place:
                    entry = (self._folder / os.fsdecode(entry)).read_bytes()
                contents[index] = entry
        return contents, y

    def tokens(self, ids: Array) -> tuple[list[Encoded], Array]:
        found, y = {}, np.empty(len(ids), self._label_type)
        for shard, where, rows in self._by_shard(ids):
            y[where], offsets = shard.labels_of(rows), shard.arrays["token_offsets"]
            for index, row in zip(where.tolist(), rows, strict=True):
                part = slice(offsets[row], offsets[row + 1])
                found[index] = Encoded(shard.arrays["tokens"][part], shard.arrays["marks"][part])
        return [found[index] for index in range(len(ids))], y

    def name_of(self, sample: int) -> str:
        """Return an image's path in its source."""
        shard, _, (row,) = next(self._by_shard(np.array([sample])))
        if "paths" in shard.arrays:
            start, stop = shard.arrays["offsets"][row : row + 2]
            return os.fsdecode(shard.arrays["paths"][start:stop].tobytes())
        return str(json.loads(shard.arrays["names"].tobytes())[row])

    def class_counts(self) -> Array:
        counts = np.zeros(len(self._classes), np.int64)
        for at in range(0, len(self.ids), _COUNTED_AT_ONCE) if self._classes else ():
            ids = self.ids[at : at + _COUNTED_AT_ONCE]
            for shard, _, rows in self._by_shard(np.arange(ids.start, ids.stop)):
                counts += np.bincount(shard.labels_of(rows), minlength=len(counts))
        return counts

    def _by_shard(self, ids: Array) -> Iterator[tuple[_Mapped, Array, Array]]:
        if not len(ids):
            return
        order = np.argsort(ids)
        holders = np.searchsorted(self._firsts, ids[order], side="right") - 1
        indices, starts = np.unique(holders, return_index=True)
        for index, where in zip(indices.tolist(), np.split(order, starts[1:]), strict=True):
            shard = self._open(index)
            rows = ids[where] - self._firsts[index]
            yield shard, where, rows if shard.live_rows is None else shard.live_rows[rows]

    def _open(self, index: int) -> _Mapped:
        if index not in self._mapped:
            if len(self._mapped) >= _MAX_MAPPED:
                self._mapped.popitem(last=False)
            self._mapped[index] = self._map(self._shards[index])
        return self._mapped[index]

    def _map(self, shard: Shard) -> _Mapped:
        arrays, metadata = map_arrays(self._folder / shard.name)
        own = json.loads(metadata.get("categories", "{}"))
        categories = {}
        for index, column in enumerate(self._columns):
            if "categories" in column:
                categories[index] = _renumbering(own[column["name"]], column["categories"])
        live = np.delete(np.arange(shard.rows), shard.omitted) if shard.omitted else None
        labels = _renumbering(json.loads(metadata["classes"]), self._classes)
        return _Mapped(arrays, live, labels, categories)


def _renumbering(names: list[str], known: list[str]) -> Array:
    return np.array(positions_in(known, names), np.int64)
