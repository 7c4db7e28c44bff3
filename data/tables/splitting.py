"""Decides which rows are held out: by a hash of the row or of its group, or by their time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np

from gpuflow.core.job.data import Data
from gpuflow.core.progress import note
from gpuflow.data.tables.columns import (
    DateColumn,
    DecimalHints,
    NumberColumn,
    date_column,
    number_column,
)
from gpuflow.data.tables.survey import Sighting, find_column, survey
from gpuflow.data.tables.table import Batch, Table
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.holdout import Holdout, Sides, hash_text
from gpuflow.training.formats.shards import Split

_EPOCH = datetime(1970, 1, 1)


class Cutoffs(NamedTuple):
    """The times from which rows are validated on, and tested on."""

    validation: float
    test: float


class RowSplitter:
    def __init__(self, table: Table, data: Data, holdout: Holdout, cutoffs: Cutoffs | None) -> None:
        self._holdout, self._cutoffs = holdout, cutoffs
        self._time = _time_column(table, data) if cutoffs else None
        self._by = holdout.by and find_column(table, holdout.by, "data.split.by")
        self.columns = [name for name in (self._by, self._time and self._time.survey.name) if name]

    def sides(self, batch: Batch, given: Split | None, row_hashes: Callable[[], Array]) -> Sides:
        if self._cutoffs and self._time:
            times = _times(self._time, batch)
            test = times >= self._cutoffs.test
            validation = ~test & (times >= self._cutoffs.validation)
            return {"train": ~test & ~validation, "test": test, "validation": validation}
        hashes = (lambda: self._group_hashes(batch)) if self._by else row_hashes
        return self._holdout.sides(len(batch.rows), given, hashes)

    def _group_hashes(self, batch: Batch) -> Array:
        coded = batch.cells[self._by or ""].dictionary_encode()
        hashes = np.fromiter(map(hash_text, coded.dictionary.to_pylist()), np.uint64)
        return np.asarray(hashes[np.asarray(coded.indices)])


def time_cutoffs(tables: Iterable[Table], data: Data, test: float, validation: float) -> Cutoffs:
    """Find the times at which to split. Rows of one time stay together, so shares are not exact."""
    found, column = [], None
    for table in tables:
        column = _time_column(table, data)
        found += [_times(column, batch) for batch in table.batches([column.survey.name])]
    distinct, counts = np.unique(np.concatenate(found), return_counts=True)
    newer = counts[::-1].cumsum()[::-1] / counts.sum()
    if len(distinct) < 1 + bool(test) + bool(validation):
        raise FormatError(f"data.split.time: {data.split.time} has too few values to split by")

    def cutoff(share: float, first: int, stop: int) -> int:
        return first + int(np.abs(newer[first:stop] - share).argmin())

    test_at = cutoff(test, 1 + bool(validation), len(newer)) if test else len(newer)
    validation_at = cutoff(test + validation, 1, test_at) if validation else test_at
    edges = np.append(distinct, sys.float_info.max)
    cutoffs = Cutoffs(float(edges[validation_at]), float(edges[test_at]))
    for use, share, time in zip(
        ("Validation", "Held out"), (validation, test), cutoffs, strict=True
    ):
        if share:
            shown = (
                _EPOCH + timedelta(seconds=time)
                if isinstance(column, DateColumn)
                else f"{time:.15g}"
            )
            note(f"{use}: from {data.split.time} {shown} on")
    return cutoffs


def _time_column(table: Table, data: Data) -> NumberColumn | DateColumn:
    name = find_column(table, data.split.time or "", "data.split.time")
    found = survey(table, [name], data)[0][name]
    if found.text:
        return date_column(found, data.day_first)
    return number_column(found, DecimalHints.of(table, [found], data.decimal))


def _times(column: NumberColumn | DateColumn, batch: Batch) -> Array:
    times, odd = column.exact(batch), Sighting()
    odd.see(~np.isfinite(times), batch.rows, batch.cells[column.survey.name])
    if odd:
        raise column.survey.problem(odd, "is no time, and data.split.time needs one in each row")
    return times
