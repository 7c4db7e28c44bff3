"""Defines how a file of text is sharded, and writes its tokenised rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuflow.core.job.data import Data
from gpuflow.core.progress import Advance, announce, note
from gpuflow.core.units import count
from gpuflow.data.hf_models import BaseModel
from gpuflow.data.shard_store import ShardStore
from gpuflow.data.source import Source
from gpuflow.data.tables.splitting import Cutoffs
from gpuflow.data.text.records import BadRows
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.parts import Part, moments_of
from gpuflow.training.formats.shards import SPLITS, Shard, Split
from gpuflow.training.formats.text_shards import TextShardWriter
from gpuflow.training.formats.tokens import (
    Encoded,
    Row,
)

_SHOWN_CHARACTERS = 2000
_REPORT_ROWS = 5000


@dataclass(frozen=True)
class TextSharder(ABC):
    source: Source
    data: Data
    shard_store: ShardStore
    base: BaseModel
    max_length: int

    @abstractmethod
    def shard(
        self,
        path: str,
        split: Split | None,
        holdout: Holdout,
        cutoffs: Cutoffs | None,
        left_out: Collection[int],
    ) -> Part:
        """Shard a file, apart from the rows whose hashes are `left_out`."""

    @abstractmethod
    def hashes(self, path: str) -> Iterator[tuple[int, int]]:
        """Yield each usable row's number and the hash of what it says."""


@dataclass
class RowWriter(ExitStack):
    """Writes a file's rows by their splits, and counts their tokens."""

    path: str
    shard_store: ShardStore
    label_type: str
    # One row's place, and how the model sees it.
    example: tuple[str, str] | None = None
    # They are said again whenever the shards are reused.
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__init__()
        self._counts = {"rows": 0, "tokens": 0, "trained": 0, "longest": 0}
        self._labels, scratch = array("d"), self.shard_store.scratch
        self._writers = {
            split: self.enter_context(
                closing(TextShardWriter(scratch, split == "test", self.label_type))
            )
            for split in SPLITS
        }

    def add(self, split: Split, row: Row, encoded: Encoded, label: float) -> None:
        self._writers[split].add(row, encoded, label)
        counts, longest = self._counts, max(len(each.tokens) for each in encoded.sequences())
        counts["rows"], counts["longest"] = counts["rows"] + 1, max(counts["longest"], longest)
        if split == "train":
            counts["tokens"] += len(encoded.tokens)
            counts["trained"] += encoded.trained
            self._labels.append(label)
        if counts["rows"] % _REPORT_ROWS == 0:
            announce(Advance(None, f"{self.path}: {counts['rows']:,} rows tokenised"))

    def finish(self, classes: list[str], bad: BadRows) -> Part:
        if not self._counts["rows"]:
            raise FormatError(f"{self.path} has no rows to use{bad.listing()}")
        if bad.total:
            self.notes.append(f"Left out {count(bad.total, 'row')}:{bad.listing()}")
        shards: dict[Split, list[Shard]] = {split: [] for split in SPLITS}
        for split, writer in self._writers.items():
            for shard, file in writer.finish({"classes": classes}):
                self.shard_store.keep(shard, file)
                shards[split].append(shard)
        example = self.example and [self.example[0], _shortened(self.example[1])]
        features = self._counts | {"example": example, "notes": self.notes}
        target = moments_of(np.asarray(self._labels)) if self.label_type == "float64" else None
        train, test, validation = shards.values()
        return Part(self.path, classes, train, test, features, validation, target)


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def join_text(parts: Sequence[Part]) -> dict[str, Any]:
    """Say what has been found in the files, and return what the trainer needs of that."""
    found = [part.features for part in parts]
    for text in (text for each in found for text in each["notes"]):
        note(text)
    if example := next(filter(None, (each["example"] for each in found)), None):
        note(f"{example[0]}, as the model sees it. It is trained on what is in ⟦ ⟧:\n{example[1]}")
    tokens, trained = (sum(each[name] for each in found) for name in ("tokens", "trained"))
    longest = max(each["longest"] for each in found)
    share = f", of which {trained:,} ({trained / tokens:.0%}) are trained on" if trained else ""
    note(f"An epoch has {tokens:,} tokens{share}. The longest row has {longest:,}")
    return {"longest": longest}
