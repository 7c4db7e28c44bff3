"""Fills in and checks the settings of a job whose model is one of transformers."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from gpuflow.core.job.data import Data
from gpuflow.core.job.training import Model, Train
from gpuflow.training.formats.spec import HF

_ONLY_FOR_HF = "lora", "quantize", "max_length", "packing", "activation_checkpointing"
_NOT_FOR_HF = "augment", "gpu_decode", "compile"
_DEFAULTS: dict[str, Any] = {"epochs": 3, "clip_norm": 1, "precision": "auto"}
_NAMED_DEFAULTS: dict[str, dict[str, Any]] = {
    "optimizer": {"name": "adamw"},
    "lr_schedule": {"name": "cosine", "warmup_steps": 5},
}
_CLASSIFIERS_BATCH = 16


def with_text_defaults(job: dict[str, Any]) -> dict[str, Any]:
    """Return a job's document with the defaults for an hf: model, if it has one."""
    data, model, train = (_fields(job.get(name)) for name in ("data", "model", "train"))
    if data is None or train is None or not str((model or {}).get("name")).startswith(HF):
        return job
    is_labelled = "text" in data or "label" in data
    train = {"task": "classification" if is_labelled else "sft", **_DEFAULTS, **train}
    if train["task"] != "sft":
        train.setdefault("batch_size", _CLASSIFIERS_BATCH)
    for name, usual in _NAMED_DEFAULTS.items():
        given = train.get(name)
        own = {"name": given} if isinstance(given, str) else _fields(given)
        train[name] = given if own is None else usual | own
    return job | {"train": train}


def check_text_settings(data: Data, model: Model, train: Train) -> None:
    """Raise ValueError for settings that need an hf: model, or that one cannot have."""
    changed = train.model_dump(exclude_defaults=True).keys()
    if not model.is_hf:
        needing = [f"train.{name}" for name in _ONLY_FOR_HF if name in changed]
        needing = ["train.task: sft"] if train.kind.generates else needing
        if needing := ["data.text"] if data.text else needing:
            raise ValueError(f"{needing[0]} needs a model of transformers: model.name: hf:ORG/NAME")
        return
    refused = {f"train.{name}": getattr(train, name) for name in _NOT_FOR_HF}
    refused |= {"data.on_nodes": data.on_nodes, "data.labels": data.labels}
    refused |= {"data.features": data.features, "model.pretrained": type(model.pretrained) is str}
    if given := [name for name, value in refused.items() if value]:
        raise ValueError(f"{given[0]} does not apply to an hf: model. Remove it.")
    if train.cuda_graphs and not train.kind.generates:
        raise ValueError("train.cuda_graphs: of hf: models, it applies only to sft. Remove it.")
    if train.kind.generates and (data.label or data.split.time):
        field = "data.label" if data.label else "data.split.time"
        raise ValueError(f"{field} is for classification and regression, and the task is sft")
    if train.quantize and not train.lora:
        raise ValueError("train.quantize: quantized weights cannot be trained. Set train.lora.")
    if train.quantize and train.strategy == "fsdp":
        raise ValueError("train.quantize: fsdp cannot divide quantized weights. Remove either.")


def _fields(section: Any) -> dict[str, Any] | None:
    """Return the fields that a section sets, or None if it is no section."""
    if isinstance(section, BaseModel):
        section = section.model_dump(exclude_unset=True)
    if not isinstance(section := {} if section is None else section, dict):
        return None
    return {name: value for name, value in section.items() if value is not None}
