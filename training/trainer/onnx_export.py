"""Exports a classifier or a regression to ONNX, and checks it against the stored model."""

from __future__ import annotations

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from ..formats.files import FormatError, write_json
from ..formats.model import ModelDescription
from .inference import TensorPredictor, TextPredictor, predictor_for
from .models import logits_of

MODEL, PREPROCESSING = "model.onnx", "preprocessing.json"
# For a probability, or for a number in standard deviations of the labels.
_TOLERANCE = 1e-3
# The check has another size than the trace, or a size that was frozen into the graph would pass.
_TRACED_ROWS, _CHECKED_ROWS = 3, 7
_SENTENCE = "The parcel came two days late, but all 14 parts were there and it works well."
_HOW_TO_FEED = {
    "images": "Decode as RGB, upright. Resize the shorter side to the size in `shape` (bilinear, "
    "antialiased) and crop the centre, or follow `fit` if it is there. Pass the pixels, 0 to 255.",
    "arrays": "Pass the arrays as they were in training, with channels first.",
    "table": "Pass one value for each of `columns`, in order: a number as it is, NaN for a missing "
    "one, a category by its place in `categories`, or -1 for a new one. A column with `date_part` "
    "is that part of a date.",
    "text": "Tokenise with the tokenizer here, cut at `max_length`, and pad on the right.",
}


class _Served(nn.Module):
    """The model with the preprocessing that works on tensors, and with outputs that are final."""

    def __init__(self, predictor: Any) -> None:
        super().__init__()
        self._predictor, self.model = predictor, predictor.model

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if attention_mask is None:
            logits = logits_of(self.model(self._predictor.preprocess(x)))
        else:
            logits = self.model.network(input_ids=x, attention_mask=attention_mask).logits
        if target := self._predictor.preprocessing.get("target"):
            value: Tensor = logits[:, 0].double() * target["std"] + target["mean"]
            return value
        return logits.softmax(1)


def export_onnx(folder: Path, description: ModelDescription, into: Path) -> str:
    """Write the model and its description. Return how well its outputs agree, in words."""
    predictor = predictor_for(folder, description)
    preprocessing, output = (
        predictor.preprocessing,
        "probabilities" if description.classes else "value",
    )
    traced, checked = (_samples(predictor, rows) for rows in (_TRACED_ROWS, _CHECKED_ROWS))
    expected = [each.get("probabilities", each["label"]) for each in predictor.predict(checked)]
    if isinstance(predictor, TextPredictor):
        from .text.loading import Loader

        loader = Loader.of(description, torch.device("cpu"), torch.float32)
        predictor.model = loader.merged(folder.absolute())
        predictor.model.tokenizer.save_pretrained(into)
    _write_graph(_Served(predictor).eval(), _inputs(predictor, traced), output, into / MODEL)

    session = onnxruntime.InferenceSession(into / MODEL, providers=["CPUExecutionProvider"])
    given = {name: each.numpy() for name, each in _inputs(predictor, checked).items()}
    (found,) = session.run(None, given)
    difference = np.abs(found - expected).max() / preprocessing.get("target", {}).get("std", 1)
    if not difference <= _TOLERANCE:
        raise FormatError(f"the exported model's outputs differ from its own by {difference:.2g}")
    inputs = {each.name: {"type": each.type, "shape": each.shape} for each in session.get_inputs()}
    about = {"inputs": inputs, "how": _HOW_TO_FEED[preprocessing["kind"]], "output": output}
    write_json(
        into / PREPROCESSING, about | {"classes": description.classes} | _left(preprocessing)
    )
    return f"On made-up samples, its outputs are within {difference:.1g} of the model's"


def _write_graph(served: nn.Module, inputs: dict[str, Tensor], output: str, path: Path) -> None:
    axes = {0: "batch", 1: "tokens"} if len(inputs) > 1 else {0: "batch"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                served,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=[output],
                dynamic_shapes=[axes for _ in inputs],
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FormatError(f"torch cannot turn this model into ONNX: {cause}") from None
    assert program is not None
    program.save(path)


def _left(preprocessing: dict[str, Any]) -> dict[str, Any]:
    """Return what a caller has to know. The statistics are in the graph, and not to be applied."""
    left: dict[str, Any] = {
        key: preprocessing[key] for key in ("fit", "max_length") if key in preprocessing
    }
    if "shape" in preprocessing:
        left["shape"] = preprocessing.get("source", preprocessing)["shape"]
    if "columns" in preprocessing:
        wanted = "name", "categories", "date_part"
        left["columns"] = [
            {k: each[k] for k in wanted if k in each} for each in preprocessing["columns"]
        ]
    return left


def _inputs(predictor: Any, samples: Any) -> dict[str, Tensor]:
    if isinstance(predictor, TensorPredictor):
        return {"input": torch.tensor(samples)}
    return dict(predictor.model.padded(samples))


def _samples(predictor: Any, rows: int) -> Any:
    spec, dice = predictor.preprocessing, np.random.default_rng(rows)
    if spec["kind"] == "text":
        return [predictor.load({"text": _SENTENCE[: 9 * rows - 6 * at]}) for at in range(rows)]
    if spec["kind"] == "table":
        return np.column_stack([_cells(each, rows, dice) for each in spec["columns"]]).astype("f4")
    source = spec.get("source", {"shape": spec["shape"], "dtype": "uint8"})
    shape = rows, *source["shape"]
    if source["dtype"] == "uint8":
        return dice.integers(256, size=shape, dtype=np.uint8)
    per_channel = (-1, *[1] * (len(shape) - 2))
    mean, std = (np.reshape(spec[key][: shape[1]], per_channel) for key in ("mean", "std"))
    return dice.normal(mean, std, shape).astype(np.float32)


def _cells(column: dict[str, Any], rows: int, dice: np.random.Generator) -> Any:
    if "categories" in column:
        return dice.integers(-1, len(column["categories"]), rows)
    return np.where(
        dice.random(rows) < 0.2, np.nan, dice.normal(column["mean"], column["std"], rows)
    )
