"""Builds and joins parts. A part is the shards made from one source file, with their statistics."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .array_files import Chunk
from .array_shards import ArrayShardWriter
from .arrays import Array
from .booleans import merge_spellings
from .files import FormatError, dump_versioned, load_versioned
from .folders import sorted_classes
from .holdout import Holdout, Sides, hash_rows
from .shards import FORMAT, SPLITS, Dataset, Kind, Shard, Split, interleaved

MAX_NUMBERED_CLASSES = 30_000
CONTINUOUS_LABEL = "To predict a number, set train.task to regression."

# Takes a finished shard's file away.
Keep = Callable[[Shard, Path], None]


@dataclass(frozen=True)
class Part:
    name: str
    classes: list[str]
    train: list[Shard]
    test: list[Shard]
    features: dict[str, Any]
    validation: list[Shard] = field(default_factory=list)
    # For regression: the moments of its training labels.
    target: list[float] | None = None

    def shards(self, split: Split) -> list[Shard]:
        return {"train": self.train, "test": self.test, "validation": self.validation}[split]

    def dump(self) -> bytes:
        return dump_versioned(asdict(self), FORMAT)

    @classmethod
    def load(cls, data: bytes) -> Part:
        return cls.from_dict(load_versioned(data, FORMAT, "A shard index"))

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Part:
        shards: dict[str, Any] = {
            at: [Shard.from_dict(entry) for entry in document.get(at, ())] for at in SPLITS
        }
        return cls(**document | shards)


class PartWriter:
    """Takes rows with their classes' numbers or, for regression, with floats."""

    def __init__(self, scratch: Path) -> None:
        self._writers = {split: ArrayShardWriter(scratch) for split in SPLITS}
        self._target: list[float] | None = None

    def add(self, x: Array, y: Array, sides: Sides) -> None:
        for split, writer in self._writers.items():
            writer.add(x[sides[split]], y[sides[split]])
        if y.dtype.kind == "f":
            self._target = join_moments([self._target or [0, 0, 0], moments_of(y[sides["train"]])])

    def finish(
        self, name: str, metadata: dict[str, Any], features: dict[str, Any], keep: Keep
    ) -> Part:
        shards: dict[Split, list[Shard]] = {split: [] for split in SPLITS}
        for split, writer in self._writers.items():
            for shard, path in writer.finish(metadata):
                keep(shard, path)
                shards[split].append(shard)
        train, test, validation = shards.values()
        return Part(name, metadata["classes"], train, test, features, validation, self._target)


def moments_of(values: Array) -> list[float]:
    """Count, mean and summed squared deviation: a form that joins without losing precision."""
    if not values.size:
        return [0.0, 0.0, 0.0]
    mean = float(values.mean(dtype=np.float64))
    return [float(values.size), mean, float(values.var(dtype=np.float64)) * values.size]


def join_moments(moments: Sequence[Sequence[float]]) -> list[float]:
    count = sum(each[0] for each in moments)
    mean = sum(each[0] * each[1] for each in moments) / max(count, 1)
    return [count, mean, sum(each[2] + each[0] * (each[1] - mean) ** 2 for each in moments)]


def mean_and_std(moments: Sequence[float]) -> tuple[float, float]:
    count, mean, deviation = moments
    return mean, 1.0 if is_constant(moments) else (deviation / count) ** 0.5


def is_constant(moments: Sequence[float]) -> bool:
    count, mean, deviation = moments
    return bool((deviation / max(count, 1)) ** 0.5 <= 1e-12 * max(abs(mean), 1))


def standard_layout(x: Array, where: str) -> Array:
    """Convert vectors to float32, and images to channels, height, width in uint8 or float32."""
    if x.dtype.kind not in "buif" or not 1 <= x.ndim <= 4:
        raise FormatError(
            f"{where}: samples must be vectors or images of numbers, "
            f"not {x.dtype} of shape {x.shape[1:]}"
        )
    if x.ndim in (1, 3):
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
        x = x.transpose(0, 3, 1, 2)
    x = np.ascontiguousarray(x, np.uint8 if x.ndim == 4 and x.dtype == np.uint8 else np.float32)
    if x.dtype == np.float32 and not np.isfinite(x).all():
        raise FormatError(f"{where}: some samples hold NaN or infinite values. Fill or drop them.")
    return x


