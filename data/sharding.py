"""Turns a job's `data` section into a dataset in the store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.home import gpuflow_home, scratch_folder
from gpuflow.core.job.data import Data
from gpuflow.core.job.schema import Job, runs_own_program
from gpuflow.core.job.trainer import check_trainable, warn_of_test_only_classes
from gpuflow.core.progress import Advance, announce, note
from gpuflow.core.store import Store
from gpuflow.core.units import count
from gpuflow.data.archives import Archive, is_archive
from gpuflow.data.catalog import Catalog
from gpuflow.data.file_sets import (
    holdout_of,
    note_held_out,
    outside_labels,
    shard_files,
    shard_images,
)
from gpuflow.data.named import files_of, is_named, shard_named
from gpuflow.data.shard_store import ShardStore
from gpuflow.data.source import Source
from gpuflow.data.tables import WORKBOOKS, tables_among
from gpuflow.training.formats import folders
from gpuflow.training.formats.array_files import (
    idx_pairs,
    is_idx,
    read_labelled,
)
from gpuflow.training.formats.files import FormatError, digest_of
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.parts import Part, join_array_features, join_parts, shard_arrays
from gpuflow.training.formats.shards import Dataset, Split

_Groups = list[tuple[Sequence[str], Split | None]]
_ShardPart = Callable[[Sequence[str], Split | None, Holdout], Part]
# Left out of the data's version while they are not set, so that stored data keeps its version.
_LATER_FIELDS = ("encoding", "sheet", "day_first", "labels", "time", "validation")


# Raise this when files are checked or counted in a new way, so that each is read once more.
_READING = 2


def shard_dataset(job: Job, store: Store) -> Dataset:
    """Shard the job's data into the store. Only what the store lacks is read."""
    assert job.data.source is not None
    with scratch_folder() as scratch:
        shard_store = ShardStore(store, scratch)
        try:
            dataset = _shard(job.data.source, job, shard_store)
        except FormatError as error:
            raise BadInput(f"data.source {job.data.source}: {error}") from None
    if dataset.kind != "files":
        check_trainable(job, dataset)
    note(_summary(dataset, shard_store.shards_written))
    return dataset


def _shard(location: str, job: Job, shard_store: ShardStore) -> Dataset:
    data, as_files = job.data, runs_own_program(job)
    if is_named(location) and not as_files:
        if not job.train.kind.has_classes or data.labels:
            raise BadInput(f"data.source: {location} has its own labels, which are classes")
        return shard_named(location, shard_store, _array_holdout(data))

    def shard(source: Source) -> Dataset:
        ours = [shard_store.store.location, str(gpuflow_home())]
        with closing(Catalog(source.files(leave_out=ours))) as catalog:
            if as_files:
                return shard_files(source, catalog, shard_store)
            return _Samples(
                source, catalog, shard_store, data, not job.train.kind.has_classes
            ).shard()

    source = Source(files_of(location) if is_named(location) else location)
    if as_files or not (source.is_one_file and is_archive(location)):
        return shard(source)
    labels = outside_labels(data)
    stamps = [list(each.files()) for each in (source, labels) if each]
    identity = [location, stamps, data.model_dump(exclude={"image"}), job.train.task, _READING]
    return shard_store.dataset(identity, lambda: shard(Archive(source, shard_store.scratch, data)))


