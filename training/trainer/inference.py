"""Uses a trained model from its folder, on the CPU."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..formats.arrays import Array
from ..formats.files import FormatError
from ..formats.model import CODE, WEIGHTS, ModelDescription
from ..tasks.base import Labels
from ..tasks.registry import TASKS
from .models import build_model, logits_of
from .preprocess import BatchPreprocessor, ImageLoader
from .weights import read_weights


class Predictor:
    def __init__(self, folder: Path, description: ModelDescription) -> None:
        if description.architecture is None or description.preprocessing is None:
            raise FormatError(
                f"{folder} holds what your own script wrote, so load it with your own code."
            )
        self.preprocessing = description.preprocessing
        self.task = TASKS[description.task]
        labels = Labels(description.classes, description.preprocessing)
        self._objective = self.task.objective(labels, torch.device("cpu"))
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
    def predict(self, samples: Array) -> list[dict[str, Any]]:
        """Return each sample's `label` and `confidence`, and any `probabilities`."""
        outputs = self._model(self._preprocess(torch.tensor(samples)))
        return self._objective.predictions(logits_of(outputs))
