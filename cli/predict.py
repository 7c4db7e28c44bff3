"""`gpuflow predict`."""

from __future__ import annotations

import csv
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuflow.cli.download import ModelArgument, copy_model, locate_model
from gpuflow.cli.terminal import JsonOption, StoreOption, print_json
from gpuflow.core.errors import BadInput
from gpuflow.core.job.data import Data
from gpuflow.core.job.fields import is_url
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.model import ModelDescription

_COLUMNS = ("input", "row", "label", "confidence")


def predict(
    model: ModelArgument,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Images, tables or arrays, or folders.")
    ],
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Predict with a trained model. Prints CSV: input, row, label, confidence."""
    try:
        with _model_folder(model, store) as folder:
            predictions = _predictions(folder, inputs)
            if as_json:
                print_json({"predictions": list(predictions)})
                return
            writer = csv.DictWriter(sys.stdout, _COLUMNS, lineterminator="\n")
            for number, prediction in enumerate(predictions):
                if not number:
                    writer.writeheader()
                writer.writerow(prediction)
    except FormatError as error:
        raise BadInput(str(error)) from None


def _predictions(folder: Path, inputs: list[str]) -> Iterator[dict[str, Any]]:
    description = ModelDescription.load(folder)
    from gpuflow.data.inputs import read_inputs
    from gpuflow.training.trainer.inference import Predictor

    predictor = Predictor(folder, description)
    data = Data(**{key: description.job["data"].get(key) for key in ("missing", "decimal")})
    for location in inputs:
        batches = read_inputs(location, predictor.preprocessing, data, predictor.load_image)
        for names, samples in batches:
            for name, (label, confidence) in zip(names, predictor.predict(samples), strict=True):
                yield dict(
                    zip(_COLUMNS, (*name, label, confidence and round(confidence, 6)), strict=True)
                )


@contextmanager
def _model_folder(model: str, store: str | None) -> Iterator[Path]:
    if not is_url(location := locate_model(model, store)):
        yield Path(location)
        return
    with tempfile.TemporaryDirectory(prefix="gpuflow-") as folder:
        copy_model(location, Path(folder))
        yield Path(folder)
