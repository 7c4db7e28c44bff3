"""Uses the job's champion: to start from, and to be scored on this run's held-out samples."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ..formats.booleans import positions_in
from ..formats.events import Journal
from ..formats.files import write_json
from ..formats.model import CODE, WEIGHTS, ModelDescription
from ..formats.shards import Dataset
from ..formats.spec import CHAMPION_SCORES, DATASET, TrainerSpec
from ..tasks.base import Labels
from ..tasks.registry import TASKS
from .all_reduce import process_group
from .batches import Feeder, feeder_for
from .models import build_model, forget_modules, place
from .scoring import answers_of, first_of_all_ranks
from .weights import head_of, read_weights

_Result = TypeVar("_Result")


def main(attempt: Path) -> None:
    """Score the champion, and train nothing."""
    spec = TrainerSpec.load(attempt)
    dataset = Dataset.load((attempt / DATASET).read_bytes())
    with process_group(spec.device, spec.backend) as device:
        scores = score_champion(spec, dataset, device, Journal(attempt), spec.class_counts)
        if dist.get_rank() == 0:
            write_json(attempt / CHAMPION_SCORES, scores)


@torch.no_grad()
def start_from_champion(model: nn.Module, folder: Path, task: str, classes: list[str]) -> str:
    """Load the champion's weights, and say what was done. A class that it lacks starts anew."""
    description = ModelDescription.load(folder)
    if description.architecture is None:
        return "No warm start: the champion is a script's, which the built-in trainer cannot load"
    if description.task != task:
        return "No warm start: the champion was trained for another train.task"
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


def score_champion(
    spec: TrainerSpec,
    dataset: Dataset,
    device: torch.device,
    journal: Journal,
    class_counts: list[int],
) -> dict[str, Any]:
    """Return its classes, totals and answers, or else a problem. It never fails the run."""
    description = ModelDescription.load(Path(spec.champion_dir or ""))
    try:
        model, feeder = _on_all_ranks(lambda: _load(spec, dataset, description, device), device)
        labels = Labels(dataset.classes, spec.preprocessing, class_counts)
        learnt = Labels(description.classes, description.preprocessing or {})
        objective = TASKS[description.task].objective(labels, device, learnt)
        if spec.settings.strategy == "fsdp":
            from .fsdp import shard

            _on_all_ranks(lambda: shard(model, device), device)
        answers = _on_all_ranks(lambda: answers_of(model, feeder, objective, journal), device)
    except _Unfit as problem:
        return {"run_id": description.run_id, "problem": str(problem)}
    totals = objective.totals(answers) | {"answers": first_of_all_ranks(answers.values, feeder)}
    return {"run_id": description.run_id, "classes": objective.classes, **totals}


class _Unfit(Exception):
    pass


def _on_all_ranks(work: Callable[[], _Result], device: torch.device) -> _Result:
    """Do the work on every rank. If one fails, all raise, so that none waits for the others."""
    problem = None
    try:
        result = work()
    except Exception as error:
        problem = str(error) if isinstance(error, _Unfit) else f"{type(error).__name__}: {error}"
    failures = torch.tensor(int(problem is not None), device=device)
    dist.all_reduce(failures)
    if failures:
        raise _Unfit(problem or "it failed on another rank")
    return result


def _load(
    spec: TrainerSpec, dataset: Dataset, description: ModelDescription, device: torch.device
) -> tuple[nn.Module, Feeder]:
    assert description.architecture is not None and description.preprocessing is not None
    if description.task != spec.settings.task:
        raise _Unfit("it was trained for another train.task")
    folder = Path(spec.champion_dir or "")
    dataset, preprocessing = _as_champion_reads(dataset, description.preprocessing)
    # The champion's code has files of the same names as the new model's.
    forget_modules(Path(spec.code_dir))
    sys.dont_write_bytecode = True
    model = build_model(description.architecture, folder / CODE)
    model.load_state_dict(read_weights(folder / WEIGHTS))
    if spec.settings.strategy != "fsdp":
        place(model, description.architecture, device)
    return model, feeder_for(replace(spec, preprocessing=preprocessing), dataset, "test", device)


def _as_champion_reads(
    dataset: Dataset, preprocessing: dict[str, Any]
) -> tuple[Dataset, dict[str, Any]]:
    kind = preprocessing["kind"]
    if kind != dataset.kind:
        raise _Unfit(f"it takes {kind}, and the data is now {dataset.kind}")
    if kind == "arrays":
        source = preprocessing["source"]
        if any(dataset.features[key] != value for key, value in source.items()):
            raise _Unfit(f"it takes {source['dtype']} arrays of shape {source['shape']}")
    if kind != "table":
        return dataset, preprocessing
    columns = list(dataset.features["columns"])
    places = {_identity(each): at for at, each in enumerate(columns)}
    taken = []
    for column in preprocessing["columns"]:
        if (place := places.get(_identity(column))) is None:
            raise _Unfit(f"its column {column['name']} is gone, or has another type")
        # Its own categories, since those of the data may be more by now.
        columns[place] = column
        taken.append(place)
    features = dataset.features | {"columns": columns}
    return replace(dataset, features=features), preprocessing | {"taken": taken}


def _identity(column: dict[str, Any]) -> tuple[str, bool, str | None]:
    return column["name"], "categories" in column, column.get("date_part")
