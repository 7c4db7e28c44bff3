"""From a job's `data` section to a dataset in the store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.home import gpuflow_home, scratch_folder
from gpuflow.core.job.schema import Job, runs_own_program
from gpuflow.core.job.trainer import check_trainable, warn_of_test_only_classes
from gpuflow.core.job.training import Data
from gpuflow.core.progress import Advance, announce, note
from gpuflow.core.store import Store
from gpuflow.core.units import count
from gpuflow.data.catalog import Catalog, Entry
from gpuflow.data.file_sets import note_held_out, shard_files, shard_images
from gpuflow.data.named import files_of, is_named, shard_named
from gpuflow.data.shard_store import ShardStore
from gpuflow.data.source import Source
from gpuflow.data.tables import is_table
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

_ShardPart = Callable[[Sequence[str], Split | None], Part]


def shard_dataset(job: Job, store: Store) -> Dataset:
    """Safe to repeat: only what the store lacks is read and sharded."""
    assert job.data.source is not None
    with scratch_folder() as scratch:
        shard_store = ShardStore(store, scratch)
        try:
            dataset = _shard(job.data.source, job.data, shard_store, runs_own_program(job))
        except FormatError as error:
            raise BadInput(f"data.source {job.data.source}: {error}") from None
    if dataset.kind != "files":
        check_trainable(dataset)
    note(_summary(dataset, shard_store.shards_written))
    return dataset


def _shard(location: str, data: Data, shard_store: ShardStore, as_files: bool) -> Dataset:
    if is_named(location) and not as_files:
        return shard_named(location, shard_store, _array_holdout(data))
    source = Source(files_of(location) if is_named(location) else location)
    ours = [shard_store.store.location, str(gpuflow_home())]
    with closing(Catalog(source.files(leave_out=ours))) as catalog:
        if as_files:
            return shard_files(source, catalog, shard_store)
        return _shard_samples(source, catalog, shard_store, data)


def _shard_samples(
    source: Source, catalog: Catalog, shard_store: ShardStore, data: Data
) -> Dataset:
    scratch, keep = shard_store.scratch, shard_store.keep

    def matching(test: Callable[[str], bool]) -> list[Entry]:
        return [
            catalog.entry(p)
            for p in sorted(filter(test, catalog.paths()))
            if not folders.is_clutter(p)
        ]

    def join_arrays(groups: list[list[Entry]]) -> Dataset:
        version, parts = _parts(source, groups, shard_store, data, shard_array_files)
        return join_parts("arrays", source.location, version, parts, join_array_features(parts))

    def shard_array_files(paths: Sequence[str], split: Split | None) -> Part:
        if not is_idx(paths[0]) and data.features is not None and len(data.features) != 1:
            raise BadInput("data.features: for a .npz file, name the one array of samples")
        chunks = read_labelled(source.open, paths, data.features, data.label)
        return shard_arrays(paths[0], chunks, split, _array_holdout(data), scratch, keep)

    if idx := {file.path: file for file in matching(is_idx)}:
        return join_arrays([[idx[path] for path in pair] for pair in idx_pairs(idx)])
    test = None if data.split.test is None else tuple(data.split.test)
    if data.label is None and any(folders.label_of_image(path, test) for path in catalog.paths()):
        return shard_images(source, catalog, shard_store, data, test)
    if archives := matching(lambda path: path.lower().endswith(".npz")):
        return join_arrays([[file] for file in archives])
    if tables := matching(partial(is_table, named_alone=source.is_one_file)):
        from gpuflow.data.tables.sharding import join_columns, shard_table

        make_part = partial(shard_table, source, data, shard_store)
        version, parts = _parts(source, [[file] for file in tables], shard_store, data, make_part)
        return join_parts("table", source.location, version, parts, join_columns(parts))
    raise FormatError(
        "found nothing to train on. The built-in trainer reads a folder of images per class "
        "(with no data.label), IDX files, .npz, CSV and Parquet; a train.script can read anything."
    )


def _parts(
    source: Source,
    groups: list[list[Entry]],
    shard_store: ShardStore,
    data: Data,
    make_part: _ShardPart,
) -> tuple[str, list[Part]]:
    """Shard each group of files that the store lacks. Returns the data's version too."""
    firsts = [group[0].path for group in groups]
    roles = folders.roles_of_files(firsts, [] if source.is_one_file else data.split.test)
    splits = folders.splits_by_role(roles)
    note_held_out(
        [p for p, role in zip(firsts, roles, strict=True) if splits.get(role) == "test"], data
    )
    settings = _settings(data, firsts)
    identities, parts = [], []
    for done, (group, role) in enumerate(zip(groups, roles, strict=True)):
        paths = [file.path for file in group]
        if role not in splits:
            note(f"{paths[0]} is not used: test is held out")
            continue
        if len(groups) > 2:
            announce(Advance(done / len(groups), paths[0]))
        identities.append([[file.key for file in group], splits[role], settings])
        parts.append(
            shard_store.part(
                [source.location, identities[-1]], partial(make_part, paths, splits[role])
            )
        )
    warn_of_test_only_classes(
        (name, None if p.train else "test") for p in parts for name in p.classes
    )
    return digest_of(identities), parts


def _settings(data: Data, paths: list[str]) -> dict[str, Any]:
    """What is not set is left out, so that data keeps the version that earlier releases gave it."""
    settings = data.model_dump(exclude={"source", "image", "skip_unreadable", "each_node"})
    del settings["split"]["test"]
    if not data.encoding:
        del settings["encoding"]
    # Release 210f0af applied that mark to typed columns too, and its shards must not be reused.
    if data.decimal == "," and any(path.lower().endswith((".parquet", ".pq")) for path in paths):
        settings["keeps_types"] = True
    return settings


def _array_holdout(data: Data) -> Holdout:
    if data.split.by is not None:
        raise BadInput("data.split.by applies to tables and image folders, not to arrays")
    return Holdout(data.split.fraction)


def _summary(dataset: Dataset, shards_written: int) -> str:
    train, shards = dataset.samples("train"), len(dataset.train) + len(dataset.test)
    held = (
        count(train, "file")
        if dataset.kind == "files"
        else f"{train:,} samples to train on, {dataset.samples('test'):,} held out, "
        f"{count(len(dataset.classes), 'class')}"
    )
    work = f"{count(shards_written, 'shard')} written, {max(shards - shards_written, 0):,} reused"
    return f"Data version {dataset.version}: {held}; {work}"
