"""Reads the prompts or texts given to `gpuflow predict`."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from typing import Any

from gpuflow.core.job.data import Data
from gpuflow.data.tables.survey import find_column
from gpuflow.data.tables.table import folded
from gpuflow.data.text.records import open_any_table, place, read_records, require_unicode
from gpuflow.data.text.rows import KEYS, RowReader
from gpuflow.training.formats.array_files import Opener
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.tokens import BadRow, Row

# A row's number, the row, and the cells that `--keep` names.
TextInput = tuple[int, Row, list[Any]]


def read_prompts(
    open_file: Opener, path: str, column: str | None, data: Data, kept: Sequence[str]
) -> Iterator[TextInput]:
    """Yield rows in the layouts of training, without their last answers."""
    reader, known = RowReader(column, needs_answer=False), [*KEYS, folded(column or "text")]
    is_plain = path.lower().endswith(".txt")
    records = (
        _lines(open_file, path, data) if is_plain else read_records(open_file, path, known, data)
    )
    for number, record in records:
        try:
            row = reader.read(record)
            cells = {folded(k): v for k, v in record.items()} if isinstance(record, dict) else {}
            if absent := [name for name in kept if folded(name) not in cells]:
                raise BadRow(f"it has no {absent[0]}, which --keep names")
        except BadRow as problem:
            raise FormatError(f"{place(path, number)}: {problem}") from None
        values = (cells[folded(name)] for name in kept)
        yield (
            number,
            row,
            [v if isinstance(v, str | int | float | None) else str(v) for v in values],
        )


def read_texts(
    open_file: Opener, path: str, column: str | None, data: Data, kept: Sequence[str]
) -> Iterator[TextInput]:
    if path.lower().endswith(".txt") and not kept:
        for number, line in _lines(open_file, path, data):
            yield number, {"text": line}, []
        return
    table = open_any_table(open_file, path, [column or "text"], data)
    names = [find_column(table, column or "text", "the model")]
    names += [find_column(table, name, "--keep") for name in kept]
    for batch in table.batches(list(dict.fromkeys(names))):
        columns = (batch.cells[name].to_pylist() for name in names)
        for number, text, *cells in zip(batch.rows, *columns, strict=True):
            yield number, {"text": text}, cells


def _lines(open_file: Opener, path: str, data: Data) -> Iterator[tuple[int, str]]:
    with open_file(path) as raw:
        text = io.TextIOWrapper(raw, data.encoding or "utf-8-sig", "surrogateescape")
        for number, line in enumerate(text, 1):
            try:
                if line.strip():
                    yield number, require_unicode(line.strip())
            except BadRow as problem:
                raise FormatError(f"{path}, line {number}: {problem}") from None
