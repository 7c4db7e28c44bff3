"""The store's shards, and its notes on which source files they came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuflow.core.store import Store, keys
from gpuflow.training.formats.files import FormatError, digest_of
from gpuflow.training.formats.parts import Part
from gpuflow.training.formats.shards import FORMAT, Shard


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
        """The part with this identity, made only if the store lacks any of it."""
        key = keys.shard_index(f"{digest_of(FORMAT, identity)}.json")
        with suppress(FormatError):
            stored = Part.load(self.store.read(key) or b"")
            if self.has([*stored.train, *stored.test]):
                return stored
        part = make_part()
        self.store.write(key, part.dump())
        self.shards_written += len(part.train) + len(part.test)
        return part
