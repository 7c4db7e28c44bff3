"""Implements `gpuflow export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from gpuflow.cli.download import FolderArgument, ModelArgument, filling, model_folder
from gpuflow.cli.prediction import import_libraries
from gpuflow.cli.terminal import StoreOption, telling_notes
from gpuflow.core.errors import BadInput
from gpuflow.core.torch_environment import ONNX
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.model import ModelDescription


def export(
    model: ModelArgument,
    folder: FolderArgument,
    kind: Annotated[
        Literal["merged", "onnx"] | None,
        typer.Option("--format", help="Default: merged for a language model, and else onnx."),
    ] = None,
    store: StoreOption = None,
) -> None:
    """Export a model for serving, and check its outputs against the stored model's."""
    with telling_notes(), model_folder(model, store) as stored:
        description = ModelDescription.load(stored)
        if (preprocessing := description.preprocessing) is None:
            raise BadInput(f"MODEL: {model} is what your own script wrote, so export it with that")
        kind = kind or ("merged" if preprocessing.get("generates") else "onnx")
        if kind == "merged" and preprocessing["kind"] != "text":
            raise BadInput("--format merged is for hf: models. Use --format onnx.")
        if kind == "onnx" and preprocessing.get("generates"):
            raise BadInput("--format onnx is for classifiers and regressions. Use --format merged.")
        with filling(folder.expanduser(), last=_LAST[kind]) as scratch:
            import_libraries(description, stored, ONNX if kind == "onnx" else ())
            try:
                agreement = _write(kind, stored, description, scratch)
            except FormatError as error:
                raise BadInput(f"Nothing was exported: {error}") from None
    print(f"Exported to {folder}. {agreement}")


# Without this file, a folder does not pass for a model.
_LAST = {"merged": "config.json", "onnx": "model.onnx"}


def _write(kind: str, stored: Path, description: ModelDescription, into: Path) -> str:
    if kind == "merged":
        from gpuflow.training.trainer.text.merging import export_merged

        return export_merged(stored, description, into)
    from gpuflow.training.trainer.onnx_export import export_onnx

    return export_onnx(stored, description, into)
