"""Reads a table's rows as a trained model takes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuflow.core.job.data import Data
from gpuflow.data.tables import dates
from gpuflow.data.tables.columns import DecimalHints, category_of, date_column, number_column
from gpuflow.data.tables.files import open_table
from gpuflow.data.tables.survey import ColumnSurvey, find_column, survey
from gpuflow.data.tables.table import Batch
from gpuflow.training.formats.array_files import Opener
from gpuflow.training.formats.arrays import Array


def read_rows(
    open_file: Opener, path: str, columns: list[dict[str, Any]], data: Data
) -> Iterator[tuple[Sequence[int], Array]]:
    """Batches of row numbers and rows. A category that training never saw becomes -1."""
    # A date has several of the model's columns, which follow one another.
    columns = [each for each in columns if each.get("date_part") in (None, dates.PARTS[0])]
    table = open_table(open_file, path, [column["name"] for column in columns], data)
    by_name = {find_column(table, column["name"], "the model"): column for column in columns}
    surveys, _ = survey(table, list(by_name), data)
    decimal = DecimalHints.of(table, surveys.values(), data.decimal)
    readers = [_reader(column, surveys[name], decimal, data) for name, column in by_name.items()]
    for batch in table.batches(list(by_name)):
        yield batch.rows, np.column_stack([each.read(batch) for each in readers]).astype(np.float32)


def _reader(column: dict[str, Any], found: ColumnSurvey, decimal: DecimalHints, data: Data) -> Any:
    if "categories" in column:
        return _Categories(found, column["categories"])
    if "date_part" in column:
        return date_column(found, data.day_first, column["day_first"])
    return number_column(found, decimal)


class _Categories:
    def __init__(self, found: ColumnSurvey, known: list[str]) -> None:
        self._survey, self._numbers = found, {name: at for at, name in enumerate(known)}

    def read(self, batch: Batch) -> Array:
        coded = batch.cells[self._survey.name].dictionary_encode()
        names = [category_of(cell, self._survey) for cell in coded.dictionary.to_pylist()]
        numbers = np.array([self._numbers.get(name, -1) for name in names])
        return np.asarray(numbers[np.asarray(coded.indices)])
