"""Uses a trained model: on the held-out samples, and from its folder on the CPU."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..formats.arrays import Array
from ..formats.events import Journal
from ..formats.files import FormatError
from ..formats.model import CODE, WEIGHTS, ModelDescription
from .batches import Feeder
from .models import build_model, has_channels_last, is_sharded, logits_of
from .preprocess import BatchPreprocessor, ImageLoader
from .weights import read_weights


class Classifier:
    def __init__(self, folder: Path, description: ModelDescription) -> None:
        if description.architecture is None or description.preprocessing is None:
            raise FormatError(
                f"{folder} holds what your own script wrote, so load it with your own code."
            )
        self.preprocessing = description.preprocessing
        self._classes = description.classes
        self._preprocess = BatchPreprocessor(description.preprocessing, torch.device("cpu"))
        self._model = build_model(description.architecture, folder.absolute() / CODE)
        self._model.load_state_dict(read_weights(folder / WEIGHTS))
        self._model.eval()

    def load_image(self, content: bytes) -> Array:
        from ..formats.images import decode_image

        if self.preprocessing["kind"] == "images":
            return self._images(content).numpy()
        source = self.preprocessing["source"]
        channels, height, width = source["shape"]
        if source["dtype"] != "uint8" or channels not in (1, 3):
            raise FormatError("the model was trained on arrays that are not 8-bit grey or RGB")
        image = decode_image(content, max(height, width)).convert("L" if channels == 1 else "RGB")
        return np.atleast_3d(np.asarray(image.resize((width, height)))).transpose(2, 0, 1)

    @cached_property
    def _images(self) -> ImageLoader:
        return ImageLoader(self.preprocessing)

    @torch.no_grad()
    def classify(self, samples: Array) -> Sequence[tuple[str, float]]:
        """Each sample's most likely class, with its probability."""
        logits = logits_of(self._model(self._preprocess(torch.tensor(samples))))
        confidence, answers = logits[:, : len(self._classes)].softmax(dim=1).max(dim=1)
        names = [self._classes[answer] for answer in answers.tolist()]
        return list(zip(names, confidence.tolist(), strict=True))


_REPORT_SECONDS = 2.0


@torch.no_grad()
def count_answers(
    model: nn.Module, feeder: Feeder, meanings: Sequence[int], classes: int, journal: Journal
) -> Tensor:
    """This rank's confusion matrix. `meanings` has the class of each of the model's outputs."""
    model.eval()
    counts = torch.zeros(classes * classes, dtype=torch.int64, device=feeder.device)
    class_of = torch.tensor(meanings, device=feeder.device)
    reported_at, ids, size = time.monotonic(), feeder.ids, feeder.batch_size
    most = torch.tensor(len(ids), device=feeder.device)
    if any(map(is_sharded, model.parameters())):
        # Each pass gathers parameters from all ranks, also from one that has no samples left.
        dist.all_reduce(most, dist.ReduceOp.MAX)
    batches = ((np.array(ids[at : at + size], np.int64), "") for at in range(0, int(most), size))
    channels_last = has_channels_last(model)
    for x, y in feeder.fetch(batches):
        logits = logits_of(model(feeder.preprocess(x, channels_last)))
        answers = class_of[logits[: len(y), : len(meanings)].argmax(dim=1)]
        counts.index_add_(0, y * classes + answers, torch.ones_like(y))
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            # A long silence would be taken for a hang.
            journal.write("scoring")
            reported_at = time.monotonic()
    return counts.view(classes, classes)
