"""Reads a table's rows as a trained model takes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuflow.core.job.data import Data
from gpuflow.core.progress import note
from gpuflow.core.units import listed
from gpuflow.data.tables import dates
from gpuflow.data.tables.columns import DecimalHints, category_of, date_column, number_column
from gpuflow.data.tables.files import open_table
from gpuflow.data.tables.numbers import DASHES, is_among
from gpuflow.data.tables.survey import MAX_CATEGORIES, ColumnSurvey, find_column, survey
from gpuflow.data.tables.table import Batch, folded
from gpuflow.training.formats.array_files import Opener
from gpuflow.training.formats.arrays import Array


def read_rows(
    open_file: Opener, path: str, columns: list[dict[str, Any]], data: Data, keeps_all: bool = True
) -> Iterator[tuple[Sequence[int], Array]]:
    """Batches of row numbers and rows. A category that training never saw becomes -1."""
    # A date has several of the model's columns, which follow one another.
    columns = [each for each in columns if each.get("date_part") in (None, dates.PARTS[0])]
    table = open_table(open_file, path, [column["name"] for column in columns], data)
    by_name = {find_column(table, column["name"], "the model"): column for column in columns}
    surveys, _ = survey(table, list(by_name), data)
    decimal = DecimalHints.of(table, surveys.values(), data.decimal)
    readers = [_reader(column, surveys[name], decimal, data) for name, column in by_name.items()]
    units, empty = list[str](), list[str]()
    for batch in table.batches(list(by_name)):
        is_empty = np.logical_and.reduce([_blank(batch, surveys[n], c) for n, c in by_name.items()])
        has_dash = np.logical_or.reduce([is_among(cells, DASHES) for cells in batch.cells.values()])
        is_units, numbers = is_empty & has_dash & (not keeps_all), np.asarray(batch.rows)
        units += numbers[is_units].astype(str).tolist()
        empty += numbers[is_empty & ~is_units].astype(str).tolist()
        if (batch := batch.only(~is_units)).rows:
            x = np.column_stack([each.read(batch) for each in readers])
            yield batch.rows, x.astype(np.float32)
    if units:
        note(f"{path}: left out row {listed(units)}, which has only dashes, as a row of units does")
    if empty:
        note(f"Warning: {path}, row {listed(empty)}: no column that the model takes has a value")
    for each in readers:
        if isinstance(each, _Categories) and each.unseen:
            note(f"Warning: {path}, {each.about_unseen()}")


def _blank(batch: Batch, found: ColumnSurvey, column: dict[str, Any]) -> Array:
    categories = {name.lower() for name in column.get("categories", ()) if name}
    return is_among(batch.cells[found.name], tuple({*found.blanks} - categories))


def _reader(column: dict[str, Any], found: ColumnSurvey, decimal: DecimalHints, data: Data) -> Any:
    if "categories" in column:
        return _Categories(found, column["categories"])
    if "date_part" in column:
        return date_column(found, data.day_first, column["day_first"])
    return number_column(found, decimal)


class _Categories:
    def __init__(self, found: ColumnSurvey, known: list[str]) -> None:
        self._survey, self._numbers = found, {name: at for at, name in enumerate(known)}
        # The first row of each.
        self.unseen: dict[str, int] = {}

    def read(self, batch: Batch) -> Array:
        coded = batch.cells[self._survey.name].dictionary_encode()
        names = [category_of(cell, self._survey) for cell in coded.dictionary.to_pylist()]
        numbers = np.array([self._numbers.get(name, -1) for name in names])
        codes = np.asarray(coded.indices)
        if (numbers < 0).any() and len(self.unseen) < MAX_CATEGORIES:
            for name, at in zip(names, np.unique(codes, return_index=True)[1], strict=True):
                if name not in self._numbers:
                    self.unseen.setdefault(name, batch.rows[at])
        return np.asarray(numbers[codes])

    def about_unseen(self) -> str:
        hints = {folded(name): f"; it saw {name!r}" for name in self._numbers}
        names = [f"{c!r} (row {row}{hints.get(folded(c), '')})" for c, row in self.unseen.items()]
        return f"column {self._survey.name}: training never saw {listed(names)}"
