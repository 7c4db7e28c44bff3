"""Reads a file of any format as records, or as a table, and gathers what is wrong with its rows."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa

from gpuflow.core.job.data import Data
from gpuflow.core.units import count
from gpuflow.data.tables.files import open_table
from gpuflow.data.tables.parquet import ParquetTable
from gpuflow.data.tables.table import Batch, Table, clean, trimmed
from gpuflow.data.text import is_json, is_json_lines
from gpuflow.data.text.json_rows import read_json
from gpuflow.training.formats.array_files import Opener
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.tokens import BadRow

_NAMED_ROWS = 10
_BATCH_ROWS = 1000


def read_records(
    open_file: Opener, path: str, known_columns: Collection[str], data: Data
) -> Iterator[tuple[int, Any]]:
    """Yield each row after its number. A row that cannot be parsed is a BadRow."""
    if is_json(path):
        for line, value in read_json(open_file, path, data.encoding):
            rows = [value] if is_json_lines(path) else _unwrapped(value, known_columns)
            yield from ((line, each) for each in rows)
        return
    table = open_table(open_file, path, known_columns, data)
    if isinstance(table, ParquetTable):
        yield from enumerate(table.records(), 1)
        return
    names = [name for name in table.columns if name]
    for batch in table.batches(names):
        lines = zip(*(batch.cells[name].to_pylist() for name in names), strict=True)
        records = (dict(zip(names, cells, strict=True)) for cells in lines)
        yield from zip(batch.rows, records, strict=True)


def _unwrapped(value: Any, known_columns: Collection[str]) -> list[Any]:
    """Return the rows of a document such as {"data": [...]}, or else the value as one row."""
    if not isinstance(value, dict) or any(key.lower() in known_columns for key in value):
        return [value]
    lists = [each for each in value.values() if isinstance(each, list) and each]
    return lists[0] if len(lists) == 1 and isinstance(lists[0][0], dict) else [value]


def place(path: str, number: int) -> str:
    return f"{path}, {'line' if is_json(path) else 'row'} {number}"


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow(
            "it is not UTF-8, or has half of an emoji. Save it as UTF-8, or set data.encoding"
        ) from None
    return text


@dataclass
class BadRows:
    """Counts a file's rows that cannot be used, and names the first of them."""

    path: str
    total: int = 0
    named: list[str] = field(default_factory=list)

    def add(self, number: int, problem: object) -> None:
        self.total += 1
        if len(self.named) < _NAMED_ROWS:
            self.named.append(f"{place(self.path, number)}: {problem}")

    def listing(self) -> str:
        unnamed = self.total - len(self.named)
        more = [f"and {unnamed:,} more"] if unnamed else []
        return "\n  ".join(["", *self.named, *more])

    def refuse(self, remedy: str = "Correct") -> None:
        if self.total:
            raise FormatError(
                f"{count(self.total, 'row')} cannot be used. {remedy} that, or set "
                f"data.skip_unreadable to true to leave such rows out.{self.listing()}"
            )


def open_any_table(open_file: Opener, path: str, known: Collection[str], data: Data) -> Table:
    return (JsonTable if is_json(path) else open_table)(open_file, path, known, data)


class JsonTable:
    """Shows JSON rows as a table, so that their labels are read by the same rules."""

    usual_decimal: str | None = "."
    typed: Collection[str] = ()

    def __init__(self, open_file: Opener, path: str, known: Collection[str], data: Data) -> None:
        self.path, self._arguments = path, (open_file, path, [n.lower() for n in known], data)
        self._skips, self.bad_rows = data.skip_unreadable, BadRows(path)
        first = islice(self._rows(), _BATCH_ROWS)
        self.columns = list(dict.fromkeys(name for _, row in first for name in row))
        if not self.columns:
            raise FormatError(f"{path} has no rows")

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        rows = self._rows()
        while part := list(islice(rows, _BATCH_ROWS)):
            cells = {name: [row.get(name, "") for _, row in part] for name in columns}
            arrays = {name: trimmed(pa.array(each, pa.string())) for name, each in cells.items()}
            yield Batch([number for number, _ in part], arrays)

    def _rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        self.bad_rows = BadRows(self.path)
        for number, record in read_records(*self._arguments):
            try:
                if not isinstance(record, dict):
                    raise record if isinstance(record, BadRow) else BadRow("it is no JSON object")
                row = {clean(name): _as_cell(value) for name, value in record.items()}
            except BadRow as problem:
                self.bad_rows.add(number, problem)
            else:
                yield number, row
        if not self._skips:
            self.bad_rows.refuse()


def _as_cell(value: Any) -> str:
    if isinstance(value, str):
        return require_unicode(value)
    return "" if value is None else json.dumps(value)
