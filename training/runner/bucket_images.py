"""Shards the built-in trainer's images on the nodes, which fetch them from their bucket.

Each node checks a part of the listing, and the leader joins the verdicts. From those, every node
writes the same shards, which hold only paths, and fetches the images of its own ranks.
"""

from __future__ import annotations

import json
import multiprocessing
import os
from array import array
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from ..formats.files import FormatError, write_json
from ..formats.launch import Launch
from ..formats.shards import SPLITS, Dataset, Shard, Split, even_bounds, write_shard
from ..formats.tensorfile import RawTensor
from .diagnosis import Failure
from .environment import last_line_of
from .machine import NodeInfo, usable_cores
from .named_inputs import NodeInput

# An image's verdict is one character: the number of its split, or this.
_UNREADABLE = "x"
_NAMED = 10
# In the input's cache: each image's hash, or why it cannot be read.
_CHECKED = "checked.json"
_CHECK_SIDE = 8


def check_part(images: NodeInput, dataset: Dataset, host: NodeInfo) -> dict[str, Any]:
    """Fetch and check this node's part. Return its `verdicts`, and some `problems`."""
    with images.opened():
        listing, cached = images.listing, images.fetch(images.own_rows)
        files = [(listing.files[at].path, listing.splits[at], path) for at, path in cached.items()]
        request = {
            "files": files,
            "known": str(images.cache.folder / _CHECKED),
            "holdout": dataset.features["holdout"],
            "cores": host.cores or usable_cores(),
        }
        argv, problem = [*host.runner, "check-images"], "The images could not be checked"
        return dict(json.loads(last_line_of(argv, problem, input=json.dumps(request))))


def check_images(
    files: list[tuple[str, Split | None, str]], known: str, holdout: dict[str, Any], cores: int
) -> dict[str, Any]:
    """Decode the images that this node has not seen, in the job's Python, and split all."""
    from ..formats.holdout import Holdout

    seen: dict[str, int | str] = {}
    with suppress(FileNotFoundError, ValueError):
        seen = json.loads(Path(known).read_text())
    keys = [cached.rpartition("/")[2].partition(".")[0] for _, _, cached in files]
    new = {key: file[2] for key, file in zip(keys, files, strict=True) if key not in seen}
    if new:
        with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
            seen |= zip(new, pool.map(_hash_or_problem, new.values(), chunksize=64), strict=True)
        write_json(Path(known), seen)
    how, verdicts, problems = Holdout(**holdout), [], []
    for key, (path, given, _) in zip(keys, files, strict=True):
        if isinstance(found := seen[key], str):
            verdicts.append(_UNREADABLE)
            problems.append(f"{path}: {found}")
        else:
            verdicts.append(str(SPLITS.index(how.split_of_known_file(path, found, given))))
    return {"verdicts": "".join(verdicts), "problems": sorted(problems)[:_NAMED], "new": len(new)}


def _hash_or_problem(path: str) -> int | str:
    from ..formats.holdout import hash64
    from ..formats.images import decode_image

    try:
        decode_image(content := Path(path).read_bytes(), _CHECK_SIDE)
    except FormatError as error:
        return str(error)
    return hash64(content)


def join_verdicts(parts: list[dict[str, Any]], dataset: Dataset) -> tuple[str, str]:
    """Return all images' verdicts, and a summary for the log. Raise if they will not do."""
    verdicts = "".join(part["verdicts"] for part in parts)
    train, test, validation = (verdicts.count(str(number)) for number in range(len(SPLITS)))
    summary = f"{train:,} images to train on, {test:,} held out"
    summary += f", {validation:,} to validate on" if validation else ""
    summary += f"; {sum(part['new'] for part in parts):,} were new to the nodes, and were checked"
    if unreadable := verdicts.count(_UNREADABLE):
        named = "\n  ".join(sorted(each for part in parts for each in part["problems"])[:_NAMED])
        if not dataset.features["skips_unreadable"]:
            raise Failure(
                f"data.source: {unreadable:,} of its images cannot be read. Replace or remove "
                f"them, or set data.skip_unreadable to true. Then start a new run.\n  {named}"
            )
        summary += f". Skipped {unreadable:,} that cannot be read:\n  {named}"
    if not train or not test or (dataset.features["validates"] and not validation):
        raise Failure(
            f"data.source has {summary}. No part may be empty. Add data, or change data.split."
        )
    return verdicts, summary


def write_shards(
    images: NodeInput, dataset: Dataset, verdicts: str, launch: Launch, rank: int
) -> tuple[Dataset, dict[str, list[int]]]:
    """Put the node's images and all shards in the input's folder. Return the dataset and bounds."""
    rows: dict[Split, list[int]] = {split: [] for split in SPLITS}
    for row, verdict in enumerate(verdicts):
        if verdict != _UNREADABLE:
            rows[SPLITS[int(verdict)]].append(row)
    bounds = {split: even_bounds(len(rows[split]), launch.world_size) for split in SPLITS}
    ranks, own = launch.ranks(rank), []
    for split in SPLITS:
        own += rows[split][bounds[split][ranks.start] : bounds[split][ranks.stop]]
    with images.opened():
        images.link({images.listing.files[at].path: to for at, to in images.fetch(own).items()})
        shards = {split: _shards(images, dataset, rows[split]) for split in SPLITS}
    return dataset.with_shards(shards), {str(split): each for split, each in bounds.items()}


def _shards(images: NodeInput, dataset: Dataset, rows: list[int]) -> list[Shard]:
    if not rows:
        return []
    listing = images.listing
    paths = [os.fsencode(listing.files[at].path) for at in rows]
    offsets = array("q", [0, *accumulate(map(len, paths))])
    code, dtype = ("i", "I32") if dataset.classes else ("d", "F64")
    labels = array(code, [listing.labels[at] for at in rows])
    tensors = {
        "paths": RawTensor("U8", (offsets[-1],), b"".join(paths)),
        "offsets": RawTensor("I64", (len(offsets),), offsets.tobytes()),
        "y": RawTensor(dtype, (len(rows),), labels.tobytes()),
    }
    return [write_shard(images.tree, tensors, {"classes": dataset.classes}, 0.5)]
