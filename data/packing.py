"""Packs whole files, images or a script's data, into shards: in parallel, and only new ones."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np

from gpuflow.core.progress import Advance, announce
from gpuflow.core.store.keys import shard_index
from gpuflow.data.catalog import Catalog, Entry
from gpuflow.data.shard_store import FileIndex, Packed, ShardStore
from gpuflow.data.source import Source
from gpuflow.training.formats.arrays import Array, as_raw
from gpuflow.training.formats.files import CHUNK_BYTES, FormatError
from gpuflow.training.formats.folders import ImageLabel, label_of_image
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.shards import FORMAT, Split, shard_count, write_shard
from gpuflow.training.formats.tensorfile import RawTensor

SHARD_BYTES = 64 << 20
_MIN_IMAGES = 16
_BUCKET_THREADS = 32
_SAVE_INDEX_SECONDS = 60
# The smallest decode that still reads all of a JPEG's data.
_CHECK_SIDE = 8
Labeller = Callable[[str], ImageLabel | None]


class Packer:
    """Packs files into shards: as labelled images if given a holdout, and else as they are."""

    def __init__(
        self,
        source: Source,
        shard_store: ShardStore,
        holdout: Holdout | None,
        label_of: Labeller = label_of_image,
        regresses: bool = False,
    ) -> None:
        self._source, self._shard_store, self._holdout = source, shard_store, holdout
        self._label_of, self._stopping = label_of, threading.Event()
        self._regresses = regresses

    def update(
        self, catalog: Catalog, wanted: Array, split_of: Callable[[str], Split | None], series: str
    ) -> FileIndex:
        """Bring the shards of a series up to the files with the `wanted` keys."""
        key = shard_index(f"{series}-{FORMAT}.safetensors")
        index = FileIndex.load(self._shard_store, key).limited_to(wanted, self._shard_store)
        new = np.setdiff1d(wanted, index.keys(), assume_unique=True)
        catalog.choose((file, split_of(file.path)) for file in catalog.with_keys(new))
        total, done, saved_at = len(new), 0, time.monotonic()
        if not total:
            return index
        try:
            for pile in self._packed_piles(catalog):
                index.packed += pile.packed
                index.unreadable |= pile.unreadable
                self._shard_store.shards_written += len(pile.packed)
                done += sum(each.shard.rows for each in pile.packed) + len(pile.unreadable)
                announce(Advance(done / total, f"read {done:,} of {total:,} new files"))
                if time.monotonic() - saved_at > _SAVE_INDEX_SECONDS:
                    index.save(self._shard_store, key)
                    saved_at = time.monotonic()
        finally:
            # If sharding is interrupted, the next run carries on from here.
            index.save(self._shard_store, key)
        return index

    def _packed_piles(self, catalog: Catalog) -> Iterator[FileIndex]:
        threads = _BUCKET_THREADS if self._source.is_remote else min(os.cpu_count() or 1, 16)
        min_rows = _MIN_IMAGES if self._holdout else 1
        piles = catalog.piles(lambda size, files: shard_count(size, files, SHARD_BYTES, min_rows))
        running: set[Future[FileIndex]] = set()
        with ThreadPoolExecutor(threads) as pool:
            try:
                while True:
                    free = threads - len(running)
                    running |= {pool.submit(self._pack, *pile) for pile in islice(piles, free)}
                    if not running:
                        return
                    finished, running = wait(running, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in finished)
            finally:
                self._stopping.set()

    def _pack(self, split: Split | None, place: float, files: list[Entry]) -> FileIndex:
        result = FileIndex()
        with (
            tempfile.TemporaryDirectory(dir=self._shard_store.scratch) as folder,
            ExitStack() as stack,
        ):
            sides: dict[Split, _OpenShard] = {}

            def side(name: Split) -> _OpenShard:
                if name not in sides:
                    sides[name] = _OpenShard(Path(folder, name), stack, self._regresses)
                return sides[name]

            for file in files:
                if self._stopping.is_set():
                    return result
                if self._holdout is None:
                    with self._source.open(file.path) as stream:
                        shutil.copyfileobj(stream, side("train").content, CHUNK_BYTES)
                    side("train").end_row(file, self._label_of(file.path))
                    continue
                try:
                    content = self._checked_image(file)
                except FormatError as error:
                    result.unreadable[file.key] = f"{file.path}: {error}"
                    continue
                shard = side(self._holdout.split_of_file(file.path, content, split))
                shard.content.write(content)
                shard.end_row(file, self._label_of(file.path))
            result.packed = [
                shard.finish(name, place, self._shard_store) for name, shard in sides.items()
            ]
        return result

    def _checked_image(self, file: Entry) -> bytes:
        from gpuflow.training.formats.images import decode_image

        if not file.size:
            raise FormatError("the file is empty, or is a broken link")
        content = self._source.read(file.path)
        decode_image(content, _CHECK_SIDE)
        return content


class _OpenShard:
    def __init__(self, path: Path, stack: ExitStack, regresses: bool) -> None:
        self._path, self._regresses = path, regresses
        self.content = stack.enter_context(path.open("wb"))
        self._files: list[Entry] = []
        self._offsets = [0]
        self._labels: list[int] = []
        self._classes: dict[str, int] = {}

    def end_row(self, file: Entry, label: ImageLabel | None) -> None:
        self._files.append(file)
        self._offsets.append(self.content.tell())
        self._labels.append(
            self._classes.setdefault(label.name if label else "", len(self._classes))
        )

    def finish(self, split: Split, place: float, shard_store: ShardStore) -> Packed:
        self.content.close()
        names = json.dumps([file.path for file in self._files]).encode()
        y: Array = np.array(self._labels, np.int32)
        classes = list(self._classes)
        if self._regresses:
            y, classes = np.array(classes, np.float64)[y], []
        tensors = {
            "bytes": RawTensor("U8", (self._offsets[-1],), self._path),
            "offsets": as_raw(np.array(self._offsets, np.int64)),
            "names": RawTensor("U8", (len(names),), names),
            "y": as_raw(y),
        }
        folder = self._path.parent
        shard = write_shard(folder, tensors, {"classes": classes}, place)
        self._path.unlink()
        shard_store.keep(shard, folder / shard.name)
        return Packed(shard, split, np.array([file.key for file in self._files], np.int64))
