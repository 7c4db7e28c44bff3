"""Feeds batches to the device, without ever making the host wait for it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from ..formats import shards
from ..formats.arrays import Array
from ..formats.spec import TrainerSpec
from .augmentation import augment
from .feeding import BatchSource
from .preprocess import BatchPreprocessor, ImageLoader
from .samples import Samples

# Rows are gathered and moved to the device for many batches at once.
_BLOCK_BYTES = 4 << 20
_BLOCK_BATCHES = 256
# A rank's training rows stay on its GPU if they take no more of its memory than this.
_RESIDENT_SHARE = 0.05
# Batch normalisation cannot train on less.
_MIN_ROWS = 2

# Inputs and labels. Inputs beyond the labels are filler, whose outputs must be ignored.
Batch = tuple[Tensor, Tensor]
# The samples' numbers, how many of them are real samples, and what seeds their augmentation.
_Request = tuple[Array, int, str]


def feeder_for(
    spec: TrainerSpec, dataset: shards.Dataset, split: shards.Split, device: torch.device
) -> Feeder:
    """Return the feeder of this rank's samples in a split."""
    settings, rank = spec.settings, dist.get_rank()
    start, stop = spec.bounds[split][rank : rank + 2]
    samples = Samples(dataset, split, start, stop, Path(spec.shard_dir))
    workers = _default_workers(device) if settings.workers is None else settings.workers
    names = settings.augment if split == "train" else ()
    feeder = Feeder(samples, spec.preprocessing, device, settings.batch_size, workers, names)
    if split != "test" and settings.epochs > 1:
        feeder.hold_on_gpu_if_small()
    return feeder


def _default_workers(device: torch.device) -> int:
    cores = torch.get_num_threads()
    return min(cores, 12) if device.type == "cuda" else cores // 4