def shard_arrays(
    name: str,
    chunks: Iterable[Chunk],
    split: Split | None,
    holdout: Holdout,
    scratch: Path,
    keep: Keep,
    regresses: bool = False,
) -> Part:
    """Write samples to shards. Those with no split of their own take `split`, or go by hash."""
    writer = PartWriter(scratch)
    classes: dict[str, int] = {}
    features: dict[str, Any] = {}
    for samples, labels, own_split in chunks:
        x, holdout = standard_layout(samples, name), holdout.beside([own_split])
        y = _numbers(labels, name) if regresses else _class_numbers(labels, classes, name)
        layout = {"shape": list(x.shape[1:]), "dtype": x.dtype.name}
        features = features or {**layout, "moments": [[0.0, 0.0, 0.0]] * x.shape[1]}
        _require_same_layout(features, layout, f"{name}: its training and held-out samples")
        sides = holdout.sides(len(y), own_split or split, partial(hash_rows, x))
        writer.add(x, y, sides)
        x = x[sides["train"]]
        features["moments"] = [
            join_moments([before, moments_of(x[:, channel])])
            for channel, before in enumerate(features["moments"])
        ]
    if not features:
        raise FormatError(f"{name} holds no samples")
    return writer.finish(name, {"classes": list(classes)}, features, keep)


def join_array_features(parts: Sequence[Part]) -> dict[str, Any]:
    first = parts[0]
    for part in parts:
        _require_same_layout(first.features, part.features, f"{first.name} and {part.name}")
    channels = zip(*(part.features["moments"] for part in parts), strict=True)
    moments = [join_moments(each) for each in channels]
    mean, std = zip(*map(mean_and_std, moments), strict=True)
    layout = {key: first.features[key] for key in ("shape", "dtype")}
    constant = [at for at, each in enumerate(moments) if is_constant(each)]
    return {**layout, "mean": list(mean), "std": list(std), "constant": constant}


def join_parts(
    kind: Kind, source: str, version: str, parts: Sequence[Part], features: dict[str, Any]
) -> Dataset:
    classes = sorted_classes(merge_spellings(n for part in parts for n in part.classes).values())
    if moments := [part.target for part in parts if part.target]:
        features = features | target_of(join_moments(moments))
    shards = {at: interleaved(each for part in parts for each in part.shards(at)) for at in SPLITS}
    return Dataset(kind, source, version, classes, [], [], features).with_shards(shards)


def target_of(moments: Sequence[float]) -> dict[str, Any]:
    """Return the mean and deviation of a regression's labels, for a dataset's features."""
    if moments[0] > 1 and not moments[2]:
        raise FormatError(
            f"every label to train on is {moments[1]:g}, so there is nothing to learn"
        )
    return {"target": {"mean": moments[1], "std": (moments[2] / max(moments[0], 1)) ** 0.5 or 1.0}}


def _numbers(labels: Array, where: str) -> Array:
    if labels.dtype.kind not in "buif" or labels.size != len(labels):
        raise FormatError(f"{where}: for regression, each sample needs one number as its label")
    if not np.isfinite(labels).all():
        raise FormatError(f"{where}: some labels are NaN or infinite. Drop those samples.")
    return labels.reshape(-1).astype(np.float64)


def _require_same_layout(one: dict[str, Any], other: dict[str, Any], what: str) -> None:
    layouts = [f"{each['dtype']} {tuple(each['shape'])}" for each in (one, other)]
    if layouts[0] != layouts[1]:
        raise FormatError(f"{what} differ in shape or type: {layouts[0]} and {layouts[1]}")


def _class_numbers(labels: Array, classes: dict[str, int], where: str) -> Array:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise FormatError(f"{where}: each sample needs one label, or a one-hot row")
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all():
            raise FormatError(f"{where}: some labels are NaN. Drop those samples.")
        if (labels != labels.round()).any():
            raise FormatError(f"{where}: the labels are continuous. {CONTINUOUS_LABEL}")
        labels = labels.astype(np.int64)
    values, positions = np.unique(labels, return_inverse=True)
    names = [each.decode() if isinstance(each, bytes) else str(each) for each in values.tolist()]
    numbers = np.array([classes.setdefault(name, len(classes)) for name in names], np.int32)
    if len(classes) > MAX_NUMBERED_CLASSES:
        raise FormatError(
            f"{where}: there are over {MAX_NUMBERED_CLASSES:,} labels. {CONTINUOUS_LABEL}"
        )
    return numbers[positions]
