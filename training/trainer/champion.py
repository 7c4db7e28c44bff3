"""Scores the job's champion, and a model's untuned base, on this run's held-out samples."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ..formats.events import Journal
from ..formats.files import write_json
from ..formats.model import ModelDescription
from ..formats.shards import Dataset
from ..formats.spec import CHAMPION_SCORES, DATASET, TrainerSpec
from ..tasks.base import Labels
from ..tasks.objective import Objective
from ..tasks.registry import TASKS
from .all_reduce import process_group
from .allocator import free_unused
from .recipe import Recipe, Unfit
from .recipes import recipe_for
from .scoring import answers_of, first_of_all_ranks
from .step import with_precision

_Result = TypeVar("_Result")


def main(attempt: Path) -> None:
    """Score the champion, and train nothing."""
    spec = TrainerSpec.load(attempt)
    dataset = Dataset.load((attempt / DATASET).read_bytes())
    with process_group(spec.device, spec.backend) as device:
        recipe = recipe_for(with_precision(spec, device), dataset, device, Journal(attempt))
        scores = score_champion(recipe, spec.class_counts)
        if dist.get_rank() == 0:
            write_json(attempt / CHAMPION_SCORES, scores)


def score_untuned(recipe: Recipe, objective: Objective) -> dict[str, Any] | None:
    """Return the base model's totals, answers and what it has written, if it can do the task."""
    if (model := recipe.untuned()) is None:
        return None
    _shard_if_asked(model, recipe)
    feeder = recipe.feeder(model, "test")
    answers = answers_of(model, feeder, objective, recipe.journal)
    return objective.totals(answers) | {
        "answers": first_of_all_ranks(answers.values, feeder),
        "written": recipe.write(model, feeder, only_shown=True).answers,
    }


def score_champion(recipe: Recipe, class_counts: list[int]) -> dict[str, Any]:
    """Return its classes, totals and answers, or else a problem. It never fails the run."""
    spec, dataset, device = recipe.spec, recipe.dataset, recipe.device
    description = ModelDescription.load(folder := Path(spec.champion_dir or ""))
    learnt = Labels(description.classes, description.preprocessing or {})
    free_unused()
    try:
        if description.task != spec.settings.task:
            raise Unfit("it was trained for another train.task")
        if (kind := learnt.preprocessing.get("kind")) != dataset.kind:
            raise Unfit(f"it takes {kind}, and the data is now {dataset.kind}")
        model = _on_all_ranks(lambda: recipe.champion(description, folder), device)
        labels = Labels(dataset.classes, spec.preprocessing, class_counts)
        objective = TASKS[description.task].objective(labels, device, learnt)
        _on_all_ranks(lambda: _shard_if_asked(model, recipe), device)
        feeder = _on_all_ranks(lambda: recipe.champions_feeder(model, description), device)
        answers = _on_all_ranks(
            lambda: answers_of(model, feeder, objective, recipe.journal), device
        )
    except Unfit as problem:
        return {"run_id": description.run_id, "problem": str(problem)}
    written = recipe.write(model, feeder)
    totals = objective.totals(answers) | written.totals
    single = {"answers": first_of_all_ranks(answers.values, feeder), "written": written.answers}
    return {"run_id": description.run_id, "classes": objective.classes, **totals, **single}


def _shard_if_asked(model: nn.Module, recipe: Recipe) -> None:
    if recipe.spec.settings.strategy == "fsdp":
        from .fsdp import shard

        shard(model, recipe.device)


def _on_all_ranks(work: Callable[[], _Result], device: torch.device) -> _Result:
    """Do the work on every rank. If one fails, all raise, so that none waits for the others."""
    problem = None
    try:
        result = work()
    except Exception as error:
        problem = str(error) if isinstance(error, Unfit) else f"{type(error).__name__}: {error}"
    failures = torch.tensor(int(problem is not None), device=device)
    dist.all_reduce(failures)
    if failures:
        raise Unfit(problem or "it failed on another rank")
    return result
