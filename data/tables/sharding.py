"""Turns a table into shards of float32 rows, in which a category is stored by its number."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpuflow.core.job.data import Data
from gpuflow.core.progress import note
from gpuflow.core.units import count
from gpuflow.data.shard_store import ShardStore
from gpuflow.data.source import Source
from gpuflow.data.tables import dates
from gpuflow.data.tables.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    DecimalHints,
    NumberColumn,
    feature_column,
    label_column,
    read_labels,
    target_column,
)
from gpuflow.data.tables.doubts import IdFinder, LabelRuns
from gpuflow.data.tables.files import open_table
from gpuflow.data.tables.numbers import DASHES, is_among
from gpuflow.data.tables.profiling import Profiler, join_profiles
from gpuflow.data.tables.splitting import Cutoffs, RowSplitter
from gpuflow.data.tables.survey import ColumnSurvey, Sighting, find_column, survey
from gpuflow.data.tables.table import Batch, Table, folded
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.booleans import are_booleans, merge_spellings, truth_of
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.holdout import Holdout, hash_text, scramble
from gpuflow.training.formats.parts import (
    Part,
    PartWriter,
    is_constant,
    join_moments,
    mean_and_std,
    moments_of,
)
from gpuflow.training.formats.shards import Split

DEFAULT_LABEL = "label"
_NAMED_COLUMNS = 30
# As a standard deviation, this makes every value count as the mean.
_UNBOUNDED = 1e30
# pandas writes its row numbers under these names. In sorted data they give the label away.
_ROW_NUMBERS = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


@dataclass(frozen=True)
class TableSharder:
    source: Source
    data: Data
    shard_store: ShardStore
    regresses: bool

    def open(self, path: str) -> Table:
        data = self.data
        known = [data.label or DEFAULT_LABEL, *(data.features or data.drop)]
        return open_table(self.source.open, path, known, data)

    def shard(
        self, path: str, split: Split | None, holdout: Holdout, cutoffs: Cutoffs | None
    ) -> Part:
        table, data = self.open(path), self.data
        label = find_column(table, data.label or DEFAULT_LABEL, "data.label")
        if not holdout.decides(split):
            holdout, cutoffs = replace(holdout, by=None), None
        splitter = RowSplitter(table, data, holdout, cutoffs)
        names = _feature_names(table, data, label)
        as_text = {find_column(table, name, "data.categorical") for name in data.categorical}
        surveys, rows = survey(table, [label, *names], data, label)
        decimal = DecimalHints.of(table, surveys.values(), data.decimal)
        doubts = _Doubts(surveys[label], data, self.regresses)
        if self.regresses:
            found = doubts.unless_refused(target_column, surveys[label], decimal)
        else:
            arguments = surveys[label], rows, decimal, label in as_text
            found = doubts.unless_refused(label_column, *arguments)
        columns: list[Column] = []
        for name in names:
            facts = surveys[name], rows, decimal, name in as_text, data.day_first
            columns += doubts.unless_refused(feature_column, *facts)
        if doubts.problems:
            # Ids show only when the rows are read, and belong in the same message.
            numbers = [each for each in columns if isinstance(each, NumberColumn)]
            for batch in table.batches([label, *(each.survey.name for each in numbers)]):
                doubts.read(numbers, batch)
            doubts.refuse()
        (labels,) = found

        features = [
            _Feature(column, part)
            for column in columns
            for part in (dates.PARTS if isinstance(column, DateColumn) else [None])
        ]
        are_numbers = [feature.categories is None for feature in features]
        writer, profiler = PartWriter(self.shard_store.scratch), Profiler(rows, len(columns))
        wanted = list(dict.fromkeys([label, *names, *splitter.columns]))
        for batch in labelled(table, wanted, surveys[label]):
            read = doubts.read(columns, batch)
            x, y = np.column_stack(read).astype(np.float32), read_labels(labels, batch)
            for column, values in zip([*columns, labels], [*read, y], strict=True):
                _count(profiler, column, values)
            _refuse_units(batch, surveys[label], x[:, are_numbers])
            sides = splitter.sides(batch, split, partial(_row_hashes, features, x))
            writer.add(x, y, sides)
            for feature, values in zip(
                features, np.ascontiguousarray(x[sides["train"]].T), strict=True
            ):
                feature.learn(values)
        doubts.refuse()
        categories = {
            each.name: each.categories for each in features if each.categories is not None
        }
        classes = labels.categories if isinstance(labels, CategoryColumn) else []
        learnt = {feature.name: feature.learnt() for feature in features}
        metadata = {"classes": classes, "categories": categories}
        about = {"columns": learnt, "profile": {"label": label, "columns": profiler.counted()}}
        return writer.finish(table.path, metadata, about, self.shard_store.keep)


class _Doubts:
    """Gathers what is wrong with a file's columns, so that one correction is enough."""

    def __init__(self, label: ColumnSurvey, data: Data, regresses: bool) -> None:
        self.problems: list[FormatError] = []
        self._label, self._data, self._regresses = label, data, regresses
        self._ids, self._runs = dict[str, IdFinder](), LabelRuns()

    def unless_refused(self, find: Callable[..., Column], *arguments: Any) -> list[Any]:
        try:
            return [find(*arguments)]
        except FormatError as problem:
            self.problems.append(problem)
            return []

    def read(self, columns: Sequence[Column], batch: Batch) -> list[Array]:
        """Read the batch's columns, and watch them for ids."""
        self._runs.see(batch.cells[self._label.name])
        return [self._read(column, batch) for column in columns]

    def refuse(self) -> None:
        is_sorted = not self._regresses and self._runs.are_sorted(len(self._label.values))
        ids = filter(None, (each.problem(is_sorted) for each in self._ids.values()))
        texts = [str(each) for each in (*self.problems, *ids)]
        if len(texts) > _NAMED_COLUMNS:
            texts[_NAMED_COLUMNS:] = [f"And {count(len(texts) - _NAMED_COLUMNS, 'more column')}."]
        if texts:
            raise FormatError("\n".join(texts))

    def _read(self, column: Column, batch: Batch) -> Array:
        name = column.survey.name
        # A column that the job names is meant, whatever it looks like.
        is_meant = self._data.features or folded(name) == folded(self._data.split.time or "")
        if is_meant or not isinstance(column, NumberColumn):
            return column.read(batch)
        self._ids.setdefault(name, IdFinder(column.survey)).see(exact := column.exact(batch))
        return column.narrowed(batch, exact)


