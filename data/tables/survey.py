"""Makes a first pass over a table to find out what each column holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from gpuflow.core.job.data import Data
from gpuflow.core.job.problems import suggestion
from gpuflow.data.tables import dates, numbers
from gpuflow.data.tables.table import Table, folded
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.parts import MAX_NUMBERED_CLASSES

MAX_CATEGORIES = 1000
_NAMES = WeakKeyDictionary[Table, dict[str, list[str]]]()

_AMOUNT = r"^[-+(']?\s*(?:[$€£¥]|[A-Z]{3} )?\s*-?\d[\d.,\s']*(?:[$€£¥%)-]| [A-Za-zµ°/]{1,4})?$"


@dataclass
class Sighting:
    """A count of the cells of some sort, with the first of them as an example."""

    count: int = 0
    row: int = 0
    value: str = ""

    def __bool__(self) -> bool:
        return self.count > 0

    def see(self, mask: Array, rows: Sequence[int], cells: pa.Array) -> None:
        if not self.count and mask.any():
            first = int(mask.argmax())
            self.row, self.value = int(rows[first]), cells[first].as_py()
        self.count += int(mask.sum())


class ColumnSurvey:
    def __init__(self, table: Table, name: str, extra_blanks: Sequence[str], distinct: int) -> None:
        self.name, self._path, self.is_typed = name, table.path, name in table.typed
        self.extra_blanks = tuple(word.lower() for word in extra_blanks)
        self.blanks = numbers.BLANKS_AMONG_NUMBERS + self.extra_blanks
        self.numbers, self.ambiguous, self.text = Sighting(), Sighting(), Sighting()
        self.only_with = {".": Sighting(), ",": Sighting()}
        self.dates, self.amounts = Sighting(), Sighting()
        self.day_first, self.month_first, self.either_first = Sighting(), Sighting(), Sighting()
        # The first row of each value, until there are more than `distinct` of them.
        self.values: dict[str, int] = {}
        self.most_values = distinct

    @property
    def overflowed(self) -> bool:
        return len(self.values) > self.most_values

    def see(self, rows: Sequence[int], cells: pa.Array) -> None:
        blank = numbers.is_among(cells, self.blanks)
        # Once the decimal mark is known, plain numbers have no more to tell.
        is_known = self.is_typed or self.only_with["."]
        if self.overflowed and numbers.plain_numbers(cells, blank) is not None:
            has_dot = numbers.contains(cells, ".") & ~blank
            if is_known or not has_dot.any():
                self.numbers.see(~blank, rows, cells)
                self.only_with["."].see(has_dot, rows, cells)
                return
        coded = cells.dictionary_encode()
        distinct, codes = coded.dictionary, np.asarray(coded.indices)
        for sighting, mask in self._sorts(distinct):
            sighting.see(mask[codes], rows, cells)
        if not self.overflowed:
            firsts = np.unique(codes, return_index=True)[1][: self.most_values + 1].tolist()
            values = distinct[: len(firsts)].to_pylist()
            self.values = {v: rows[at] for v, at in zip(values, firsts, strict=True)} | self.values

    def _sorts(self, cells: pa.Array) -> Iterator[tuple[Sighting, Array]]:
        filled = ~numbers.is_among(cells, self.blanks)
        dot, comma = filled & numbers.is_number(cells, "."), filled & numbers.is_number(cells, ",")
        yield self.numbers, dot | comma
        yield self.only_with["."], dot & ~comma
        yield self.only_with[","], comma & ~dot
        yield self.ambiguous, filled & numbers.is_ambiguous(cells)
        if (text := filled & ~dot & ~comma).any():
            yield self.text, text
            for sighting, pattern in (
                (self.amounts, _AMOUNT),
                (self.dates, dates.DATE),
                (self.day_first, dates.DAY_FIRST),
                (self.month_first, dates.MONTH_FIRST),
                (self.either_first, dates.EITHER_FIRST),
            ):
                yield sighting, text & numbers.matches(cells, pattern)

    def problem(self, where: Sighting, text: str) -> FormatError:
        place = f"{self._path}, row {where.row}, column {self.name}"
        return FormatError(f"{place}: {where.value!r} {text}")


def survey(
    table: Table, columns: Sequence[str], data: Data, label: str | None = None
) -> tuple[dict[str, ColumnSurvey], int]:
    """Return each column's survey, and the number of rows."""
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
    alike = _by_folded_name(table).get(folded(name), [])
    found = [each for each in alike if each == name] or alike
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


def _by_folded_name(table: Table) -> dict[str, list[str]]:
    """Return the columns by folded name, cached so that lookups in a wide table stay fast."""
    if table not in _NAMES:
        names = _NAMES[table] = {}
        for name in table.columns:
            names.setdefault(folded(name), []).append(name)
    return _NAMES[table]
