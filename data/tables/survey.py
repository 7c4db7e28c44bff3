"""A first pass over a table, which finds out what each column holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.training import Data
from gpuflow.data.tables import numbers
from gpuflow.data.tables.files import Table, folded
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.parts import MAX_NUMBERED_CLASSES

MAX_CATEGORIES = 1000

_DATE = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b|^\d{1,2}:\d\d\b|^\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}$"
_AMOUNT = r"^[-+(']?\s*(?:[$€£¥]|[A-Z]{3} )?\s*-?\d[\d.,\s']*(?:[$€£¥%)-]| [A-Za-zµ°/]{1,4})?$"


@dataclass
class Sighting:
    """How many cells are of some sort, and the first of them."""

    count: int = 0
    row: int = 0
    value: str = ""

    def __bool__(self) -> bool:
        return self.count > 0

    def see(self, mask: Array, rows: Sequence[int], cells: pa.Array) -> None:
        if not self.count and mask.any():
            first = int(mask.argmax())
            self.row, self.value = rows[first], cells[first].as_py()
        self.count += int(mask.sum())


class ColumnSurvey:
    def __init__(self, table: Table, name: str, extra_blanks: Sequence[str], distinct: int) -> None:
        self.name, self._path, self.is_typed = name, table.path, name in table.typed
        self.extra_blanks = tuple(word.lower() for word in extra_blanks)
        self.numbers, self.ambiguous, self.text = Sighting(), Sighting(), Sighting()
        self.only_with = {".": Sighting(), ",": Sighting()}
        self.dates, self.amounts = Sighting(), Sighting()
        # The first row of each value, until there are more than `distinct` of them.
        self.values: dict[str, int] = {}
        self._distinct = distinct

    @property
    def overflowed(self) -> bool:
        return len(self.values) > self._distinct

    def see(self, rows: Sequence[int], cells: pa.Array) -> None:
        filled = ~numbers.is_among(cells, numbers.BLANKS_AMONG_NUMBERS + self.extra_blanks)
        dot, comma = filled & numbers.is_number(cells, "."), filled & numbers.is_number(cells, ",")
        text = filled & ~dot & ~comma
        self.numbers.see(dot | comma, rows, cells)
        self.only_with["."].see(dot & ~comma, rows, cells)
        self.only_with[","].see(comma & ~dot, rows, cells)
        self.ambiguous.see(filled & numbers.is_ambiguous(cells), rows, cells)
        if text.any():
            self.text.see(text, rows, cells)
            self.dates.see(text & numbers.matches(cells, _DATE), rows, cells)
            self.amounts.see(text & numbers.matches(cells, _AMOUNT), rows, cells)
        if not self.overflowed:
            values = cells.to_pylist()
            first_rows = dict(zip(reversed(values), reversed(rows), strict=True))
            self.values = first_rows | self.values

    def problem(self, where: Sighting, text: str) -> FormatError:
        place = f"{self._path}, row {where.row}, column {self.name}"
        return FormatError(f"{place}: {where.value!r} {text}")


def survey(
    table: Table, columns: Sequence[str], data: Data, label: str | None = None
) -> tuple[dict[str, ColumnSurvey], int]:
    """Each column's survey, and the number of rows."""
    surveys = {
        name: ColumnSurvey(
            table, name, data.missing, MAX_NUMBERED_CLASSES if name == label else MAX_CATEGORIES
        )
        for name in columns
    }
    rows = 0
    for batch in table.batches(columns):
        rows += len(batch.rows)
        for name, cells in batch.cells.items():
            surveys[name].see(batch.rows, cells)
    if not rows:
        raise FormatError(f"{table.path} has a header and no rows")
    return surveys, rows


def find_column(table: Table, name: str, field: str) -> str:
    found = [each for each in table.columns if each == name]
    found = found or [each for each in table.columns if folded(each) == folded(name)]
    if len(found) > 1:
        raise FormatError(f"{table.path} has two columns called {name}. Rename one.")
    if not found:
        named = [each for each in table.columns if each]
        listed = ", ".join(named[:30]) + (", ..." if len(named) > 30 else "")
        raise FormatError(
            f"{table.path} has no column {name}, which {field} needs.{suggestion(name, named)} "
            f"Its header reads: {listed}"
        )
    return found[0]
