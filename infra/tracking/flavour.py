"""Makes a copy of a model folder an MLflow model, with the pyfunc flavour and a signature."""

from __future__ import annotations

import shutil
from importlib.metadata import requires
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType

from gpuflow.core.home import scratch_folder
from gpuflow.core.torch_environment import TORCH, requirements_of, text_modules
from gpuflow.training.tasks.base import Task

# Stored in every model, so this name may never change.
_LOADER = "gpuflow.cli.pyfunc"
# What the loader imports goes with the model, so that loading it needs no gpuflow.
_FOLDERS = "cli", "core", "data", "training"
# Not MLflow's usual `code`, which in a model folder is the user's.
_CODE = "loader"
_FOR_RUNS_ONLY = "asyncssh", "prefect", "uv"


def add_flavour(
    folder: Path, task: Task, preprocessing: dict[str, Any], architecture: dict[str, Any]
) -> None:
    outputs = Schema([ColSpec(kind, name) for name, kind in task.prediction_columns.items()])
    needs = [each for each in requires("gpuflow") or () if "extra ==" not in each]
    is_text = preprocessing["kind"] == "text"
    needs += requirements_of(text_modules(architecture["quantize"]) if is_text else TORCH)
    with scratch_folder() as scratch:
        mlflow.pyfunc.save_model(
            scratch / "model",
            loader_module=_LOADER,
            signature=ModelSignature(_inputs(task, preprocessing), outputs),
            pip_requirements=[each for each in needs if not each.startswith(_FOR_RUNS_ONLY)],
        )
        shutil.copytree(scratch / "model", folder, dirs_exist_ok=True)
    for name in _FOLDERS:
        shutil.copytree(
            Path(__file__).parents[2] / name,
            folder / _CODE / "gpuflow" / name,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    model = Model.load(folder)
    model.flavors[mlflow.pyfunc.FLAVOR_NAME]["code"] = _CODE
    model.save(folder / "MLmodel")


def _inputs(task: Task, preprocessing: dict[str, Any]) -> Schema:
    if preprocessing["kind"] == "text":
        name = "prompt" if task.generates else preprocessing["column"] or "text"
        return Schema([ColSpec("string", name)])
    if preprocessing["kind"] == "table":
        # As `double`, MLflow would refuse a column that pandas has read as whole numbers.
        names = dict.fromkeys(each["name"] for each in preprocessing["columns"])
        return Schema([ColSpec(AnyType(), name) for name in names])
    if preprocessing["kind"] == "images":
        return Schema([ColSpec("binary", "image")])
    source = preprocessing["source"]
    return Schema([TensorSpec(np.dtype(source["dtype"]), (-1, *source["shape"]))])
