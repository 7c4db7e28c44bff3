"""Uses a trained model from its folder."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..formats.arrays import Array
from ..formats.files import FormatError
from ..formats.model import CODE, WEIGHTS, ModelDescription
from ..formats.tokens import BadRow, NoTemplate
from ..tasks.base import Labels
from ..tasks.registry import TASKS
from .models import build_model, logits_of
from .preprocess import BatchPreprocessor, ImageLoader
from .weights import read_weights

USUAL_ANSWER_TOKENS = 512


def predictor_for(
    folder: Path, description: ModelDescription, max_tokens: int | None = None
) -> Predictor:
    if description.architecture is None or description.preprocessing is None:
        raise FormatError(
            f"{folder} holds what your own script wrote, so load it with your own code."
        )
    if description.preprocessing["kind"] == "text":
        return TextPredictor(folder, description, max_tokens or USUAL_ANSWER_TOKENS)
    return TensorPredictor(folder, description)


class Predictor(ABC):
    def __init__(self, description: ModelDescription) -> None:
        self.preprocessing = description.preprocessing or {}
        self.task = TASKS[description.task]
        labels = Labels(description.classes, self.preprocessing)
        self._objective = self.task.objective(labels, torch.device("cpu"))

    @abstractmethod
    def load(self, given: Any) -> Any:
        """Turn an image file's bytes, or a row of text, into a sample."""

    @abstractmethod
    def predict(self, samples: Any) -> list[dict[str, Any]]:
        """Return each sample's prediction, by the task's columns, and any `probabilities`."""


class TextPredictor(Predictor):
    """A language model answers on a GPU if there is one."""

    def __init__(self, folder: Path, description: ModelDescription, max_tokens: int) -> None:
        from .text.loading import Loader

        super().__init__(description)
        self._max_tokens, has_gpu = max_tokens, self.task.generates and torch.cuda.is_available()
        loader = Loader.for_use(description, "cuda" if has_gpu else "cpu")
        self.model: Any = loader.trained(folder.absolute()).eval()

    def load(self, given: Any) -> Any:
        if not self.task.generates:
            return self.model.encode(given)
        try:
            prompt = self.model.encoder.prompt(given)
        except NoTemplate:
            raise BadRow("it is a conversation, and the model has no chat template") from None
        if len(prompt) >= self.model.context:
            raise BadRow(
                f"it has {len(prompt):,} tokens, and the model takes {self.model.context:,}"
            )
        return prompt

    @torch.no_grad()
    def predict(self, samples: Any) -> list[dict[str, Any]]:
        if self.task.generates:
            return list(self.model.answer(samples, self._max_tokens))
        return self._objective.predictions(self.model(samples))


class TensorPredictor(Predictor):
    def __init__(self, folder: Path, description: ModelDescription) -> None:
        super().__init__(description)
        self.preprocess = BatchPreprocessor(self.preprocessing, torch.device("cpu"))
        self.model = build_model(description.architecture or {}, folder.absolute() / CODE)
        self.model.load_state_dict(read_weights(folder / WEIGHTS))
        self.model.eval()

    def load(self, content: bytes) -> Array:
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
        outputs = self.model(self.preprocess(torch.tensor(samples)))
        return self._objective.predictions(logits_of(outputs))
