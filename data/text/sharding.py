"""Checks and tokenises a file's rows, and writes them to shards."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpuflow.core.job.data import Data
from gpuflow.core.progress import Advance, announce, note
from gpuflow.core.units import count, listed
from gpuflow.data.hf_models import BaseModel
from gpuflow.data.shard_store import ShardStore
from gpuflow.data.source import Source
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
from gpuflow.data.text.records import BadRows, JsonTable, open_any_table, place, read_records
from gpuflow.data.text.rows import KEYS, RowReader, identity_of
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.holdout import Holdout, hash_text
from gpuflow.training.formats.parts import Part, moments_of
from gpuflow.training.formats.shards import SPLITS, Shard, Split
from gpuflow.training.formats.text_shards import TextShardWriter
from gpuflow.training.formats.tokens import (
    BadRow,
    Encoded,
    Encoder,
    NoTemplate,
    Row,
    TooLong,
    encode_text,
)

DEFAULT_TEXT = "text"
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


class ConversationSharder(TextSharder):
    @cached_property
    def _encoder(self) -> Encoder:
        try:
            return Encoder(self.base.tokenizer, self.max_length)
        except FormatError as error:
            raise self.base.refusal(str(error)) from None

    def hashes(self, path: str) -> Iterator[tuple[int, int]]:
        for number, _, row in self._rows(path, RowReader(self.data.text), BadRows(path)):
            yield number, hash_text(identity_of(row))

    def shard(
        self,
        path: str,
        split: Split | None,
        holdout: Holdout,
        cutoffs: Cutoffs | None,
        left_out: Collection[int],
    ) -> Part:
        reader, bad, needed = RowReader(self.data.text), BadRows(path), 0
        with _Writer(path, self.shard_store, "int32") as writer:
            for number, record, row in self._rows(path, reader, bad):
                if (hashed := hash_text(identity_of(row))) in left_out:
                    continue
                try:
                    if holdout.by and holdout.decides(split):
                        hashed = _group_of(record, holdout.by)
                    pieces = [
                        (each, self._encode(each, path, number))
                        for each in self._encoder.pieces(row)
                    ]
                except BadRow as problem:
                    bad.add(number, problem)
                    needed = max(needed, problem.tokens if isinstance(problem, TooLong) else 0)
                    continue
                side = holdout.split_of_hash(split, partial(int, hashed))
                for piece, encoded in pieces:
                    writer.add(side, piece, encoded, encoded.trained)
                if side == "train" and not writer.example:
                    writer.example = place(path, number), self._encoder.shown(pieces[0][1])
            if not self.data.skip_unreadable:
                bad.refuse(
                    f"A train.max_length of {needed} would hold them. Else correct"
                    if needed
                    else "Correct"
                )
            if unused := [name for name in reader.unused if name != folded(holdout.by or "")]:
                writer.notes.append(f"{path}: not used: {listed(unused)}")
            return writer.finish([], bad)

    def _rows(self, path: str, reader: RowReader, bad: BadRows) -> Iterator[tuple[int, Any, Row]]:
        known = [*KEYS, folded(self.data.text or "text")]
        for number, record in read_records(self.source.open, path, known, self.data):
            try:
                row = reader.read(record)
            except BadRow as problem:
                bad.add(number, problem)
            else:
                yield number, record, row

    def _encode(self, row: Row, path: str, number: int) -> Encoded:
        try:
            return self._encoder.encode(row)
        except NoTemplate:
            raise self.base.refusal(
                f"it has no chat template, and {place(path, number)} is a conversation. Name the "
                "model's instruct version, or give rows of prompt and completion, or of text."
            ) from None


def _group_of(record: Any, key: str) -> int:
    items = record.items() if isinstance(record, dict) else ()
    if not (found := [v for k, v in items if folded(k) == folded(key) and v is not None]):
        raise BadRow(f"it has no {key}, which data.split.by needs")
    return hash_text(str(found[0]).strip())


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
        bad, cut = BadRows(path), BadRows(path)
        wanted = list(dict.fromkeys([label, text, *splitter.columns]))
        with _Writer(path, self.shard_store, "float64" if self.regresses else "int32") as writer:
            for batch in labelled(table, wanted, surveys[label]):
                hashes = _hashes(texts := batch.cells[text].to_pylist())
                masks = splitter.sides(batch, split, hashes.copy)
                sides = np.argmax([masks[each] for each in SPLITS], axis=0)
                rows = zip(
                    batch.rows,
                    texts,
                    read_labels(column, batch),
                    sides,
                    hashes.tolist(),
                    strict=True,
                )
                for number, said, y, side, hashed in rows:
                    if not said:
                        bad.add(number, f"its {text} is empty")
                    elif hashed not in left_out:
                        encoded = encode_text(self.base.tokenizer, said, self.max_length)
                        writer.add(SPLITS[side], {"text": said}, encoded, y)
                        if len(encoded.tokens) == self.max_length:
                            cut.add(number, "")
            if not data.skip_unreadable:
                bad.refuse()
            if isinstance(table, JsonTable):
                bad.total += table.bad_rows.total
                bad.named += table.bad_rows.named
            if cut.total:
                writer.notes.append(
                    f"Warning: only the first {self.max_length:,} tokens are read of "
                    f"{count(cut.total, 'text')}, such as {cut.named[0].removesuffix(': ')}"
                )
            return writer.finish(
                column.categories if isinstance(column, CategoryColumn) else [], bad
            )


def _hashes(texts: list[str]) -> Array:
    return np.fromiter(map(hash_text, texts), np.uint64, len(texts))


@dataclass
class _Writer(ExitStack):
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