def _count(profiler: Profiler, column: Column, values: Array) -> None:
    if isinstance(column, CategoryColumn):
        profiler.see_categories(column.survey.name, values, column.categories)
    elif isinstance(column, DateColumn):
        profiler.see_dates(column.survey.name, values[:, 0])
    else:
        profiler.see_numbers(column.survey.name, values)


def _refuse_units(batch: Batch, label: ColumnSurvey, numbers: Array) -> None:
    """Refuse a row of units, whose dash in the label column would become a class."""
    cells, units = batch.cells[label.name], Sighting()
    units.see(is_among(cells, DASHES) & np.isnan(numbers).all(axis=1), batch.rows, cells)
    if units and numbers.size:
        raise label.problem(units, "is in a row with no number, as in a row of units. Delete it.")


def _row_hashes(features: list[_Feature], x: Array) -> Array:
    total = np.zeros(len(x), np.uint64)
    for feature, values in zip(features, np.ascontiguousarray(x.T), strict=True):
        total += feature.hashes(values)
    return scramble(total)


def join_columns(parts: Sequence[Part]) -> dict[str, Any]:
    """Return each column's preprocessing, from the training rows of all files, and the profile."""
    profiles = [part.features["profile"] for part in parts]
    parts = [replace(part, features=part.features["columns"]) for part in parts]
    first = parts[0]
    for part in parts:
        if odd := first.features.keys() ^ part.features.keys():
            raise FormatError(
                f"column {min(odd)} is in only one of {first.name} and {part.name}. "
                "Name the columns to use in data.features."
            )
    columns = [_join_column(name, parts) for name in first.features]
    kinds = list(dict.fromkeys(each["name"] + _kind(each) for each in columns))
    note(f"Features: {', '.join(kinds[:30])}{', ...' if len(kinds) > 30 else ''}")
    return {"columns": columns, "profile": join_profiles(profiles).model_dump()}


def _kind(column: dict[str, Any]) -> str:
    if "categories" in column:
        return " (categories)"
    return " (dates)" if "date_part" in column else ""


