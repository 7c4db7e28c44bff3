"""Indexes data that already lies on this node, for the built-in trainer. None of it leaves."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..formats import folders
from ..formats.array_files import idx_pairs, read_labelled
from ..formats.arrays import as_raw
from ..formats.files import FormatError, digest_of
from ..formats.holdout import Holdout, hash_text
from ..formats.parts import Part, shard_arrays
from ..formats.shards import SPLITS, Shard, Split, write_shard
from ..formats.tensorfile import RawTensor

_CHECK_SIDE = 8
_BATCH = 4096


def survey(
    source: str, folder: str, data: dict[str, Any], regresses: bool = False
) -> dict[str, Any]:
    """Write shards into `folder`. Returns their kind and parts, or what is wrong with the data."""
    if not os.access(source, os.R_OK):
        return {"problem": "it is absent or unreadable there"}
    shutil.rmtree(folder, ignore_errors=True)
    Path(folder).mkdir(parents=True)
    root, split = Path(source), data["split"]
    holdout = Holdout(split["fraction"], split.get("by"), split.get("validation") or 0)
    paths = [root.name] if root.is_file() else sorted(_walk(root))
    root = root.parent if root.is_file() else root
    try:
        images = {path: label for path in paths if (label := folders.label_of_image(path))}
        if images and not idx_pairs(paths) and not regresses:
            part, skipped = _images(root, images, Path(folder), holdout, data["skip_unreadable"])
            return {"kind": "images", "parts": [asdict(part)], "skipped": skipped}
        parts = _arrays(root, paths, Path(folder), holdout, data, regresses)
        return {"kind": "arrays", "parts": [asdict(part) for part in parts], "skipped": []}
    except FormatError as error:
        return {"problem": str(error)}


def _walk(root: Path) -> Iterator[str]:
    for parent, _, names in os.walk(root, followlinks=True):
        paths = (Path(parent, name).relative_to(root).as_posix() for name in names)
        yield from (path for path in paths if not folders.is_clutter(path))


def _arrays(
    root: Path,
    paths: list[str],
    folder: Path,
    holdout: Holdout,
    data: dict[str, Any],
    regresses: bool,
) -> Iterator[Part]:
    def open_file(path: str) -> IO[bytes]:
        return (root / path).open("rb")

    def keep(shard: Shard, path: Path) -> None:
        path.replace(folder / shard.name)

    files: Sequence[Sequence[str]] = idx_pairs(paths)
    files = files or [[path] for path in paths if path.lower().endswith(".npz")]
    if not files:
        raise FormatError(
            "found nothing to train on. In place, the built-in trainer reads a folder of images "
            "per class, IDX files and .npz; a train.script can read anything."
        )
    roles = folders.roles_of_files([group[0] for group in files])
    splits = folders.splits_by_role(roles, holdout.validation > 0)
    holdout = holdout.beside(splits.values())
    for group, role in zip(files, roles, strict=True):
        if role in splits:
            chunks = read_labelled(
                open_file, group, data["features"], data["label"], holdout.validation > 0
            )
            yield shard_arrays(group[0], chunks, splits[role], holdout, folder, keep, regresses)


def _images(
    root: Path,
    labels: dict[str, folders.ImageLabel],
    folder: Path,
    holdout: Holdout,
    skip_unreadable: bool,
) -> tuple[Part, list[str]]:
    """Index images as one shard per split, whose rows hold their paths and not their contents."""
    from ..formats.images import decode_image

    splits = folders.splits_by_role(
        {label.role for label in labels.values()}, holdout.validation > 0
    )
    holdout = holdout.beside(splits.values())
    unreadable: list[str] = []

    def side_of(path: str) -> Split | None:
        try:
            content = (root / path).read_bytes()
            decode_image(content, _CHECK_SIDE)
        except (OSError, FormatError) as error:
            unreadable.append(f"{path}: {error}")
            return None
        return holdout.split_of_file(path, content, splits[labels[path].role])

    # Shuffled, since each of this node's ranks takes a range of the rows.
    used = sorted((path for path in labels if labels[path].role in splits), key=hash_text)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        batches = (used[at : at + _BATCH] for at in range(0, len(used), _BATCH))
        sides = [side for batch in batches for side in pool.map(side_of, batch)]
    if unreadable and not skip_unreadable:
        raise FormatError(
            f"{len(unreadable)} images cannot be read, such as {min(unreadable)}. Replace or "
            "remove them, or set data.skip_unreadable to true."
        )
    classes = sorted({labels[path].name for path in used})
    names = {split: dict[str, str]() for split in (*SPLITS, None)}
    for path, side in zip(used, sides, strict=True):
        names[side][path] = labels[path].name
    train, test, validation = (_listing(root, names[split], classes, folder) for split in SPLITS)
    return Part(str(root), classes, train, test, {}, validation), sorted(unreadable)


def _listing(root: Path, paths: dict[str, str], classes: list[str], folder: Path) -> list[Shard]:
    if not paths:
        return []
    numbers = {name: number for number, name in enumerate(classes)}
    names = [os.fsencode(root / path) for path in paths]
    offsets = np.array([0, *accumulate(map(len, names))], np.int64)
    tensors = {
        "paths": RawTensor("U8", (int(offsets[-1]),), b"".join(names)),
        "offsets": as_raw(offsets),
        "y": as_raw(np.array([numbers[name] for name in paths.values()], np.int32)),
    }
    # So that the shard's checksum, and with it the data's version, changes when a file does.
    stamp = digest_of([(each.st_size, each.st_mtime_ns) for each in map(os.stat, names)])
    return [write_shard(folder, tensors, {"classes": classes, "stamp": stamp}, 0.5)]
