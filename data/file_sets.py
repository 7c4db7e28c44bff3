"""Datasets whose samples are whole files: image folders, and a script's data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from gpuflow.core.errors import BadInput
from gpuflow.core.job.data import Data
from gpuflow.core.job.fields import is_url
from gpuflow.core.job.trainer import warn_of_test_only_classes
from gpuflow.core.progress import note
from gpuflow.core.units import count, listed
from gpuflow.data.bucket_images import are_left_to_nodes, leave_to_nodes
from gpuflow.data.catalog import Catalog, version_of
from gpuflow.data.credentials import is_named_as_credential
from gpuflow.data.packing import Labeller, Packer
from gpuflow.data.shard_store import FileIndex, ShardStore
from gpuflow.data.source import Source
from gpuflow.training.formats import folders
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.files import digest_of
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.shards import SPLITS, Dataset, Shard, Split, interleaved

_NAMED_FILES = 10


def shard_files(source: Source, catalog: Catalog, shard_store: ShardStore) -> Dataset:
    index, wanted = pack_files(source, catalog, shard_store)
    shards = _shards(index, "train")
    size = {"bytes": sum(file.size for file in catalog.with_keys(wanted))}
    return Dataset("files", source.location, version_of("files", wanted), [], shards, [], size)


def pack_files(
    source: Source, catalog: Catalog, shard_store: ShardStore, *variant: str
) -> tuple[FileIndex, Array]:
    """Put files in the store as they are. Return their index and keys.

    A `variant` keeps apart the shards of different choices among one source's files.
    """
    secret = {
        path for path in catalog.paths() if _holds_credentials(path) and not source.is_one_file
    }
    if secret:
        note(f"Left out of the data, as they may hold credentials: {listed(sorted(secret))}")
    wanted = catalog.keys(lambda path: not folders.is_system_file(path) and path not in secret)
    if not len(wanted):
        raise BadInput(f"{source.field}: {source.location} holds no files")
    series, packer = (
        digest_of("files", source.location, *variant),
        Packer(source, shard_store, None),
    )
    return packer.update(catalog, wanted, lambda _: "train", series), wanted


def _holds_credentials(path: str) -> bool:
    """Return whether a top-level or hidden name is a credential's. `a/001.key` may be a sample."""
    top, *below = path.split("/")
    names = [name for name in (top, *below) if name.startswith(".")] + ([top] if not below else [])
    return any(map(is_named_as_credential, names))


def shard_images(
    source: Source,
    catalog: Catalog,
    shard_store: ShardStore,
    data: Data,
    test: tuple[str, ...] | None,
) -> Dataset:
    label_of = partial(folders.label_of_image, test=test)
    labels = Counter(map(label_of, catalog.paths()))
    roles = {label.role for label in labels if label}
    splits = folders.splits_by_role(roles, bool(data.split.validation))
    if unused := sum(n for label, n in labels.items() if label and label.role not in splits):
        note(
            f"The {count(unused, 'image')} in val are not used: test is held out. "
            "data.split.validation would use them"
        )
    if "validation" in splits.values():
        note("Validation, going by the name: the images in val")
    if labels[None]:
        _note_other_files(catalog, label_of)
    used = [label for label in labels if label and label.role in splits]
    note_held_out(sorted({label.part for label in used if splits[label.role] == "test"}), data)
    if test is None:
        folders.require_clear_classes(catalog.paths())
    classes = [label.name for label in used]
    warn_of_test_only_classes((label.name, splits[label.role]) for label in used)
    wanted = catalog.keys(lambda path: (label := label_of(path)) and label.role in splits)

    def split_of(path: str) -> Split | None:
        label = label_of(path)
        return splits[label.role] if label else None

    holdout = holdout_of(data).beside(splits.values())
    # With a given split the holdout settings play no part, so changing them must not reshard.
    settings = digest_of(
        "images",
        list(splits.items()),
        any(map(holdout.decides, splits.values())) and holdout.identity,
    )
    # Which folders are parts decides the labels. Those of a bare name always were.
    parts = {(each.part, each.role) for each in used if each.role}
    if test is not None or not all(folders.is_bare_role(part) for part, _ in parts):
        settings = digest_of(settings, sorted(parts))
    if are_left_to_nodes(source, data):
        files = catalog.tagged(lambda path: (label := label_of(path)) and label.role in splits)
        images = [(f, label.name, splits[label.role]) for f in files if (label := label_of(f.path))]
        return leave_to_nodes(source, images, version_of(settings, wanted), holdout, data)
    series = digest_of(settings, source.location)
    index = Packer(source, shard_store, holdout, label_of).update(catalog, wanted, split_of, series)
    return images_dataset(source, index, data, version_of(settings, wanted), classes)


def images_dataset(
    source: Source, index: FileIndex, data: Data, version: str, classes: Iterable[str]
) -> Dataset:
    _report_unreadable(index, data.skip_unreadable)
    dataset = Dataset("images", source.location, version, folders.sorted_classes(classes), [], [])
    return dataset.with_shards({split: _shards(index, split) for split in SPLITS})


def holdout_of(data: Data) -> Holdout:
    return Holdout(data.split.fraction, data.split.by, data.split.validation or 0)


def outside_labels(data: Data) -> Source | None:
    """Return where the label table is, or None if it must be looked for inside the source."""
    is_there = data.labels and (is_url(data.labels) or Path(data.labels).exists())
    return Source(data.labels, "data.labels") if data.labels and is_there else None


def note_held_out(names: list[str], data: Data) -> None:
    if data.split.test and not names:
        raise BadInput(
            f"data.split.test: no file or top folder is named {', '.join(data.split.test)}"
        )
    if names and data.split.test is None:
        note(f"Held out, going by the name: {listed(names)}. data.split.test overrides that")


def _shards(index: FileIndex, split: Split) -> list[Shard]:
    return interleaved(each.shard for each in index.packed if each.split == split)


def _note_other_files(catalog: Catalog, label_of: Labeller) -> None:
    others = (
        path for path in catalog.paths() if not label_of(path) and not folders.is_clutter(path)
    )
    if example := next(others, None):
        files = count(1 + sum(1 for _ in others), "file")
        note(f"Left out {files}, such as {example}, for not being images in a class's folder")


def _report_unreadable(index: FileIndex, skip: bool) -> None:
    if not (reasons := sorted(index.unreadable.values())):
        return
    more = [f"and {len(reasons) - _NAMED_FILES} more"] if len(reasons) > _NAMED_FILES else []
    listing = "\n  ".join(["", *reasons[:_NAMED_FILES], *more])
    if not skip:
        raise BadInput(
            f"data.source: {count(len(reasons), 'image')} cannot be read. Replace or remove them, "
            f"or set data.skip_unreadable to true.{listing}"
        )
    note(f"Skipped {count(len(reasons), 'unreadable image')}:{listing}")
