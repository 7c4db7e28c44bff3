"""Reads a table's rows as a trained model takes them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
from gpuflow.training.formats.booleans import positions_in, truth_of

# So many times larger than nearly all of training's values, or smaller than their usual size.
_TOO_LARGE, _TOO_SMALL = 3, 30
_ODD_SHARE, _FEWEST_ROWS = 0.03, 10


def read_rows(
    open_file: Opener,
    path: str,
    columns: list[dict[str, Any]],
    data: Data,
    keeps_all: bool = True,
    kept_columns: Sequence[str] = (),
) -> Iterator[tuple[Sequence[int], Array, list[list[str]]]]:
    """Yield batches of row numbers, rows, and the cells of each of `kept_columns`.

    A category that training never saw becomes -1.
    """
    times = _times_of_day(columns)
    # A date has several of the model's columns, which follow one another.
    columns = [each for each in columns if each.get("date_part") in (None, dates.PARTS[0])]
    table = open_table(open_file, path, [column["name"] for column in columns], data)
    by_name = {find_column(table, column["name"], "the model"): column for column in columns}
    surveys, _ = survey(table, list(by_name), data)
    decimal = DecimalHints.of(table, surveys.values(), data.decimal)
    readers = [
        _reader(column, surveys[name], decimal, data, times.get(column["name"]))
        for name, column in by_name.items()
    ]
    kept = [find_column(table, name, "--keep") for name in kept_columns]
    units, empty = list[str](), list[str]()
    for batch in table.batches(list(dict.fromkeys([*by_name, *kept]))):
        is_empty = np.logical_and.reduce([_blank(batch, surveys[n], c) for n, c in by_name.items()])
        has_dash = np.logical_or.reduce([is_among(batch.cells[name], DASHES) for name in by_name])
        is_units, numbers = is_empty & has_dash & (not keeps_all), np.asarray(batch.rows)
        units += numbers[is_units].astype(str).tolist()
        empty += numbers[is_empty & ~is_units].astype(str).tolist()
        if (batch := batch.only(~is_units)).rows:
            x = np.column_stack([each.read(batch) for each in readers])
            yield batch.rows, x.astype(np.float32), [batch.cells[n].to_pylist() for n in kept]
    if units:
        note(f"{path}: left out row {listed(units)}, which has only dashes, as a row of units does")
    if empty:
        note(f"Warning: {path}, row {listed(empty)}: no column that the model takes has a value")
    for each in readers:
        if isinstance(each, _Categories) and each.unseen:
            note(f"Warning: {path}, {each.about_unseen()}")
        elif isinstance(each, _Numbers) and (doubt := each.about_scale()):
            note(f"Warning: {path}, {doubt}")


def _times_of_day(columns: list[dict[str, Any]]) -> dict[str, float]:
    """Return, for each column of dates that had one time of day in training, that time."""
    waves = {(c["name"], c["date_part"]): c.get("constant") for c in columns if "date_part" in c}
    times = {}
    for name, _ in waves:
        sine, cosine = waves[name, "day_sin"], waves[name, "day_cos"]
        if sine is not None and cosine is not None:
            turn = math.atan2(sine, cosine) / (2 * math.pi)
            times[name] = float(round(turn * dates.DAY_SECONDS) % dates.DAY_SECONDS)
    return times


def _blank(batch: Batch, found: ColumnSurvey, column: dict[str, Any]) -> Array:
    categories = {name.lower() for name in column.get("categories", ()) if name}
    return is_among(batch.cells[found.name], tuple({*found.blanks} - categories))


def _reader(
    column: dict[str, Any],
    found: ColumnSurvey,
    decimal: DecimalHints,
    data: Data,
    time_of_day: float | None,
) -> Any:
    if "categories" in column:
        return _Categories(found, column["categories"])
    if "date_part" in column:
        dated = date_column(found, data.day_first, column["day_first"])
        return replace(dated, time_of_day=time_of_day)
    return _Numbers(found, column, decimal)


class _Numbers:
    """Reads a column of numbers, and notices if they are on another scale than in training."""

    def __init__(self, found: ColumnSurvey, column: dict[str, Any], decimal: DecimalHints) -> None:
        self._survey, self._column = found, column
        # Training may have had 0 and 1 where this file has booleans.
        filled = (value for value in found.values if value.lower() not in found.blanks)
        is_flag = 0 <= column["mean"] <= 1 and column["std"] <= 1
        is_boolean = is_flag and found.text and all(truth_of(v) is not None for v in filled)
        self._numbers = None if is_boolean else number_column(found, decimal)
        self._count, self._large, self._squares = 0, 0, 0.0

    def read(self, batch: Batch) -> Array:
        if self._numbers is None:
            return np.array([*map(truth_of, batch.cells[self._survey.name].to_pylist())], float)
        values = self._numbers.read(batch)
        sizes = np.abs(values[~np.isnan(values)]).astype(np.float64)
        bound = _TOO_LARGE * (abs(self._column["mean"]) + 3 * self._column["std"])
        self._count, self._large = (
            self._count + len(sizes),
            self._large + int((sizes > bound).sum()),
        )
        self._squares += float(np.square(sizes).sum())
        return values

    def about_scale(self) -> str | None:
        mean, std = self._column["mean"], self._column["std"]
        # A column that never varied has no effect, whatever its values.
        if not self._count or "constant" in self._column or std > 1e29:
            return None
        size = math.sqrt(self._squares / self._count)
        if self._large > _ODD_SHARE * self._count:
            found = f"{self._large:,} of {self._count:,} values are far larger"
        elif self._count >= _FEWEST_ROWS and 0 < size < math.hypot(mean, std) / _TOO_SMALL:
            found = f"its values, of about {size:.3g}, are far smaller"
        else:
            return None
        return (
            f"column {self._survey.name}: {found} than in training, where they were {mean:.3g} "
            f"± {std:.3g}. Has the unit changed?"
        )


class _Categories:
    def __init__(self, found: ColumnSurvey, known: list[str]) -> None:
        self._survey, self._known = found, known
        # The first row of each.
        self.unseen: dict[str, int] = {}

    def read(self, batch: Batch) -> Array:
        coded = batch.cells[self._survey.name].dictionary_encode()
        names = [category_of(cell, self._survey) for cell in coded.dictionary.to_pylist()]
        numbers = np.array(positions_in(self._known, names))
        codes = np.asarray(coded.indices)
        if (numbers < 0).any() and len(self.unseen) < MAX_CATEGORIES:
            firsts = np.unique(codes, return_index=True)[1]
            for name, number, at in zip(names, numbers, firsts, strict=True):
                if number < 0:
                    self.unseen.setdefault(name, batch.rows[at])
        return np.asarray(numbers[codes])

    def about_unseen(self) -> str:
        hints = {folded(name): f"; it saw {name!r}" for name in self._known}
        names = [f"{c!r} (row {row}{hints.get(folded(c), '')})" for c, row in self.unseen.items()]
        return f"column {self._survey.name}: training never saw {listed(names)}"
