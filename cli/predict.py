"""`gpuflow predict`."""

from __future__ import annotations

import csv
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuflow.cli.models import find_version
from gpuflow.cli.terminal import JsonOption, StoreOption, print_json
from gpuflow.core.errors import BadInput
from gpuflow.core.job.fields import is_url
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.training import Data
from gpuflow.core.registry.versions import Versions
from gpuflow.core.run.record import find_record
from gpuflow.core.store import Store, keys, open_store
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.model import DESCRIPTION, ModelDescription

_COLUMNS = ("input", "row", "label", "confidence")


def predict(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A job's name, NAME@VERSION, a run, a folder or a URL."
        ),
    ],
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Images, tables or arrays, or folders.")
    ],
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Classify with a trained model. Prints CSV: input, row, label, confidence."""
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
    from gpuflow.training.trainer.inference import Classifier

    classifier = Classifier(folder, description)
    data = Data(**{key: description.job["data"][key] for key in ("missing", "decimal")})
    for location in inputs:
        batches = read_inputs(location, classifier.preprocessing, data, classifier.load_image)
        for names, samples in batches:
            for name, (label, confidence) in zip(names, classifier.classify(samples), strict=True):
                yield dict(zip(_COLUMNS, (*name, label, round(confidence, 6)), strict=True))


@contextmanager
def _model_folder(model: str, store: str | None) -> Iterator[Path]:
    is_folder = is_url(model) or Path(model, DESCRIPTION).exists()
    location = model if is_folder else _locate(model, open_store(store))
    if not is_url(location):
        yield Path(location)
        return
    from gpuflow.data.source import Source

    source = Source(location, "MODEL")
    with tempfile.TemporaryDirectory(prefix="gpuflow-") as folder:
        for file in source.files():
            target = Path(folder, file.path)
            if not target.resolve().is_relative_to(Path(folder).resolve()):
                raise BadInput(f"MODEL: {file.path} lies outside {location}")
            target.parent.mkdir(parents=True, exist_ok=True)
            with source.open(file.path) as stream, target.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        yield Path(folder)


def _locate(model: str, store: Store) -> str:
    # A job's own folder often has the job's name, and is no model.
    if Versions.exist(store, model.partition("@")[0]):
        return store.url(find_version(store, model)[1].folder)
    if record := find_record(store, model):
        if record.model is None:
            raise BadInput(f"MODEL: the run {model} is {record.status}, and has no model")
        # Not the recorded location, since the store may have moved.
        return store.url(keys.of_run(model, keys.MODEL))
    if not Path(model).exists():
        raise BadInput(
            f"MODEL: {model} is neither a folder nor a job or run in {store.location}."
            f"{suggestion(model, store.children(keys.MODELS))}"
        )
    return model
