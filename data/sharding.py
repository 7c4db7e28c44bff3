"""Turns a job's `data` section into a dataset in the store."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace

from gpuflow.core.errors import BadInput
from gpuflow.core.home import gpuflow_home, scratch_folder
from gpuflow.core.job.data import Data
from gpuflow.core.job.schema import Job, runs_own_program, uses_transformers
from gpuflow.core.job.trainer import check_trainable
from gpuflow.core.progress import note
from gpuflow.core.store import Store
from gpuflow.core.units import count
from gpuflow.data.archives import Archive
from gpuflow.data.catalog import Catalog
from gpuflow.data.file_groups import READING, FileGroups
from gpuflow.data.file_sets import (
    holdout_of,
    outside_labels,
    shard_files,
    shard_images,
)
from gpuflow.data.hf_models import BaseModel, find_base_model
from gpuflow.data.named import files_of, is_named, shard_named
from gpuflow.data.shard_store import ShardStore
from gpuflow.data.source import Source
from gpuflow.data.tables import WORKBOOKS, tables_among
from gpuflow.training.formats import folders
from gpuflow.training.formats.archives import is_archive
from gpuflow.training.formats.array_files import (
    idx_pairs,
    is_idx,
    read_labelled,
)
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.parts import Part, join_array_features, join_parts, shard_arrays
from gpuflow.training.formats.shards import Dataset, Split


def shard_dataset(job: Job, store: Store, base: BaseModel | None = None) -> Dataset:
    """Shard the job's data into the store. Only what the store lacks is read."""
    assert job.data.source is not None
    base = base or (find_base_model(job) if uses_transformers(job) else None)
    with scratch_folder() as scratch:
        shard_store = ShardStore(store, scratch)
        try:
            dataset = _shard(job.data.source, job, shard_store, base)
        except FormatError as error:
            raise BadInput(f"data.source {job.data.source}: {error}") from None
    if base:
        about = {"name": base.name, "size": asdict(base.size)}
        dataset = replace(dataset, features=dataset.features | {"base": about})
    if dataset.kind != "files":
        check_trainable(job, dataset)
    if not dataset.awaits_nodes:
        note(_summary(dataset, shard_store.shards_written))
    return dataset


def _shard(location: str, job: Job, shard_store: ShardStore, base: BaseModel | None) -> Dataset:
    data, as_files = job.data, runs_own_program(job)
    if data.shard_on is None and not job.target.is_this_machine:
        data = data.model_copy(update={"shard_on": "nodes"})
    if is_named(location) and not as_files:
        if base:
            raise BadInput(f"data.source: {location} holds no text, which an hf: model takes")
        if not job.train.kind.has_classes or data.labels:
            raise BadInput(f"data.source: {location} has its own labels, which are classes")
        return shard_named(location, shard_store, _array_holdout(data))

    def shard(source: Source) -> Dataset:
        ours = [shard_store.store.location, str(gpuflow_home())]
        with closing(Catalog(source.files(leave_out=ours))) as catalog:
            if as_files:
                return shard_files(source, catalog, shard_store)
            arguments = source, catalog, shard_store, data, not job.train.kind.has_classes
            if base:
                from gpuflow.data.text.dataset import TextFiles

                return TextFiles(*arguments).shard(job, base)
            return _Samples(*arguments).shard()

    source = Source(files_of(location) if is_named(location) else location)
    if as_files or not (source.is_one_file and is_archive(location)):
        return shard(source)
    labels = outside_labels(data)
    stamps = [[file[:3] for file in each.files()] for each in (source, labels) if each]
    settings = data.model_dump(exclude={"image", "shard_on"})
    identity = [location, stamps, settings, job.train.task, READING]
    identity += [base.tokenizer_version, base.max_length(job)] if base else []
    return shard_store.dataset(identity, lambda: shard(Archive(source, shard_store.scratch, data)))


class _Samples(FileGroups):
    """Finds out which kind of samples a source holds for the built-in trainer."""

    def shard(self) -> Dataset:
        source, catalog, data = self.source, self.catalog, self.data
        if data.labels:
            from gpuflow.data.labels import shard_listed_images

            return shard_listed_images(source, catalog, self.shard_store, data, self.regresses)
        if idx := self.paths(is_idx):
            return self._arrays(idx_pairs(idx))
        test = None if data.split.test is None else tuple(data.split.test)
        if data.label is None and any(folders.label_of_image(p, test) for p in catalog.paths()):
            if self.regresses or data.split.time:
                field = "train.task: regression" if self.regresses else "data.split.time"
                raise BadInput(f"{field} needs a table of the images. Name one in data.labels.")
            return shard_images(source, catalog, self.shard_store, data, test)
        if archives := self.paths(lambda path: path.lower().endswith(".npz")):
            return self._arrays([[path] for path in archives])
        if tables := tables_among(self.paths(bool), source.is_one_file):
            return self._tables(tables)
        raise FormatError(
            "found nothing to train on. The built-in trainer reads a folder of images per class "
            "(with no data.label), images with data.labels, IDX files, .npz, CSV, Parquet and "
            ".xlsx, or one zip or tar file of them. Text needs a model.name such as "
            "hf:ORG/NAME, and a train.script can read anything."
        )

    def _arrays(self, groups: Sequence[Sequence[str]]) -> Dataset:
        data, scratch, keep = self.data, self.shard_store.scratch, self.shard_store.keep
        _array_holdout(data)

        def make_part(paths: Sequence[str], split: Split | None, holdout: Holdout) -> Part:
            if not is_idx(paths[0]) and data.features is not None and len(data.features) != 1:
                raise BadInput("data.features: for a .npz file, name the one array of samples")
            validates = holdout.validation > 0
            chunks = read_labelled(self.source.open, paths, data.features, data.label, validates)
            return shard_arrays(paths[0], chunks, split, holdout, scratch, keep, self.regresses)

        version, parts = self.parts(self.with_splits(groups), make_part)
        return join_parts(
            "arrays", self.source.location, version, parts, join_array_features(parts)
        )

    def _tables(self, paths: list[str]) -> Dataset:
        from gpuflow.data.tables.sharding import TableSharder, join_columns

        if images := self.paths(folders.is_image):
            note(
                f"Left out {count(len(images), 'image')}. "
                f"If {paths[0]} labels them, name it in data.labels"
            )
        if books := sorted({*self.paths(lambda p: p.lower().endswith(WORKBOOKS))} - {*paths}):
            note(
                f"Left out {count(len(books), 'workbook')} beside other tables, such as {books[0]}"
            )
        sharder = TableSharder(self.source, self.data, self.shard_store, self.regresses)
        groups = self.with_splits([[path] for path in paths])
        cutoffs = self.cutoffs(groups, sharder.open)
        version, parts = self.parts(
            groups, lambda p, at, how: sharder.shard(p[0], at, how, cutoffs), cutoffs
        )
        return join_parts("table", self.source.location, version, parts, join_columns(parts))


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
