"""Checks and tokenises the rows that a language model is to learn."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property, partial
from typing import Any

from gpuflow.core.units import listed
from gpuflow.data.tables.splitting import Cutoffs
from gpuflow.data.tables.table import folded
from gpuflow.data.text.records import BadRows, place, read_records
from gpuflow.data.text.rows import KEYS, RowReader, identity_of
from gpuflow.data.text.sharding import RowWriter, TextSharder
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.holdout import Holdout, hash_text
from gpuflow.training.formats.parts import Part
from gpuflow.training.formats.shards import Split
from gpuflow.training.formats.tokens import (
    BadRow,
    Encoded,
    Encoder,
    NoTemplate,
    Row,
    TooLong,
)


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
        with RowWriter(path, self.shard_store, "int32") as writer:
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
                longer = f"A train.max_length of {needed} would hold the long ones. Else correct"
                bad.refuse(longer if 0 < needed <= self.base.context else "Correct")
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
