"""Shards images whose labels are in a table: `data.labels`."""

from __future__ import annotations

import posixpath
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from gpuflow.core.errors import BadInput
from gpuflow.core.job.data import Data
from gpuflow.core.job.trainer import warn_of_test_only_classes
from gpuflow.core.progress import note
from gpuflow.core.units import count
from gpuflow.data.bucket_images import are_left_to_nodes, leave_to_nodes
from gpuflow.data.catalog import Catalog, version_of
from gpuflow.data.file_sets import holdout_of, images_dataset, note_held_out, outside_labels
from gpuflow.data.packing import Packer
from gpuflow.data.shard_store import ShardStore
from gpuflow.data.source import Source, SourceFile
from gpuflow.data.tables.files import open_table
from gpuflow.data.tables.labels import LabelRow, LabelTable
from gpuflow.data.tables.sharding import DEFAULT_LABEL
from gpuflow.data.tables.table import Table, folded
from gpuflow.training.formats import folders
from gpuflow.training.formats.files import FormatError, digest_of
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.parts import moments_of, target_of
from gpuflow.training.formats.shards import Dataset, Split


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
    rows = LabelTable(table, images, data).read(by_table, regresses)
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
        if are_left_to_nodes(source, data):
            found = [
                (f, rows[f.path].label, splits[f.path]) for f in catalog.tagged(splits.__contains__)
            ]
            version = version_of(settings, wanted)
            return leave_to_nodes(source, found, version, holdout, data, regresses)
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


def _label_of(rows: dict[str, LabelRow], path: str) -> folders.ImageLabel:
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


def _splits(rows: dict[str, LabelRow], data: Data, holdout: Holdout) -> dict[str, Split | None]:
    by_role = folders.splits_by_role({row.role for row in rows.values()}, holdout.validation > 0)
    note_held_out([role or "" for role, split in by_role.items() if split == "test"], data)
    if unused := sum(row.role not in by_role for row in rows.values()):
        note(f"The {count(unused, 'image')} in val are not used: test is held out")

    def split_of(row: LabelRow) -> Split | None:
        given = by_role[row.role]
        is_validation = row.side == "validation" and "validation" not in by_role.values()
        return row.side if given is None or (given == "train" and is_validation) else given

    return {path: split_of(row) for path, row in rows.items() if row.role in by_role}