@dataclass(frozen=True)
class _Samples:
    """Finds out which kind of samples a source holds for the built-in trainer."""

    source: Source
    catalog: Catalog
    shard_store: ShardStore
    data: Data
    regresses: bool

    def shard(self) -> Dataset:
        source, catalog, data = self.source, self.catalog, self.data
        if data.labels:
            from gpuflow.data.labels import shard_listed_images

            return shard_listed_images(source, catalog, self.shard_store, data, self.regresses)
        if idx := self._paths(is_idx):
            return self._arrays(idx_pairs(idx))
        test = None if data.split.test is None else tuple(data.split.test)
        if data.label is None and any(folders.label_of_image(p, test) for p in catalog.paths()):
            if self.regresses or data.split.time:
                field = "train.task: regression" if self.regresses else "data.split.time"
                raise BadInput(f"{field} needs a table of the images. Name one in data.labels.")
            return shard_images(source, catalog, self.shard_store, data, test)
        if archives := self._paths(lambda path: path.lower().endswith(".npz")):
            return self._arrays([[path] for path in archives])
        if tables := tables_among(self._paths(bool), source.is_one_file):
            return self._tables(tables)
        raise FormatError(
            "found nothing to train on. The built-in trainer reads a folder of images per class "
            "(with no data.label), images with data.labels, IDX files, .npz, CSV, Parquet and "
            ".xlsx, or one zip or tar file of them; a train.script can read anything."
        )

    def _paths(self, test: Callable[[str], bool]) -> list[str]:
        return sorted(p for p in self.catalog.paths() if test(p) and not folders.is_clutter(p))

    def _arrays(self, groups: Sequence[Sequence[str]]) -> Dataset:
        data, scratch, keep = self.data, self.shard_store.scratch, self.shard_store.keep
        _array_holdout(data)

        def make_part(paths: Sequence[str], split: Split | None, holdout: Holdout) -> Part:
            if not is_idx(paths[0]) and data.features is not None and len(data.features) != 1:
                raise BadInput("data.features: for a .npz file, name the one array of samples")
            validates = holdout.validation > 0
            chunks = read_labelled(self.source.open, paths, data.features, data.label, validates)
            return shard_arrays(paths[0], chunks, split, holdout, scratch, keep, self.regresses)

        version, parts = self._parts(self._with_splits(groups), make_part)
        return join_parts(
            "arrays", self.source.location, version, parts, join_array_features(parts)
        )

    def _tables(self, paths: list[str]) -> Dataset:
        from gpuflow.data.tables.sharding import TableSharder, join_columns
        from gpuflow.data.tables.splitting import Cutoffs, time_cutoffs

        if images := self._paths(folders.is_image):
            note(
                f"Left out {count(len(images), 'image')}. "
                f"If {paths[0]} labels them, name it in data.labels"
            )
        if books := sorted({*self._paths(lambda p: p.lower().endswith(WORKBOOKS))} - {*paths}):
            note(
                f"Left out {count(len(books), 'workbook')} beside other tables, such as {books[0]}"
            )
        sharder = TableSharder(self.source, self.data, self.shard_store, self.regresses)
        groups, cutoffs = self._with_splits([[path] for path in paths]), None
        holdout = self._holdout(groups)
        if self.data.split.time and (timed := [g[0] for g, at in groups if holdout.decides(at)]):
            test = holdout.fraction if groups[0][1] is None else 0
            stamps = [self.catalog.entry(path).key for path in timed]
            tables = map(sharder.open, timed)
            find = partial(time_cutoffs, tables, self.data, test, holdout.validation)
            identity = [
                self.source.location,
                stamps,
                self._settings(timed),
                test,
                holdout.validation,
            ]
            cutoffs = Cutoffs(*self.shard_store.remembered(identity, find))
        version, parts = self._parts(
            groups, lambda p, at, how: sharder.shard(p[0], at, how, cutoffs), cutoffs
        )
        return join_parts("table", self.source.location, version, parts, join_columns(parts))

    def _with_splits(self, groups: Sequence[Sequence[str]]) -> _Groups:
        """Return the groups of files to use, each with the split that its name gives it."""
        data, firsts = self.data, [group[0] for group in groups]
        roles = folders.roles_of_files(firsts, [] if self.source.is_one_file else data.split.test)
        splits = folders.splits_by_role(roles, bool(data.split.validation))
        for path, role in zip(firsts, roles, strict=True):
            if role not in splits:
                note(f"{path} is not used: test is held out. data.split.validation would use it")
            elif splits[role] == "validation":
                note(f"Validation, going by the name: {path}")
        used = [(g, splits[role]) for g, role in zip(groups, roles, strict=True) if role in splits]
        note_held_out([group[0] for group, split in used if split == "test"], data)
        return used

    def _holdout(self, groups: _Groups) -> Holdout:
        return holdout_of(self.data).beside([split for _, split in groups])

    def _parts(
        self, groups: _Groups, make_part: _ShardPart, cutoffs: Sequence[float] | None = None
    ) -> tuple[str, list[Part]]:
        """Shard each group of files that the store lacks. Returns the data's version too."""
        settings, holdout = self._settings([paths[0] for paths, _ in groups]), self._holdout(groups)
        if self.data.split.validation or cutoffs:
            settings["division"] = holdout.validation, cutoffs
        identities, parts = [], []
        for done, (paths, split) in enumerate(groups):
            if len(groups) > 2:
                announce(Advance(done / len(groups), paths[0]))
            identities.append([[self.catalog.entry(path).key for path in paths], split, settings])
            make = partial(make_part, paths, split, holdout)
            identity = [self.source.location, identities[-1], _READING]
            parts.append(self.shard_store.part(identity, make))
        warn_of_test_only_classes(
            (name, None if p.train else "test") for p in parts for name in p.classes
        )
        return digest_of(identities), parts

    def _settings(self, paths: list[str]) -> dict[str, Any]:
        data = self.data
        settings = data.model_dump(exclude={"source", "image", "skip_unreadable", "each_node"})
        del settings["split"]["test"]
        for section, name in product((settings, settings["split"]), _LATER_FIELDS):
            if name in section and section[name] is None:
                del section[name]
        # Older shards had that mark applied to typed columns too, and must not be reused.
        if data.decimal == "," and any(p.lower().endswith((".parquet", ".pq")) for p in paths):
            settings["keeps_types"] = True
        return settings | ({"task": "regression"} if self.regresses else {})


def _array_holdout(data: Data) -> Holdout:
    for name in ("by", "time"):
        if getattr(data.split, name) is not None:
            raise BadInput(f"data.split.{name} applies to tables and image folders, not to arrays")
    return holdout_of(data)


def _summary(dataset: Dataset, shards_written: int) -> str:
    train, shards = dataset.samples("train"), len(dataset.all_shards)
    counts = [f"{train:,} samples to train on", f"{dataset.samples('test'):,} held out"]
    if dataset.validation:
        counts.insert(1, f"{dataset.samples('validation'):,} to validate on")
    if dataset.classes:
        counts.append(count(len(dataset.classes), "class"))
    held = count(train, "file") if dataset.kind == "files" else ", ".join(counts)
    work = f"{count(shards_written, 'shard')} written, {max(shards - shards_written, 0):,} reused"
    return f"Data version {dataset.version}: {held}; {work}"
