"""Writes a model folder that plain transformers and PEFT load."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ...formats.files import copy_file, write_json
from ...formats.hub import hub_name
from ...formats.model import BASE, WEIGHTS
from ..weights import save_weights
from .models import TextModel

# The weights go to files of about this size, so that no rank ever holds more of them.
_FILE_BYTES = 1 << 30
_WRAPPER, _PEFTS_WRAPPER = "network.", "base_model.model."


def save_model(
    model: TextModel, tensors: Iterator[tuple[str, Tensor]], folder: Path, base_name: str
) -> None:
    """Write the weights or the adapter, with the tokenizer and its template."""
    folder.mkdir(parents=True, exist_ok=True)
    named = ((name.removeprefix(_WRAPPER), each) for name, each in tensors)
    if model.has_adapter:
        _save_adapter(model.adapted, named, folder, base_name)
    else:
        _save_all(model.network, named, folder)
    model.tokenizer.save_pretrained(folder)
    if model.network.can_generate():
        # Not by its own method, which refuses settings that many published models have.
        model.network.generation_config.to_json_file(folder / "generation_config.json")


def add_base(base: Path, folder: Path) -> None:
    """Put a base that is on no Hub beside its adapter, which is of no use without it."""
    (folder / BASE).mkdir(exist_ok=True)
    for file in base.iterdir():
        (copy := folder / BASE / file.name).unlink(missing_ok=True)
        try:
            os.link(file, copy)
        except OSError:
            copy_file(file, copy)


def _save_adapter(
    adapted: Any, tensors: Iterator[tuple[str, Tensor]], folder: Path, base_name: str
) -> None:
    config = adapted.active_peft_config
    is_path = base_name.startswith("/")
    origin = (base_name, None) if is_path else hub_name(base_name)
    config.base_model_name_or_path, config.revision = origin
    state = {_PEFTS_WRAPPER + name: each.cpu() for name, each in tensors}
    adapted.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    # PEFT's model card is a blank form, with a path of the node in it.
    (folder / "README.md").unlink(missing_ok=True)


def _save_all(network: Any, tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    distinct = dict(network.named_parameters()).keys()
    tied = dict(network.named_parameters(remove_duplicate=False)).keys() - distinct
    files: dict[str, str] = {}
    for number, part in enumerate(_in_parts(each for each in tensors if each[0] not in tied), 1):
        save_weights(part, folder / (name := f"model-{number:05}.safetensors"))
        files |= dict.fromkeys(part, name)
        part.clear()
    if number == 1:
        (folder / name).replace(folder / WEIGHTS)
    else:
        write_json(folder / f"{WEIGHTS}.index.json", {"metadata": {}, "weight_map": files})
    # FSDP has put a class of its own in front.
    kind = next(
        each for each in type(network).__mro__ if each.__module__.startswith("transformers")
    )
    network.config.architectures, network.config.dtype = [kind.__name__], "float32"
    network.config.save_pretrained(folder)


def _in_parts(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    part, size = dict[str, Tensor](), 0
    for name, tensor in tensors:
        if part and size + tensor.nbytes > _FILE_BYTES:
            yield part
            part, size = {}, 0
        part[name], size = tensor.cpu(), size + tensor.nbytes
    yield part
