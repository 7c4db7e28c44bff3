"""Uses a trained model from its folder, on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from ..formats.arrays import Array
from ..formats.files import FormatError
from ..formats.model import CODE, WEIGHTS, ModelDescription
from .models import build_model, logits_of
from .objectives import Classification, Regression
from .preprocess import BatchPreprocessor, ImageLoader
from .weights import read_weights


class Predictor:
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
    def predict(self, samples: Array) -> Sequence[tuple[str, float] | tuple[float, None]]:
        """Each sample's most likely class with its probability, or else its predicted number."""
        outputs = self._outputs(samples)
        if target := self.preprocessing.get("target"):
            return [(value, None) for value in Regression(target).answers(outputs)[0].tolist()]
        answers, confidence = Classification(len(self._classes), outputs.device).answers(outputs)
        names = [self._classes[answer] for answer in answers.tolist()]
        return list(zip(names, confidence.tolist(), strict=True))

    @torch.no_grad()
    def probabilities(self, samples: Array) -> list[list[float]]:
        """Return each sample's probability of each class."""
        return self._outputs(samples)[:, : len(self._classes)].double().softmax(dim=1).tolist()

    def _outputs(self, samples: Array) -> torch.Tensor:
        return logits_of(self._model(self._preprocess(torch.tensor(samples))))
