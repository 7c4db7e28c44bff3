"""Images whose labels are in a table: `data.labels`."""

from __future__ import annotations

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuflow.core.errors import BadInput
from gpuflow.core.job.data import Data
from gpuflow.core.job.trainer import warn_of_test_only_classes
from gpuflow.core.progress import note
from gpuflow.core.units import count
from gpuflow.data.catalog import Catalog, version_of
from gpuflow.data.file_sets import holdout_of, images_dataset, note_held_out, outside_labels
from gpuflow.data.packing import Packer
from gpuflow.data.shard_store import ShardStore
from gpuflow.data.source import Source, SourceFile
from gpuflow.data.tables.columns import (
    CategoryColumn,
    DecimalHints,
    label_column,
    read_labels,
    target_column,
)
from gpuflow.data.tables.files import open_table
from gpuflow.data.tables.sharding import DEFAULT_LABEL, labelled
from gpuflow.data.tables.splitting import RowSplitter, time_cutoffs
from gpuflow.data.tables.survey import find_column, survey
from gpuflow.data.tables.table import Batch, Table, folded
from gpuflow.training.formats import folders
from gpuflow.training.formats.files import FormatError, digest_of
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.parts import moments_of, target_of
from gpuflow.training.formats.shards import SPLITS, Dataset, Split

_SAMPLED_ROWS = 1000
_PART_COLUMN = "split"


class _Row(NamedTuple):
    number: int
    label: str
    # train, val or test, if its folder or the table says so.
    role: str | None
    # What a column of groups or times makes of it.
    side: Split | None


def shard_listed_images(
    source: Source, catalog: Catalog, shard_store: ShardStore, data: Data, regresses: bool
) -> Dataset:
    images = [p for p in catalog.paths() if folders.is_image(p) and not folders.is_clutter(p)]
    if not images:
        raise FormatError("it holds no images, and data.labels is for those")
    table, holdout = _open(source, catalog, data), holdout_of(data)
    if holdout.by and folded(holdout.by) not in map(folded, table.columns):
        by_table = replace(holdout, by=None)
    else:
        by_table, holdout = holdout, replace(holdout, by=None)
    rows = _Labels(table, _Finder(images), data).read(by_table, regresses)
    if unlisted := [path for path in images if path not in rows]:
        note(f"Left out {count(len(unlisted), 'image')} with no label, such as {unlisted[0]}")
    splits = _splits(rows, data, holdout)
    # The hash of an image has no say where the table has had it.
    holdout = holdout.beside(["validation"] if by_table.by or data.split.time else splits.values())
    if not regresses:
        warn_of_test_only_classes((rows[path].label, split) for path, split in splits.items())
    # With its label in its stamp, a relabelled image counts as changed.
    entries = map(catalog.entry, splits)
    stamped = (
        SourceFile(p, size, f"{key} {splits[p]} {rows[p].label}") for p, size, key in entries
    )
    with closing(Catalog(stamped)) as listed:
        wanted, settings = listed.keys(bool), digest_of("listed", holdout.identity, regresses)
        label_of = partial(_label_of, rows)
        packer = Packer(source, shard_store, holdout, label_of, regresses)
        index = packer.update(listed, wanted, splits.get, digest_of(settings, source.location))
        classes = () if regresses else (rows[path].label for path in splits)
        dataset = images_dataset(source, index, data, version_of(settings, wanted), classes)
        if not regresses:
            return dataset
        keys = [each.keys for each in index.packed if each.split == "train"]
        trained_on = listed.with_keys(np.concatenate([wanted[:0], *keys]))
        values = np.sort(np.array([rows[each.path].label for each in trained_on], np.float64))
    return replace(dataset, features=target_of(moments_of(values)))


def _label_of(rows: dict[str, _Row], path: str) -> folders.ImageLabel:
    return folders.ImageLabel(None, rows[path].label, "")


def _open(source: Source, catalog: Catalog, data: Data) -> Table:
    known = [data.label or DEFAULT_LABEL, *(data.features or ())]
    if outside := outside_labels(data):
        if not outside.is_one_file:
            raise BadInput(f"data.labels: {data.labels} is a folder. Name the table.")
        return open_table(outside.open, next(outside.files()).path, known, data)
    name = posixpath.basename(data.labels or "")
    found = [
        p for p in catalog.paths() if posixpath.basename(p) == name and not folders.is_clutter(p)
    ]
    if len(found) != 1:
        inside = f"{len(found)} files" if found else "no file"
        raise BadInput(
            f"data.labels: {data.labels} does not exist, and data.source has {inside} of that name"
        )
    note(f"The labels are those of {found[0]} in data.source")
    return open_table(source.open, found[0], known, data)


def _splits(rows: dict[str, _Row], data: Data, holdout: Holdout) -> dict[str, Split | None]:
    by_role = folders.splits_by_role({row.role for row in rows.values()}, holdout.validation > 0)
    note_held_out([role or "" for role, split in by_role.items() if split == "test"], data)
    if unused := sum(row.role not in by_role for row in rows.values()):
        note(f"The {count(unused, 'image')} in val are not used: test is held out")

    def split_of(row: _Row) -> Split | None:
        given = by_role[row.role]
        is_validation = row.side == "validation" and "validation" not in by_role.values()
        return row.side if given is None or (given == "train" and is_validation) else given

    return {path: split_of(row) for path, row in rows.items() if row.role in by_role}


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


class _Labels:
    def __init__(self, table: Table, find: _Finder, data: Data) -> None:
        self._find, self._data, self._table = find, data, table
        named = [name for name in table.columns if name]
        sample = next(table.batches(named), None)
        if sample is None:
            raise FormatError(f"{table.path} has a header and no rows")
        cells = {name: each[:_SAMPLED_ROWS].to_pylist() for name, each in sample.cells.items()}
        self._files = self._file_column(cells)
        if find(self._files):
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

    def read(self, holdout: Holdout, regresses: bool) -> dict[str, _Row]:
        """By each image's path."""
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
        rows: dict[str, _Row] = {}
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
                    path, _Row(number, name, self._role(path, part, number), side)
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
            """A whole name counts for more than a number that happens to be one."""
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
