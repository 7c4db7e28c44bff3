"""Decodes batches of image files: in worker processes, and JPEGs on the GPU with nvJPEG."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision
from PIL import ExifTags, Image, JpegImagePlugin
from torch import Tensor
from torch.utils.data import Dataset

from ..formats.holdout import hash64
from ..formats.images import decode_image
from .graphs import GPU_LOCK
from .preprocess import Box, ImageLoader
from .resize import fit_all
from .samples import Samples

# Pillow decodes a larger JPEG at a fraction of its size, which nvJPEG cannot.
_MOST_PIXELS = 4_000_000
# Bounds the memory that images take at their full size.
_PIXELS_AT_ONCE = 32_000_000
_BATCHES_AHEAD = 2


class _Jpeg(NamedTuple):
    longer_side: int
    row: int
    content: slice
    box: Box | None


@dataclass
class ImageBatch:
    """Channels are last, as they are decoded, so that no pixel is moved on the host."""

    labels: Tensor
    # What the CPU has decoded, and those images' rows in the batch.
    pixels: Tensor
    rows: list[int]
    # What is left for the GPU, and those files end to end.
    jpegs: list[_Jpeg]
    contents: Tensor

    def pin_memory(self) -> ImageBatch:
        names = "labels", "pixels", "contents"
        return replace(self, **{name: getattr(self, name).pin_memory() for name in names})


class ImageBatches(Dataset[ImageBatch]):
    def __init__(self, samples: Samples, loader: ImageLoader, leaves_jpegs: bool) -> None:
        self._samples, self._loader, self._leaves_jpegs = samples, loader, leaves_jpegs

    def __getitem__(self, request: Any) -> ImageBatch:
        ids, real, seed = request
        contents, y = self._samples.files(ids)
        headers = [_plain_jpeg(each) if self._leaves_jpegs else None for each in contents]
        rows = [row for row, header in enumerate(headers) if header is None]
        pixels = torch.empty((len(rows), *[self._loader.size] * 2, 3), dtype=torch.uint8)
        free, jpegs, joined = iter(pixels), [], bytearray()
        # Seeded by the batch, so that neither prefetching nor a resume changes the draws.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash64(seed.encode() + ids.tobytes()))
            for row, (content, header) in enumerate(zip(contents, headers, strict=True)):
                if header is None:
                    next(free).copy_(self._loader(content).permute(1, 2, 0))
                else:
                    place = slice(len(joined), len(joined) + len(content))
                    jpegs.append(_Jpeg(max(header.size), row, place, self._loader.draw_box(header)))
                    joined += content
        packed = torch.from_numpy(np.frombuffer(joined, np.uint8))
        return ImageBatch(torch.from_numpy(y[:real]), pixels, rows, jpegs, packed)


def _plain_jpeg(content: bytes) -> Image.Image | None:
    """Return a JPEG's header if nvJPEG decodes it fast and as Pillow would, else None."""
    # Whatever is wrong with a file, the CPU's decoder will name it.
    with suppress(Exception):
        image: Any = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
        is_colour = image.mode == "RGB" and JpegImagePlugin.get_sampling(image) >= 0
        is_coded_as_rgb = image.info.get("adobe_transform") == 0 or image.layer[0][0] == ord("R")
        if (
            (image.mode == "L" or (is_colour and not is_coded_as_rgb))
            and not image.info.get("progressive")
            and image.width * image.height <= _MOST_PIXELS
            and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        ):
            return image  # type: ignore[no-any-return]
    return None


def why_no_nvjpeg(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "this run has no GPU"
    # Only the A100, the A30, and Ada and newer GPUs have a JPEG engine. On the others nvJPEG
    # leaves much of the work to a single thread of the CPU.
    capability = torch.cuda.get_device_capability(device)
    if capability != (8, 0) and capability < (8, 9):
        return "this GPU has no JPEG engine"
    # Some builds of torchvision lack nvJPEG.
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "JPEG")
    torch.cuda.synchronize()
    try:
        torchvision.io.decode_jpeg(
            torch.tensor(np.frombuffer(file.getvalue(), np.uint8)), "RGB", device
        )
    except (AttributeError, RuntimeError) as error:
        return f"nvJPEG fails here ({error})"
    return None


class GpuDecoder:
    """Works in a thread and on a stream of its own, while the GPU trains on earlier batches."""

    def __init__(self, device: torch.device, note: Callable[[str], None]) -> None:
        self._device, self._note = device, note
        # Its kernels are short, and must not queue behind those of a whole step.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._has_failed = False

    def __call__(self, batches: Iterable[ImageBatch]) -> Iterator[tuple[Tensor, Tensor]]:
        training, ahead = torch.cuda.current_stream(), deque[Future[tuple[Tensor, Tensor]]]()

        def oldest() -> tuple[Tensor, Tensor]:
            x, y = ahead.popleft().result()
            x.record_stream(training)
            y.record_stream(training)
            return x, y

        with ThreadPoolExecutor(1, "", torch.cuda.set_stream, (self._stream,)) as thread:
            for batch in batches:
                steps_so_far = training.record_event(torch.cuda.Event(blocking=True))
                ahead.append(thread.submit(self._decode, batch, steps_so_far))
                if len(ahead) > _BATCHES_AHEAD:
                    yield oldest()
            while ahead:
                yield oldest()

    def _decode(self, batch: ImageBatch, steps_so_far: torch.cuda.Event) -> tuple[Tensor, Tensor]:
        # Otherwise decoded batches would pile up in front of a slow model.
        steps_so_far.synchronize()
        with GPU_LOCK:
            count = len(batch.rows) + len(batch.jpegs)
            x = batch.pixels.new_empty((count, *batch.pixels.shape[1:]), device=self._device)
            if batch.rows:
                x[batch.rows] = batch.pixels.to(self._device)
            for group in _by_size(batch.jpegs):
                images = self._whole_images([batch.contents[each.content] for each in group])
                rows = torch.tensor([each.row for each in group], device=self._device)
                x[rows] = fit_all(images, [each.box for each in group], x.shape[1])
            y = batch.labels.to(self._device)
            self._stream.synchronize()
        return x, y

    def _whole_images(self, files: list[Tensor]) -> list[Tensor]:
        # nvJPEG writes at once, also to freed memory that queued kernels have yet to read.
        self._stream.synchronize()
        try:
            return list(torchvision.io.decode_jpeg(files, "RGB", self._device))
        except RuntimeError as error:
            if not self._has_failed:
                self._has_failed = True
                self._note(f"The CPU decodes the JPEGs that nvJPEG refuses ({error})")
        images = (decode_image(each.numpy().tobytes(), _MOST_PIXELS) for each in files)
        return [torch.tensor(np.asarray(each)).to(self._device).permute(2, 0, 1) for each in images]


def _by_size(jpegs: list[_Jpeg]) -> Iterator[list[_Jpeg]]:
    """Group JPEGs by size. Each image is padded to the size of its group's first."""
    left = sorted(jpegs, key=lambda each: -each.longer_side)
    while left:
        count = max(1, _PIXELS_AT_ONCE // left[0].longer_side ** 2)
        group, left = left[:count], left[count:]
        yield group