class Feeder(BatchSource):
    def __init__(
        self,
        samples: Samples,
        preprocessing: dict[str, Any],
        device: torch.device,
        batch_size: int,
        workers: int = 0,
        augmentations: Sequence[str] = (),
    ) -> None:
        super().__init__(samples, device, batch_size)
        self._workers = workers
        self._preprocessing, self._augment = preprocessing, augmentations
        # Image files are cropped as they are decoded. `trivial` draws on the host, which a CUDA
        # graph cannot.
        earlier = {"crop", "trivial"} if samples.are_files else {"trivial"}
        in_step = [name for name in augmentations if name not in earlier]
        self._finish = BatchPreprocessor(preprocessing, device, in_step)
        self._resident: Batch | None = None
        self._decoder: Callable[[Any], Iterator[Batch]] | None = None

    def decode_jpegs_on_gpu(self, note: Callable[[str], None]) -> None:
        # Not at the top, since a node that gets no image files may lack Pillow and torchvision.
        from .image_batches import GpuDecoder, why_no_nvjpeg

        if reason := why_no_nvjpeg(self.device):
            note(f"JPEGs are decoded on the CPU, since {reason}")
        else:
            self._decoder = GpuDecoder(self.device, note)

    def hold_on_gpu_if_small(self) -> None:
        if self.device.type != "cuda" or self.samples.are_files or not self.ids:
            return
        memory = torch.cuda.get_device_properties(self.device).total_memory
        if len(self.ids) * self.samples.row_bytes > _RESIDENT_SHARE * memory:
            return
        rows, held = max(1, _BLOCK_BYTES // self.samples.row_bytes), list[Tensor]()
        for at in range(0, len(self.ids), rows):
            block = [
                *map(torch.from_numpy, self.samples.arrays(np.array(self.ids[at : at + rows])))
            ]
            held = held or [
                each.new_empty((len(self.ids), *each.shape[1:]), device=self.device)
                for each in block
            ]
            for whole, part in zip(held, block, strict=True):
                whole[at : at + rows] = part
        self._resident = held[0], held[1]

    def fetch(self, batches: Iterable[tuple[Array, str]]) -> Generator[Batch, None, None]:
        """Yield the batch for each list of samples and seed, reading ahead, across epochs too."""
        requests = ((self._filled(ids), len(ids), seed) for ids, seed in batches)
        are_files = self.samples.are_files
        # The CPU's decoder applies it to each file.
        lacks_trivial = "trivial" in self._augment and (self._decoder or not are_files)
        for x, y in self._decode(requests) if are_files else self._gather(requests):
            if not len(x):
                # This rank has no sample at all, yet must take part in every step.
                x = x.new_zeros((_MIN_ROWS, *x.shape[1:]))
            yield augment(x, ["trivial"]) if lacks_trivial else x, y

    def preprocess(self, x: Tensor, channels_last: bool) -> Tensor:
        """Turn a fetched batch into the model's input."""
        x = self._finish(x)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return x.contiguous(memory_format=layout) if x.ndim == 4 else x

    def _filled(self, ids: Array) -> Array:
        if len(ids) >= _MIN_ROWS or not self.ids:
            return ids
        rows = max(self.batch_size, _MIN_ROWS)
        return np.concatenate([ids, np.resize(self.ids[:rows], rows - len(ids))])

    def _gather(self, requests: Iterator[_Request]) -> Iterator[Batch]:
        fitting = _BLOCK_BYTES // (self.samples.row_bytes * self.batch_size)
        blocks = iter(lambda: list(islice(requests, max(1, min(fitting, _BLOCK_BATCHES)))), [])
        for block, (x, y) in self._fetched(blocks):
            start = 0
            for ids, real, _ in block:
                yield x[start : start + len(ids)], y[start : start + real]
                start += len(ids)

    def _fetched(self, blocks: Iterator[list[_Request]]) -> Iterator[tuple[list[_Request], Batch]]:
        if self._resident:
            for block in blocks:
                rows = torch.from_numpy(_ids_of(block) - self.ids.start).pin_memory()
                rows = rows.to(self.device, non_blocking=True)
                yield block, (self._resident[0][rows], self._resident[1][rows])
        elif self.device.type == "cuda":
            yield from self._prefetched(blocks)
        else:
            yield from ((block, self._read(block)) for block in blocks)

    def _prefetched(
        self, blocks: Iterator[list[_Request]]
    ) -> Iterator[tuple[list[_Request], Batch]]:
        def pinned(block: list[_Request]) -> tuple[list[_Request], Batch]:
            x, y = self._read(block)
            return block, (x.pin_memory(), y.pin_memory())

        # By default, a new thread would take up memory on the machine's first GPU.
        with ThreadPoolExecutor(1, "", torch.cuda.set_device, (self.device,)) as reader:
            reads: Iterator[Future[Any]] = (reader.submit(pinned, block) for block in blocks)
            ahead = next(reads, None)
            while ahead is not None:
                (block, batch), ahead = ahead.result(), next(reads, None)
                yield block, self._on_device(batch)

    def _read(self, block: list[_Request]) -> Batch:
        x, y = self.samples.arrays(_ids_of(block))
        return torch.from_numpy(x), torch.from_numpy(y)

    def _decode(self, requests: Iterator[_Request]) -> Iterator[Batch]:
        from .image_batches import ImageBatches

        per_file = [name for name in self._augment if name != "trivial" or not self._decoder]
        images = ImageLoader(self._preprocessing, per_file)
        loader = DataLoader(
            ImageBatches(self.samples, images, leaves_jpegs=bool(self._decoder)),
            sampler=requests,
            batch_size=None,
            num_workers=self._workers,
            collate_fn=None if self._decoder else attrgetter("pixels", "labels"),
            pin_memory=self.device.type == "cuda",
            # Without its own, the loader would draw from the generator that checkpoints restore.
            generator=torch.Generator(),
        )
        for x, y in self._decoder(loader) if self._decoder else map(self._on_device, loader):
            yield x.permute(0, 3, 1, 2), y

    def _on_device(self, batch: Batch) -> Batch:
        x, y = (each.to(self.device, non_blocking=True) for each in batch)
        return x, y


def _ids_of(block: list[_Request]) -> Array:
    return np.concatenate([ids for ids, _, _ in block])