def labelled(table: Table, columns: list[str], label: ColumnSurvey) -> Iterator[Batch]:
    """Yield the table's batches without the rows whose label is listed in data.missing."""
    left_out = 0
    for batch in table.batches(columns):
        keep = ~is_among(batch.cells[label.name], label.extra_blanks)
        left_out += len(keep) - int(keep.sum())
        if keep.any():
            yield batch.only(keep)
    if left_out:
        note(f"{table.path}: left out {count(left_out, 'row')} with no {label.name}")


class _Feature:
    def __init__(self, column: Column, date_part: str | None) -> None:
        self.name = column.survey.name + (f" ({date_part})" if date_part else "")
        self._about = {}
        if isinstance(column, DateColumn):
            about = {"name": column.survey.name, "date_part": date_part}
            self._about["date"] = about | {"day_first": column.day_first}
        self.categories = column.categories if isinstance(column, CategoryColumn) else None
        hashed = self.categories or []
        if are_booleans(hashed):
            hashed = [each and str(truth_of(each)) for each in hashed]
        self._category_hashes = np.fromiter(map(hash_text, hashed), np.uint64)
        self._seen: set[int] = set()
        self._moments, self._missing = [0.0, 0.0, 0.0], False

    def hashes(self, values: Array) -> Array:
        """Hash the parsed values, so that a file's spelling and column order change nothing."""
        bits: Array
        if self.categories is None:
            bits = np.ascontiguousarray(np.nan_to_num(values, nan=np.inf)).view(np.uint32)
        else:
            bits = self._category_hashes[values.astype(np.int64)]
        return scramble(bits.astype(np.uint64) ^ np.uint64(hash_text(folded(self.name))))

    def learn(self, values: Array) -> None:
        if self.categories is None:
            present = values[~np.isnan(values)]
            self._moments = join_moments([self._moments, moments_of(present)])
            self._missing |= len(present) < len(values)
        else:
            self._seen.update(np.unique(values).astype(int).tolist())

    def learnt(self) -> dict[str, Any]:
        if self.categories is None:
            return {"moments": self._moments, "missing": self._missing, **self._about}
        return {"categories": [self.categories[position] for position in sorted(self._seen)]}


def _feature_names(table: Table, data: Data, label: str) -> list[str]:
    """Return the feature columns, sorted so that files may order them differently."""
    if data.features is not None:
        names = [find_column(table, name, "data.features") for name in data.features]
    else:
        unused = {label, *(find_column(table, name, "data.drop") for name in data.drop)}
        grouping = folded(data.split.by or "")
        names = [
            find_column(table, name, "the table")
            for name in table.columns
            if name not in unused and folded(name) != grouping and not _ROW_NUMBERS.fullmatch(name)
        ]
    if not set(names) - {label}:
        raise FormatError(f"{table.path} has no column to learn from beside the label")
    return sorted(set(names) - {label})


def _join_column(name: str, parts: Sequence[Part]) -> dict[str, Any]:
    of_text = [part for part in parts if "categories" in part.features[name]]
    of_numbers = [part for part in parts if "moments" in part.features[name]]
    if of_text and of_numbers:
        raise FormatError(
            f"column {name} holds text in {of_text[0].name} and numbers or nothing in "
            f"{of_numbers[0].name}. Correct it, or add it to data.categorical."
        )
    learnt = [part.features[name] for part in parts]
    if of_text:
        categories = {category for each in learnt for category in each["categories"]}
        merged = sorted(set(merge_spellings(sorted(categories)).values()))
        constant = {"constant": merged[0]} if len(merged) == 1 else {}
        return {"name": name, "categories": merged, **constant}
    moments = join_moments([each["moments"] for each in learnt])
    mean, std = mean_and_std(moments)
    missing = any(each["missing"] for each in learnt)
    column = {"name": name, "mean": mean, "std": std, "flag_missing": missing}
    # Its weights were never trained, so no other value may reach them.
    if not moments[0]:
        column["constant"] = None
    elif is_constant(moments) and not missing:
        column["constant"] = mean
    elif is_constant(moments):
        # Only whether it is there has varied.
        column["std"] = _UNBOUNDED
    if dated := [each["date"] for each in learnt if "date" in each]:
        column |= max(dated, key=lambda each: each["day_first"] is not None)
        if column["date_part"] != dates.PARTS[0]:
            # Scaled to the few weeks of training, a later month would be far out of range.
            column |= {"mean": 0.0, "std": 1.0, "flag_missing": False}
            column |= {"constant": mean} if is_constant(moments) else {}
    return column
