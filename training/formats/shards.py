"""Defines a dataset's manifest, and how its samples are divided among ranks.

Samples are numbered through the shards of a split, in manifest order. Each rank owns one range
of those numbers, so ranks differ by at most one sample however the shards are sized.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from . import upgrades
from .files import digest_of, dump_versioned, load_versioned, sha256_of
from .tensorfile import RawTensor, write_tensors

FORMAT = 1
SUFFIX = ".safetensors"

Kind = Literal["arrays", "table", "images", "text", "files"]
Split = Literal["train", "test", "validation"]
SPLITS: tuple[Split, ...] = ("train", "test", "validation")

# Even a small file has several shards, so that each node needs only its own part of it.
_MIN_SHARDS = 16


@dataclass(frozen=True)
class Shard:
    sha256: str
    size: int
    rows: int
    # Where it stands among the shards that were made with it, from 0 to 1.
    place: float
    # Rows whose source files have since changed or gone.
    omitted: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.sha256 + SUFFIX

    @property
    def samples(self) -> int:
        return self.rows - len(self.omitted)

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> Shard:
        return cls(**{**entry, "omitted": tuple(entry["omitted"])})


@dataclass(frozen=True)
class Dataset:
    kind: Kind
    source: str
    version: str
    classes: list[str]
    train: list[Shard]
    test: list[Shard]
    # What preprocessing needs: shapes and statistics of arrays, or a table's columns.
    # For regression there are no classes, and `target` has the labels' statistics.
    features: dict[str, Any] = field(default_factory=dict)
    validation: list[Shard] = field(default_factory=list)

    def shards(self, split: Split) -> list[Shard]:
        return {"train": self.train, "test": self.test, "validation": self.validation}[split]

    @property
    def all_shards(self) -> list[Shard]:
        return [*self.train, *self.test, *self.validation]

    @property
    def awaits_nodes(self) -> bool:
        """Return whether it has no shards because the nodes make them, by its `holdout`."""
        return "holdout" in self.features and not self.train

    def with_shards(self, shards: Mapping[Split, list[Shard]]) -> Dataset:
        train, test, validation = (shards[split] for split in SPLITS)
        return replace(self, train=train, test=test, validation=validation)

    def samples(self, split: Split) -> int:
        return sum(shard.samples for shard in self.shards(split))

    @property
    def layout(self) -> str:
        """Return a hash that two datasets share only if they number their samples alike."""
        return digest_of([(shard.sha256, shard.omitted) for shard in self.train])

    def dump(self) -> bytes:
        return dump_versioned(asdict(self), FORMAT)

    @classmethod
    def load(cls, data: bytes) -> Dataset:
        document = upgrades.dataset_manifest(load_versioned(data, FORMAT, "The shard manifest"))
        for split in SPLITS:
            document[split] = [Shard.from_dict(entry) for entry in document[split]]
        return cls(**document)


def shard_count(total_bytes: int, rows: int, shard_bytes: int, min_rows: int) -> int:
    wanted = max(math.ceil(total_bytes / shard_bytes), min(_MIN_SHARDS, rows // min_rows), 1)
    return min(wanted, rows)


def write_shard(
    folder: Path, tensors: Mapping[str, RawTensor], metadata: Mapping[str, Any], place: float
) -> Shard:
    """Write a shard into `folder`, named by its checksum. Tensor `y` has one label per row."""
    scratch = folder / f"unnamed{SUFFIX}"
    texts = {key: json.dumps(value) for key, value in {"format": FORMAT, **metadata}.items()}
    write_tensors(scratch, tensors, texts)
    shard = Shard(sha256_of(scratch), scratch.stat().st_size, tensors["y"].shape[0], place)
    scratch.replace(folder / shard.name)
    return shard


def interleaved(shards: Iterable[Shard]) -> list[Shard]:
    """Order shards so that any range of them takes an equal share of every source file."""
    return sorted(shards, key=lambda shard: (shard.place, shard.sha256))


def even_bounds(samples: int, ranks: int) -> list[int]:
    """Rank r owns the samples from bounds[r] up to bounds[r + 1]."""
    return [math.ceil(samples * rank / ranks) for rank in range(ranks + 1)]


def overlapping(shards: Sequence[Shard], start: int, stop: int) -> list[tuple[Shard, int]]:
    """Return the shards that hold samples start..stop, each with its first sample's number."""
    found = []
    first = 0
    for shard in shards:
        if max(first, start) < min(first + shard.samples, stop):
            found.append((shard, first))
        first += shard.samples
    return found
