"""Predicts with a trained model, for `gpuflow predict` and for Python programs."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gpuflow.cli.download import model_folder
from gpuflow.core.errors import BadInput
from gpuflow.core.job.data import Data
from gpuflow.core.job.document import with_overrides
from gpuflow.core.job.problems import explain
from gpuflow.core.progress import Note, Update, listening, note
from gpuflow.core.torch_environment import TORCH, make_importable, text_modules
from gpuflow.training.formats.model import BASE, REPORT, ModelDescription
from gpuflow.training.tasks.classification import positive_class

Location = str | os.PathLike[str]

_OWN_KEYS = "input", "row", "label", "confidence", "probabilities"
_OWN_KEYS_OF_ANSWERS = "input", "row", "answer", "finished"
_FROM_TRAINING = "missing", "decimal", "encoding", "day_first"


def predict(
    model: Location,
    inputs: Location | Sequence[Location],
    *,
    store: str | None = None,
    probabilities: bool = False,
    threshold: float | None = None,
    keep: str | Sequence[str] = (),
    max_tokens: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Return what `gpuflow predict --json` has in `predictions`. Its warnings become Python's."""
    said: list[str] = []

    def hear(update: Update) -> None:
        if isinstance(update, Note) and update.text.startswith("Warning: "):
            said.append(update.text.removeprefix("Warning: "))

    places = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    kept = [keep] if isinstance(keep, str) else keep
    with listening(hear):
        found = list(
            predictions(
                os.fspath(model),
                [os.fspath(each) for each in places],
                store=store,
                probabilities=probabilities,
                threshold=threshold,
                keep=kept,
                max_tokens=max_tokens,
                overrides=overrides or {},
            )
        )
    for text in said:
        warnings.warn(text, stacklevel=2)
    return found


def predictions(
    model: str,
    inputs: Sequence[str],
    *,
    store: str | None,
    probabilities: bool,
    threshold: float | None,
    keep: Sequence[str],
    overrides: Mapping[str, Any],
    max_tokens: int | None = None,
    skipped: list[str] | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield the predictions. Unreadable files go into `skipped` if given, or else raise."""
    with model_folder(model, store) as folder:
        description = ModelDescription.load(folder)
        if description.preprocessing:
            _check_options(description, probabilities, threshold, keep, max_tokens)
        import_libraries(description, folder)
        from gpuflow.data.prediction_inputs import read_inputs
        from gpuflow.training.trainer.inference import predictor_for

        predictor, classes = predictor_for(folder, description, max_tokens), description.classes
        data = _how_to_read(description.job["data"], overrides)
        positive = _positive_class(folder, classes) if threshold is not None else 0
        batches = (
            batch
            for location in inputs
            for batch in read_inputs(
                location, predictor.preprocessing, data, predictor.load, skipped, keep
            )
        )
        done = 0
        for names, samples in batches:
            done += len(names)
            for (file, row, *cells), answer in zip(names, predictor.predict(samples), strict=True):
                if by_class := answer.get("probabilities"):
                    answer = _answer(by_class, classes, positive, threshold, probabilities)
                yield {"input": file, "row": row, **dict(zip(keep, cells, strict=True)), **answer}
    if not done:
        raise BadInput("INPUT: there is nothing left to predict for")


def import_libraries(description: ModelDescription, folder: Path, more: Sequence[str] = ()) -> None:
    """Make what the model needs importable, and fetch an adapter's base from the Hub."""
    architecture = description.architecture or {}
    if "lora" not in architecture:
        make_importable([*TORCH, *more])
        return
    make_importable([*text_modules(architecture["quantize"]), *more])
    from transformers.utils import is_torch_available

    from gpuflow.data.hf_models import fetch_weights

    if not is_torch_available():
        raise BadInput(
            "This process has loaded transformers without torch. Predict in a new process, or "
            "install gpuflow[llm]."
        )
    if architecture["lora"] and not (folder / BASE).is_dir():
        fetch_weights(architecture["name"])


def _answer(
    row: list[float], classes: list[str], positive: int, threshold: float | None, shows_all: bool
) -> dict[str, Any]:
    if threshold is None:
        chosen = row.index(max(row))
    else:
        chosen = positive if row[positive] >= threshold else 1 - positive
    answer: dict[str, Any] = {"label": classes[chosen], "confidence": round(row[chosen], 6)}
    if shows_all:
        answer["probabilities"] = {n: float(f"{p:.7g}") for n, p in zip(classes, row, strict=True)}
    return answer


def _check_options(
    description: ModelDescription,
    probabilities: bool,
    threshold: float | None,
    keep: Sequence[str],
    max_tokens: int | None,
) -> None:
    classes, preprocessing = len(description.classes), description.preprocessing or {}
    generates = preprocessing.get("generates")
    if max_tokens is not None and not generates:
        raise BadInput("--max-tokens: it is for a language model, and this model writes no text")
    if max_tokens is not None and max_tokens < 1:
        raise BadInput(f"--max-tokens: should be at least 1, not {max_tokens}")
    if probabilities and not classes:
        raise BadInput("--probabilities: this model has no classes")
    if threshold is not None and classes != 2:
        raise BadInput(f"--threshold: it is for two classes, and this model has {classes}")
    if threshold is not None and not 0 <= threshold <= 1:
        raise BadInput(f"--threshold: should be a probability from 0 to 1, not {threshold:g}")
    if keep and preprocessing["kind"] not in ("table", "text"):
        raise BadInput("--keep: it names a table's column, and this model takes no tables")
    if taken := [n for n in keep if n in (_OWN_KEYS_OF_ANSWERS if generates else _OWN_KEYS)]:
        raise BadInput(f"--keep {taken[0]}: the output has a column of that name. Rename yours.")


def _positive_class(folder: Path, classes: list[str]) -> int:
    report = json.loads((folder / REPORT).read_bytes()) if (folder / REPORT).exists() else {}
    positive = positive_class(classes, report.get("class_counts")) or 0
    note(f"The threshold is for the probability of {classes[positive]}")
    return positive


def _how_to_read(trained_with: dict[str, Any], overrides: Mapping[str, Any]) -> Data:
    known = [f"data.{name}" for name in (*_FROM_TRAINING, "sheet")]
    if unknown := overrides.keys() - known:
        raise BadInput(f"--set {min(unknown)}: predict takes only {', '.join(known)}")
    document = {name: trained_with.get(name) for name in _FROM_TRAINING}
    try:
        return Data(**with_overrides({"data": document}, overrides)["data"])
    except ValidationError as error:
        raise BadInput(explain(error, Data, "--set")) from None
