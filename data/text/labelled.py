"""Checks and tokenises a table's texts, with their classes or numbers."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from gpuflow.core.units import count
from gpuflow.data.tables.columns import (
    CategoryColumn,
    DecimalHints,
    label_column,
    read_labels,
    target_column,
)
from gpuflow.data.tables.sharding import DEFAULT_LABEL, labelled
from gpuflow.data.tables.splitting import Cutoffs, RowSplitter
from gpuflow.data.tables.survey import find_column, survey
from gpuflow.data.tables.table import Table, folded
from gpuflow.data.text.records import BadRows, JsonTable, open_any_table, place
from gpuflow.data.text.sharding import RowWriter, TextSharder
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.holdout import Holdout, hash_text
from gpuflow.training.formats.parts import Part
from gpuflow.training.formats.shards import SPLITS, Split
from gpuflow.training.formats.tokens import (
    encode_text,
)

DEFAULT_TEXT = "text"


@dataclass(frozen=True)
class LabelledSharder(TextSharder):
    regresses: bool

    def open(self, path: str) -> Table:
        known = [self.data.text or DEFAULT_TEXT, self.data.label or DEFAULT_LABEL]
        return open_any_table(self.source.open, path, known, self.data)

    def hashes(self, path: str) -> Iterator[tuple[int, int]]:
        table = self.open(path)
        text = find_column(table, self.data.text or DEFAULT_TEXT, "data.text")
        for batch in table.batches([text]):
            yield from zip(batch.rows, _hashes(batch.cells[text].to_pylist()).tolist(), strict=True)

    def shard(
        self,
        path: str,
        split: Split | None,
        holdout: Holdout,
        cutoffs: Cutoffs | None,
        left_out: Collection[int],
    ) -> Part:
        table, data = self.open(path), self.data
        text = find_column(table, data.text or DEFAULT_TEXT, "data.text")
        label = find_column(table, data.label or DEFAULT_LABEL, "data.label")
        if text == label:
            raise FormatError(f"data.text and data.label are the same column, {text}")
        surveys, total = survey(table, [label], data, label)
        decimal = DecimalHints.of(table, surveys.values(), data.decimal)
        as_text = folded(label) in map(folded, data.categorical)
        column = (
            target_column(surveys[label], decimal)
            if self.regresses
            else label_column(surveys[label], total, decimal, as_text)
        )
        if not holdout.decides(split):
            holdout, cutoffs = Holdout(holdout.fraction), None
        splitter = RowSplitter(table, data, holdout, cutoffs)
        bad, cut = BadRows(path), array("q")
        wanted = list(dict.fromkeys([label, text, *splitter.columns]))
        with RowWriter(path, self.shard_store, "float64" if self.regresses else "int32") as writer:
            for batch in labelled(table, wanted, surveys[label]):
                hashes = _hashes(texts := batch.cells[text].to_pylist())
                masks = splitter.sides(batch, split, hashes.copy)
                sides = np.argmax([masks[each] for each in SPLITS], axis=0)
                labels = read_labels(column, batch)
                rows = zip(batch.rows, texts, labels, sides, hashes.tolist(), strict=True)
                for number, said, y, side, hashed in rows:
                    if not said:
                        bad.add(number, f"its {text} is empty")
                    elif hashed not in left_out:
                        encoded = encode_text(self.base.tokenizer, said, self.max_length)
                        writer.add(SPLITS[side], {"text": said}, encoded, y)
                        if len(encoded.tokens) == self.max_length:
                            cut.append(number)
            if not data.skip_unreadable:
                bad.refuse()
            if isinstance(table, JsonTable):
                bad.total += table.bad_rows.total
                bad.named += table.bad_rows.named
            if cut:
                writer.notes.append(
                    f"Warning: only the first {self.max_length:,} tokens are read of "
                    f"{count(len(cut), 'text')}, such as {place(path, cut[0])}"
                )
            return writer.finish(
                column.categories if isinstance(column, CategoryColumn) else [], bad
            )


def _hashes(texts: list[str]) -> Array:
    return np.fromiter(map(hash_text, texts), np.uint64, len(texts))
