"""Pins images in a bucket for the nodes to shard, and checks a sample of them beforehand."""

from __future__ import annotations

from dataclasses import asdict, replace

import numpy as np

from gpuflow.core.errors import BadInput
from gpuflow.core.job.data import Data
from gpuflow.core.job.inputs import BUCKETS
from gpuflow.core.progress import note
from gpuflow.core.units import count, size
from gpuflow.data.listings import pinned_in_bucket, sharing_order
from gpuflow.data.source import Source
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.folders import sorted_classes
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.inputs import IMAGES, InputFile, Listing
from gpuflow.training.formats.parts import moments_of, target_of
from gpuflow.training.formats.shards import Dataset, Split
from gpuflow.training.formats.storage import in_parallel

# Among a dataset's features, until `prepare` takes it out: the pinned input and its listing.
PINNED = "pinned"
_SAMPLE, _SAMPLE_BYTES, _CHECK_SIDE = 64, 20_000_000, 8
# An image's file, its label, and the split that its source gives it.
Image = tuple[InputFile, str, Split | None]


def are_left_to_nodes(source: Source, data: Data) -> bool:
    return data.shard_on == "nodes" and source.is_remote and source.location.startswith(BUCKETS)


def leave_to_nodes(
    source: Source,
    images: list[Image],
    version: str,
    holdout: Holdout,
    data: Data,
    regresses: bool = False,
) -> Dataset:
    """Return a dataset with no shards, and with all that the nodes need to make them."""
    images.sort(key=lambda each: sharing_order(each[0]))
    files, splits = [each[0] for each in images], [each[2] for each in images]
    _check_sample(source, files, data.skip_unreadable)
    for file, _, split in images if holdout.by else ():
        # This raises for a path that the pattern does not fit.
        holdout.split_of_known_file(file.path, 0, split)
    features = {
        "holdout": asdict(holdout),
        "skips_unreadable": data.skip_unreadable,
        "validates": bool(data.split.validation),
    }
    classes = [] if regresses else sorted_classes(label for _, label, _ in images)
    numbers = {name: number for number, name in enumerate(classes)}
    labels = [float(label) if regresses else numbers[label] for _, label, _ in images]
    if regresses:
        # Which of those with no split are held out shows only once the nodes have read them.
        known = [y for y, split in zip(labels, splits, strict=True) if split in (None, "train")]
        features |= target_of(moments_of(np.sort(np.array(known))))
    pinned = replace(pinned_in_bucket(IMAGES, source, files), version=version, is_shared=True)
    features[PINNED] = pinned, Listing(files, labels, splits)
    note(f"The nodes will fetch and shard {count(len(files), 'image')} ({size(pinned.size)})")
    return Dataset("images", source.location, version, classes, [], [], features)


def _check_sample(source: Source, files: list[InputFile], skips: bool) -> None:
    from gpuflow.training.formats.images import decode_image

    def problem(file: InputFile) -> str | None:
        try:
            decode_image(source.read(file.path), _CHECK_SIDE)
        except FormatError as error:
            return f"{file.path}: {error}"
        return None

    usual_size = max(1, sum(file.size for file in files) // len(files))
    sample = files[: max(1, min(_SAMPLE, _SAMPLE_BYTES // usual_size))]
    empty = [f"{file.path}: the file is empty" for file in files if not file.size]
    problems = list(filter(None, in_parallel(problem, (file for file in sample if file.size))))
    if (problems or empty) and (not skips or len(problems) == len(sample) > 1):
        listing = "\n  ".join(sorted(problems + empty)[:10])
        remedy = "" if skips else ", or set data.skip_unreadable to true"
        raise BadInput(
            f"data.source: a sample of {count(len(sample), 'image')} and the listing show some "
            f"that cannot be read. Replace or remove them{remedy}.\n  {listing}"
        )
