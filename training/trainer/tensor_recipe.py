"""Builds, feeds and saves the models that take one tensor: of images, arrays or a table's rows."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..formats.booleans import positions_in
from ..formats.files import copy_file
from ..formats.model import CODE, WEIGHTS, ModelDescription
from ..formats.shards import Dataset, Split
from ..formats.spec import HF
from .batches import Feeder, feeder_for
from .examples import describe_sample
from .models import build_model, forget_modules, imported_files, place
from .recipe import Recipe, Unfit
from .weights import head_of, load_pretrained, read_weights, save_weights


class TensorRecipe(Recipe):
    def new_model(self) -> nn.Module:
        spec = self.spec
        model = build_model(spec.architecture, Path(spec.code_dir))
        if dist.get_rank() == 0 and not spec.restored_ranks:
            if spec.pretrained:
                self.note(load_pretrained(model, spec.architecture, Path(spec.pretrained)))
            if spec.champion_dir and spec.starts_from_champion:
                folder, task = Path(spec.champion_dir), spec.settings.task
                self.note(start_from_champion(model, folder, task, self.dataset.classes))
        return model

    def feeder(self, model: nn.Module, split: Split) -> Feeder:
        feeder = feeder_for(self.spec, self.dataset, split, self.device)
        # Held-out images are decoded as in `predict`, so that the scores hold there.
        if split == "train" and self.spec.settings.gpu_decode and self.dataset.kind == "images":
            feeder.decode_jpegs_on_gpu(self.journal.note)
        return feeder

    def describe(self, feeder: Any, row: int) -> dict[str, Any]:
        return describe_sample(feeder, self.dataset, row)

    def save(self, model: nn.Module, tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
        weights = {name: each.cpu() for name, each in tensors if dist.get_rank() == 0}
        if dist.get_rank() == 0:
            save_weights(weights, folder / WEIGHTS)
            for file in imported_files(code := Path(self.spec.code_dir)):
                copy_file(file, folder / CODE / file.relative_to(code))

    def champion(self, description: ModelDescription, folder: Path) -> nn.Module:
        assert description.architecture is not None
        # The champion's code has files of the same names as the new model's.
        forget_modules(Path(self.spec.code_dir))
        sys.dont_write_bytecode = True
        model = build_model(description.architecture, folder / CODE)
        model.load_state_dict(read_weights(folder / WEIGHTS))
        if self.spec.settings.strategy != "fsdp":
            place(model, description.architecture, self.device)
        return model

    def champions_feeder(self, model: nn.Module, description: ModelDescription) -> Feeder:
        dataset, preprocessing = _as_champion_reads(self.dataset, description.preprocessing or {})
        spec = replace(self.spec, preprocessing=preprocessing)
        return feeder_for(spec, dataset, "test", self.device)


@torch.no_grad()
def start_from_champion(model: nn.Module, folder: Path, task: str, classes: list[str]) -> str:
    """Load the champion's weights, and say what was done. A class that it lacks starts anew."""
    description = ModelDescription.load(folder)
    if description.architecture is None:
        return "No warm start: the champion is a script's, which the built-in trainer cannot load"
    if description.task != task:
        return "No warm start: the champion was trained for another train.task"
    if description.architecture.get("name", "").startswith(HF):
        return "No warm start: the champion is an hf: model"
    given, own = read_weights(folder / WEIGHTS), model.state_dict()
    known = positions_in(description.classes, classes)
    for name in head_of(model) if description.classes != classes else ():
        if name in given and given[name].ndim and given[name].shape[1:] == own[name].shape[1:]:
            rows = own[name].clone()
            for row, champions_row in enumerate(known[: len(rows)]):
                if 0 <= champions_row < len(given[name]):
                    rows[row] = given[name][champions_row]
            given[name] = rows
    if unfit := [n for n in own if n not in given or given[n].shape != own[n].shape]:
        return f"No warm start: the champion's weights do not fit this model, such as {unfit[0]}"
    model.load_state_dict({name: given[name] for name in own})
    return f"Started from the champion's weights, of the run {description.run_id}"


def _as_champion_reads(
    dataset: Dataset, preprocessing: dict[str, Any]
) -> tuple[Dataset, dict[str, Any]]:
    kind = preprocessing["kind"]
    if kind == "arrays":
        source = preprocessing["source"]
        if any(dataset.features[key] != value for key, value in source.items()):
            raise Unfit(f"it takes {source['dtype']} arrays of shape {source['shape']}")
    if kind != "table":
        return dataset, preprocessing
    columns = list(dataset.features["columns"])
    places = {_identity(each): at for at, each in enumerate(columns)}
    taken = []
    for column in preprocessing["columns"]:
        if (place := places.get(_identity(column))) is None:
            raise Unfit(f"its column {column['name']} is gone, or has another type")
        # Its own categories, since those of the data may be more by now.
        columns[place] = column
        taken.append(place)
    features = dataset.features | {"columns": columns}
    return replace(dataset, features=features), preprocessing | {"taken": taken}


def _identity(column: dict[str, Any]) -> tuple[str, bool, str | None]:
    return column["name"], "categories" in column, column.get("date_part")
