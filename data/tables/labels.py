"""Reads a table of images and their labels, and finds the image of each row."""

from __future__ import annotations

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuflow.core.job.data import Data
from gpuflow.core.progress import note
from gpuflow.core.units import count
from gpuflow.data.tables.columns import (
    CategoryColumn,
    DecimalHints,
    label_column,
    read_labels,
    target_column,
)
from gpuflow.data.tables.sharding import DEFAULT_LABEL, labelled
from gpuflow.data.tables.splitting import RowSplitter, time_cutoffs
from gpuflow.data.tables.survey import find_column, survey
from gpuflow.data.tables.table import Batch, Table, folded
from gpuflow.training.formats import folders
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.shards import SPLITS, Split

_SAMPLED_ROWS = 1000
_PART_COLUMN = "split"


class LabelRow(NamedTuple):
    number: int
    label: str
    # train, val or test, if its folder or the table says so.
    role: str | None
    # What a column of groups or times makes of it.
    side: Split | None


class _Finder:
    """Knows an image by the end of its path, whatever its case, and with or without its suffix."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._whole: dict[str, list[str]] = defaultdict(list)
        self._ends: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            for name in (_plain(path), _plain(posixpath.splitext(path)[0])):
                self._whole[name].append(path)
                for end in _ends(name)[1:]:
                    self._ends[end].append(path)

    def __call__(self, cell: str) -> list[str]:
        name = _plain(posixpath.normpath(cell.replace("\\", "/")))
        # The table may have been made further up, or on another machine.
        longer = (self._whole[end] for end in _ends(name) if end in self._whole)
        found = self._whole.get(name) or self._ends.get(name) or next(longer, [])
        return [path for path in found if len(found) > 1 and path == cell] or found


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _ends(path: str) -> list[str]:
    return [path.split("/", depth)[-1] for depth in range(path.count("/") + 1)]


class _WithoutHeader:
    """A table whose first row has been taken for its header."""

    def __init__(self, table: Table) -> None:
        self._table, self.path, self.columns = table, table.path, table.columns
        self.usual_decimal, self.typed = table.usual_decimal, table.typed

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        yield Batch([1], {name: pa.array([name]) for name in columns})
        yield from self._table.batches(columns)


class LabelTable:
    def __init__(self, table: Table, images: Iterable[str], data: Data) -> None:
        self._find, self._data, self._table = _Finder(images), data, table
        named = [name for name in table.columns if name]
        sample = next(table.batches(named), None)
        if sample is None:
            raise FormatError(f"{table.path} has a header and no rows")
        cells = {name: each[:_SAMPLED_ROWS].to_pylist() for name, each in sample.cells.items()}
        self._files = self._file_column(cells)
        if self._find(self._files):
            self._table = _WithoutHeader(table)
        others = [name for name in named if name != self._files]
        label = data.label or (others[0] if len(others) == 1 else DEFAULT_LABEL)
        self._label = find_column(table, label, "data.label")
        self._parts = [
            name
            for name in others
            if folded(name) == _PART_COLUMN and data.split.test is None and name != self._label
        ]
        note(
            f"{table.path}: the files are in the column {self._files}, and their labels in "
            f"{self._label}. data.features and data.label override that"
        )

    def read(self, holdout: Holdout, regresses: bool) -> dict[str, LabelRow]:
        """Return each image's row of the table, by the image's path."""
        table, data, label = self._table, self._data, self._label
        surveys, total = survey(table, [label], data, label)
        decimal = DecimalHints.of(table, surveys.values(), data.decimal)
        as_text = folded(label) in map(folded, data.categorical)
        column = (
            target_column(surveys[label], decimal)
            if regresses
            else label_column(surveys[label], total, decimal, as_text)
        )
        names = column.categories if isinstance(column, CategoryColumn) else None
        shares = holdout.fraction, holdout.validation
        cutoffs = time_cutoffs([table], data, *shares) if data.split.time else None
        splitter = RowSplitter(table, data, holdout, cutoffs)
        wanted = list(dict.fromkeys([label, self._files, *self._parts, *splitter.columns]))
        rows: dict[str, LabelRow] = {}
        absent: list[str] = []
        for batch in labelled(table, wanted, surveys[label]):
            labels = [
                repr(v) if names is None else names[v] for v in read_labels(column, batch).tolist()
            ]
            sides: Sequence[Split | None] = [None] * len(labels)
            if splitter.columns:
                masks = splitter.sides(batch, None, partial(np.empty, 0))
                sides = [SPLITS[at] for at in np.argmax([masks[each] for each in SPLITS], axis=0)]
            parts = batch.cells[self._parts[0]].to_pylist() if self._parts else [None] * len(labels)
            files = batch.cells[self._files].to_pylist()
            for number, file, name, part, side in zip(
                batch.rows, files, labels, parts, sides, strict=True
            ):
                if (path := self._path_of(file, number)) is None:
                    absent.append(f"{file!r} in row {number}")
                    continue
                first = rows.setdefault(
                    path, LabelRow(number, name, self._role(path, part, number), side)
                )
                if first.label != name:
                    raise FormatError(
                        f"{table.path}: {path} is {first.label!r} in row {first.number}, and "
                        f"{name!r} in row {number}. An image can have only one label."
                    )
        if absent:
            images = count(len(absent), "image")
            problem = f"{table.path} names {images} that data.source lacks, such as {absent[0]}"
            if not data.skip_unreadable:
                raise FormatError(f"{problem}. Correct that, or set data.skip_unreadable to true.")
            note(f"{problem}. They are skipped")
        return rows

    def _file_column(self, cells: dict[str, list[str]]) -> str:
        if self._data.features:
            return find_column(self._table, self._data.features[0], "data.features")

        def fit(name: str) -> tuple[int, int]:
            """Rate how well a column names the images. File names outrank numbers that match."""
            found = {cell for cell in cells[name] if self._find(cell)}
            return sum(map(folders.is_image, found)), len(found)

        label = folded(self._data.label or DEFAULT_LABEL)
        best = max((name for name in cells if folded(name) != label), key=fit, default=None)
        if best is None or not any(fit(best)):
            raise FormatError(
                f"no column of {self._table.path} names images that are in data.source. "
                f"Its header reads: {', '.join(list(cells)[:30])}"
            )
        return best

    def _path_of(self, cell: str, row: int) -> str | None:
        if len(found := self._find(cell)) > 1:
            raise FormatError(
                f"{self._table.path}, row {row}: {cell!r} could be {found[0]} or {found[1]}. "
                "Give more of its path, or narrow data.source."
            )
        return found[0] if found else None

    def _role(self, path: str, part: str | None, row: int) -> str | None:
        if part is None:
            return folders.role_of_folder(path, self._data.split.test)
        if (role := folders.role_of_word(part)) is None:
            raise FormatError(
                f"{self._table.path}, row {row}, column {self._parts[0]}: {part!r} is not train, "
                "val or test. Correct it, or set data.split.test to [] to ignore the column."
            )
        return role
