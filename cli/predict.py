"""`gpuflow predict`."""

from __future__ import annotations

import csv
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from gpuflow.cli.download import ModelArgument, copy_model, locate_model
from gpuflow.cli.terminal import JsonOption, SetOption, StoreOption, print_json, tell
from gpuflow.core.errors import BadInput
from gpuflow.core.job.data import Data
from gpuflow.core.job.document import parse_assignments, with_overrides
from gpuflow.core.job.fields import is_url
from gpuflow.core.job.problems import explain
from gpuflow.core.progress import Note, Update, listening
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.model import ModelDescription

_COLUMNS = ("input", "row", "label", "confidence")
_FROM_TRAINING = "missing", "decimal", "encoding", "day_first"
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# A number, or a bare sign.
_HARMLESS = re.compile(r"[-+]+|[-+](\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


def predict(
    model: ModelArgument,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Images, tables or arrays, or folders.")
    ],
    store: StoreOption = None,
    as_json: JsonOption = False,
    skip_unreadable: Annotated[
        bool, typer.Option("--skip-unreadable", help="Name such files, and go on.")
    ] = False,
    assignments: SetOption = None,
) -> None:
    """Predict with a trained model. Prints CSV: input, row, label, confidence."""
    skipped: list[str] | None = [] if skip_unreadable else None
    overrides = parse_assignments(assignments or [])
    try:
        with _model_folder(model, store) as folder, listening(_tell_notes):
            predictions = _predictions(folder, inputs, overrides, skipped)
            if as_json:
                found = {"predictions": list(predictions)}
                print_json(found if skipped is None else found | {"skipped": skipped})
                return
            writer = csv.writer(sys.stdout, lineterminator="\n")
            for number, prediction in enumerate(predictions):
                if not number:
                    writer.writerow(_COLUMNS)
                writer.writerow(map(_inert, prediction.values()))
    except FormatError as error:
        raise BadInput(str(error)) from None


def _predictions(
    folder: Path, inputs: list[str], overrides: dict[str, Any], skipped: list[str] | None
) -> Iterator[dict[str, Any]]:
    description = ModelDescription.load(folder)
    data = _how_to_read(description.job["data"], overrides)
    from gpuflow.data.inputs import read_inputs
    from gpuflow.training.trainer.inference import Predictor

    predictor, done = Predictor(folder, description), 0
    for location in inputs:
        batches = read_inputs(
            location, predictor.preprocessing, data, predictor.load_image, skipped
        )
        for names, samples in batches:
            done += len(names)
            for name, (label, confidence) in zip(names, predictor.predict(samples), strict=True):
                values = *name, label, confidence and round(confidence, 6)
                yield dict(zip(_COLUMNS, values, strict=True))
    if not done:
        raise BadInput("INPUT: there is nothing left to predict for")


def _how_to_read(trained_with: dict[str, Any], overrides: dict[str, Any]) -> Data:
    known = [f"data.{name}" for name in (*_FROM_TRAINING, "sheet")]
    if unknown := overrides.keys() - known:
        raise BadInput(f"--set {min(unknown)}: predict takes only {', '.join(known)}")
    document = {name: trained_with.get(name) for name in _FROM_TRAINING}
    try:
        return Data(**with_overrides({"data": document}, overrides)["data"])
    except ValidationError as error:
        raise BadInput(explain(error, Data, "--set")) from None


def _inert(value: Any) -> Any:
    """Text that a spreadsheet or a terminal would run stays text there."""
    if not isinstance(value, str):
        return value
    text = _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", value)
    is_formula = text.lstrip().startswith(tuple("=+-@")) and not _HARMLESS.fullmatch(text)
    return "'" * is_formula + text


def _tell_notes(update: Update) -> None:
    if isinstance(update, Note):
        tell(update.text)


@contextmanager
def _model_folder(model: str, store: str | None) -> Iterator[Path]:
    if not is_url(location := locate_model(model, store)):
        yield Path(location)
        return
    with tempfile.TemporaryDirectory(prefix="gpuflow-") as folder:
        copy_model(location, Path(folder))
        yield Path(folder)
