"""Writes a stream of fixed-size rows to shards, in bounded memory."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import Array, as_raw
from .shards import Shard, shard_count, write_shard

SHARD_BYTES = 16 << 20
CHUNK_BYTES = 2 << 20
_MIN_ROWS = 64


def rows_per_chunk(row_bytes: int) -> int:
    # Wide integers are widened further on their way, so narrow rows are capped by count too.
    return max(1, min(CHUNK_BYTES // max(row_bytes, 1), 1 << 16))


class ArrayShardWriter:
    """Rows are spilled to disk as they come, then spread so that shards mix classes alike."""

    def __init__(self, scratch: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._spill = self._folder / "rows"
        self._record: np.dtype[Any] | None = None
        self.rows = 0

    def add(self, x: Array, y: Array) -> None:
        if self._record is None:
            label = np.float64 if y.dtype.kind == "f" else np.int32
            self._record = np.dtype([("x", x.dtype, x.shape[1:]), ("y", label)])
        records = np.empty(len(y), self._record)
        records["x"], records["y"] = x, y
        _append(self._spill, records)
        self.rows += len(y)

    def finish(self, metadata: Mapping[str, Any]) -> Iterator[tuple[Shard, Path]]:
        """Yield each shard with its file, which the caller must take away."""
        if self._record is None or not self.rows:
            return
        count = shard_count(self.rows * self._record.itemsize, self.rows, SHARD_BYTES, _MIN_ROWS)
        piles = [self._folder / f"pile-{index}" for index in range(count)]
        self._spread(self._record, piles)
        shuffler = np.random.default_rng(0)
        for index, pile in enumerate(piles):
            records = np.memmap(pile, self._record, "r")
            pile.unlink()
            # A rank's range may end inside a shard, so any part of one must be mixed too.
            order = shuffler.permutation(len(records))
            tensors = {name: as_raw(records[name][order]) for name in ("x", "y")}
            shard = write_shard(self._folder, tensors, metadata, (index + 0.5) / count)
            del records, tensors
            yield shard, self._folder / shard.name

    def _spread(self, record: np.dtype[Any], piles: list[Path]) -> None:
        # Several rows per pile and pass, or very large data would cost a file open per row.
        step = max(rows_per_chunk(record.itemsize), min(8 * len(piles), 1 << 14))
        with self._spill.open("rb") as spill:
            for number in range(math.ceil(self.rows / step)):
                records = np.fromfile(spill, record, count=step)
                by_class = np.argsort(records["y"], kind="stable")
                for turn in range(min(len(piles), len(records))):
                    pile = piles[(number * step + turn) % len(piles)]
                    _append(pile, records[by_class[turn :: len(piles)]])
        self._spill.unlink()


def _append(path: Path, records: Array) -> None:
    with path.open("ab") as file:
        records.tofile(file)
