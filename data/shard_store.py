"""Stores shards and records which source files they hold, so that no file is read twice."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.core.store import Store, keys
from gpuflow.training.formats.arrays import Array, as_raw, map_arrays
from gpuflow.training.formats.files import FormatError, digest_of
from gpuflow.training.formats.parts import Part
from gpuflow.training.formats.shards import FORMAT, SPLITS, Dataset, Shard, Split
from gpuflow.training.formats.tensorfile import write_tensors


class ShardStore:
    def __init__(self, store: Store, scratch: Path) -> None:
        self.store, self.scratch = store, scratch
        self._sizes = store.sizes(keys.SHARDS)
        self.shards_written = 0

    def has(self, shards: Iterable[Shard]) -> bool:
        return all(self._sizes.get(shard.name) == shard.size for shard in shards)

    def keep(self, shard: Shard, path: Path) -> None:
        self.store.take(path, keys.shard(shard.name))

    def part(self, identity: Any, make_part: Callable[[], Part]) -> Part:
        """Return the part with this identity, making it only if the store lacks any of it."""
        key = keys.shard_index(f"{digest_of(FORMAT, identity)}.json")
        with suppress(FormatError):
            stored = Part.load(self.store.read(key) or b"")
            if self.has(shard for split in SPLITS for shard in stored.shards(split)):
                return stored
        part = make_part()
        self.store.write(key, part.dump())
        self.shards_written += sum(len(part.shards(split)) for split in SPLITS)
        return part

    def dataset(self, identity: Any, make_dataset: Callable[[], Dataset]) -> Dataset:
        """Return a whole dataset in the same way, for a source that must be read to be listed."""
        key = keys.shard_index(f"{digest_of(FORMAT, 'dataset', identity)}.json")
        with suppress(FormatError):
            if self.has((stored := Dataset.load(self.store.read(key) or b"")).all_shards):
                return stored
        self.store.write(key, (dataset := make_dataset()).dump())
        return dataset

    def remembered(self, identity: Any, find: Callable[[], Any]) -> Any:
        """Return a small value that takes a pass over the data to find, cached in the store."""
        key = keys.shard_index(f"{digest_of(FORMAT, 'value', identity)}.json")
        with suppress(ValueError):
            return json.loads(self.store.read(key) or b"")
        self.store.write(key, json.dumps(value := find()).encode())
        return value


@dataclass(frozen=True)
class Packed:
    shard: Shard
    split: Split
    # The catalog's key for each row.
    keys: Array


@dataclass
class FileIndex:
    packed: list[Packed] = field(default_factory=list)
    # The reason why each file could not be used, by its key.
    unreadable: dict[int, str] = field(default_factory=dict)

    @classmethod
    def load(cls, shard_store: ShardStore, key: str) -> FileIndex:
        """Load an index. An absent or damaged one loads as empty, since it only saves work."""
        with shard_store.store.fetched(key) as path:
            try:
                arrays, metadata = map_arrays(path)
            except (FileNotFoundError, FormatError):
                return cls()
            keys = arrays["keys"].copy()
        packed, start = [], 0
        for split, entry in json.loads(metadata["shards"]):
            shard = Shard.from_dict(entry)
            packed.append(Packed(shard, split, keys[start : start + shard.rows]))
            start += shard.rows
        return cls(packed, dict(json.loads(metadata["unreadable"])))

    def save(self, shard_store: ShardStore, key: str) -> None:
        keys = np.concatenate([np.empty(0, np.int64), *(each.keys for each in self.packed)])
        metadata = {
            "shards": json.dumps([(each.split, asdict(each.shard)) for each in self.packed]),
            "unreadable": json.dumps(list(self.unreadable.items())),
        }
        path = shard_store.scratch / "index"
        write_tensors(path, {"keys": as_raw(keys)}, metadata)
        shard_store.store.take(path, key)

    def keys(self) -> Array:
        """Return the keys of all files that have been read."""
        unreadable = np.fromiter(self.unreadable, np.int64)
        return np.concatenate([unreadable, *(each.keys for each in self.packed)])

    def limited_to(self, wanted: Array, shard_store: ShardStore) -> FileIndex:
        """Return the entries that are still valid, given the sorted keys of today's files."""

        def is_wanted(keys: Array) -> Array:
            found: Array = wanted[np.searchsorted(wanted, keys).clip(max=len(wanted) - 1)] == keys
            return found

        packed = []
        for each in self.packed:
            omitted = tuple(np.flatnonzero(~is_wanted(each.keys)).tolist())
            if len(omitted) < each.shard.rows and shard_store.has([each.shard]):
                packed.append(replace(each, shard=replace(each.shard, omitted=omitted)))
        unreadable = {key: why for key, why in self.unreadable.items() if is_wanted(np.array(key))}
        return FileIndex(packed, unreadable)
