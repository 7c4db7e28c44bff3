"""Writes a stream of tokenised rows to shards, in bounded memory."""

from __future__ import annotations

import json
import tempfile
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .array_shards import SHARD_BYTES
from .arrays import Array, as_raw
from .shards import Shard, shard_count, write_shard
from .tokens import Encoded, Row

_MIN_ROWS = 64
# A token and its mark.
_TOKEN = np.dtype([("token", np.int32), ("mark", np.uint8)])


class TextShardWriter:
    """Rows are spilled to disk as they come, then shuffled, as files are often sorted by topic."""

    def __init__(self, scratch: Path, keeps_rows: bool, label_type: str) -> None:
        """With `keeps_rows` the text is stored too, for a model that has another tokenizer."""
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._spill = (self._folder / "rows").open("w+b")
        self._keeps_rows, self._label_type = keeps_rows, label_type
        self._starts, self._lengths, self._labels = array("q", [0]), array("i"), array("d")

    def add(self, row: Row, encoded: Encoded, label: float) -> None:
        tokens = np.empty(len(encoded.tokens), _TOKEN)
        tokens["token"], tokens["mark"] = encoded
        text = json.dumps(row, ensure_ascii=False).encode() if self._keeps_rows else b""
        self._starts.append(self._starts[-1] + self._spill.write(tokens.tobytes() + text))
        self._lengths.append(len(tokens))
        self._labels.append(label)

    def close(self) -> None:
        self._spill.close()

    def finish(self, metadata: Mapping[str, Any]) -> Iterator[tuple[Shard, Path]]:
        """Yield each shard with its file, which the caller must take away."""
        if not (rows := len(self._labels)):
            return
        count = shard_count(self._starts[-1], rows, SHARD_BYTES, _MIN_ROWS)
        piles = np.array_split(np.random.default_rng(0).permutation(rows), count)
        for index, pile in enumerate(piles):
            tensors = {name: as_raw(each) for name, each in self._arrays(pile).items()}
            shard = write_shard(self._folder, tensors, metadata, (index + 0.5) / count)
            yield shard, self._folder / shard.name

    def _arrays(self, rows: Array) -> dict[str, Array]:
        tokens, texts = [], []
        for row in rows.tolist():
            self._spill.seek(self._starts[row])
            record = self._spill.read(self._starts[row + 1] - self._starts[row])
            tokens.append(np.frombuffer(record, _TOKEN, self._lengths[row]))
            texts.append(record[tokens[-1].nbytes :])
        joined = np.concatenate(tokens)
        return {
            "tokens": joined["token"],
            "marks": joined["mark"],
            "token_offsets": np.cumsum([0, *map(len, tokens)], dtype=np.int64),
            "bytes": np.frombuffer(b"".join(texts), np.uint8),
            "offsets": np.cumsum([0, *map(len, texts)], dtype=np.int64),
            "y": np.asarray(self._labels)[rows].astype(self._label_type),
        }
