"""Runs one rank: restores its state, trains, writes the model and scores it."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..formats.events import Journal
from ..formats.files import write_json
from ..formats.model import ANSWERS, EXAMPLES, REPORT
from ..formats.shards import SPLITS, Dataset
from ..formats.spec import DATASET, HF, RESTORE, TrainerSpec, is_users_model
from ..tasks.base import Labels
from ..tasks.objective import Objective, summed
from ..tasks.registry import TASKS
from .all_reduce import process_group
from .allocator import keep_freed_memory, return_freed_memory
from .champion import score_champion, score_untuned
from .checkpointing import Checkpointer
from .loop import DivergedError, TrainingLoop
from .models import changing_tensors, has_adapter, place
from .optimizers import Optimizer
from .recipe import Recipe
from .recipes import recipe_for
from .scoring import answers_of, first_of_all_ranks
from .state import TrainingState
from .step import with_precision
from .strategies import Averaging, Diloco, FlatDdp, OverlappedDdp, Strategy, broadcast
from .validation import Validator

# torch's DDP sends gradients in buckets of this size, so with less it has nothing to overlap.
_DDP_BUCKET_BYTES = 25 << 20


def main(attempt: Path) -> None:
    spec = TrainerSpec.load(attempt)
    try:
        with process_group(spec.device, spec.backend) as device:
            train(spec, attempt, device)
    except DivergedError as error:
        raise SystemExit(f"Training diverged: {error}") from None


def train(given: TrainerSpec, attempt: Path, device: torch.device) -> None:
    dataset, spec = Dataset.load((attempt / DATASET).read_bytes()), with_precision(given, device)
    recipe = recipe_for(spec, dataset, device, Journal(attempt))
    if given.settings.precision == "auto":
        recipe.note(f"train.precision is auto, which here is {spec.settings.precision}")

    # Trying cuDNN's kernels once per shape pays, since the shapes do not change.
    torch.backends.cudnn.benchmark = True
    if spec.settings.strategy == "fsdp":
        return_freed_memory()
    elif device.type == "cpu":
        keep_freed_memory()
    if device.type == "cuda":
        # torch asks that the steps before a capture are not on the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    # The trained model is gone once this returns, so that the others find room.
    objective, report, held_out, examples = _train_and_score(recipe, attempt)

    others = {"base": score_untuned(recipe, objective)}
    if spec.scores_champion:
        others["champion"] = score_champion(recipe, report["class_counts"])
    for name, scores in others.items():
        if scores:
            held_out[name] = scores.pop("answers", [])
            examples[f"written_by_{name}"] = scores.pop("written", [])
            report[name] = scores
    if dist.get_rank() == 0:
        output = Path(spec.output_dir)
        # Labels that are numbers are data, which may have to stay on its nodes.
        if spec.shows_samples or TASKS[spec.settings.task].has_classes:
            write_json(output / ANSWERS, held_out)
        write_json(output / EXAMPLES, examples)
        write_json(output / REPORT, report)


def _train_and_score(
    recipe: Recipe, attempt: Path
) -> tuple[Objective, dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Train and save the model. Return its objective, report, held-out answers and examples."""
    spec, dataset, device, journal = recipe.spec, recipe.dataset, recipe.device, recipe.journal
    settings, task = spec.settings, TASKS[spec.settings.task]
    state = _starting_state(recipe, attempt)
    model, checkpointer = state.strategy.model, Checkpointer(state, settings, attempt)
    feeder = recipe.feeder(model, "train")
    counts = summed(torch.from_numpy(feeder.samples.class_counts()).to(device)).tolist()
    labels = Labels(dataset.classes, spec.preprocessing, counts, settings.class_weights)
    objective = task.objective(labels, device)
    validator = None
    if dataset.validation:
        samples = recipe.feeder(model, "validation")
        validator = Validator(state, samples, task, objective, settings.early_stop, journal)
    bounds = spec.bounds["train"]
    TrainingLoop(state, settings, feeder, bounds, attempt, checkpointer, objective, validator).run()

    # Scoring is over too soon for that.
    torch.backends.cudnn.benchmark = False
    feeder = recipe.feeder(model, "test")
    answers = answers_of(model, feeder, objective, journal)
    # Ranks meet only afterwards, so uneven shares cannot hang.
    report: dict[str, Any] = objective.totals(answers, in_full=True) | {"class_counts": counts}
    report["split_sizes"] = {split: dataset.samples(split) for split in SPLITS}
    held_out = {
        "labels": first_of_all_ranks(answers.labels, feeder),
        "answers": first_of_all_ranks(answers.values, feeder),
    }
    describe = partial(recipe.describe, feeder)
    examples = objective.examples(answers, describe) if spec.shows_samples else {}
    written = recipe.write(model, feeder)
    report |= written.totals | {"samples_per_second": state.tally.samples / state.tally.seconds}
    if written.answers:
        examples["written"] = written.answers
    if state.tally.tokens:
        report["tokens_per_second"] = state.tally.tokens / state.tally.seconds
    if validator:
        report |= {"validation": state.tally.validations, "best_epoch": validator.best_epoch}
    recipe.save(model, state.strategy.whole_tensors(), Path(spec.output_dir))
    checkpointer.wait()
    return objective, report, held_out, examples


def _starting_state(recipe: Recipe, attempt: Path) -> TrainingState:
    spec, dataset, device = recipe.spec, recipe.dataset, recipe.device
    settings, rank = spec.settings, dist.get_rank()
    torch.manual_seed(settings.seed)
    model = recipe.new_model()
    # From here on ranks draw apart, for dropout and augmentation.
    torch.manual_seed(settings.seed + 1 + rank)
    strategy = _strategy(model, spec, device)
    if settings.compile:
        strategy.forward = torch.compile(strategy.forward)
    state = TrainingState(strategy, Optimizer(model, settings), device, dataset.layout)
    if spec.restored_ranks:
        state.restore(attempt / RESTORE, spec.restored_ranks)
        Journal(attempt).write("resumed", rank=rank)
    return state


def _strategy(model: nn.Module, spec: TrainerSpec, device: torch.device) -> Strategy:
    """Return the job's strategy, with the model on the device and holding rank 0's weights."""
    if spec.settings.strategy == "fsdp":
        # Not at the top, since it imports torch's compiler.
        from .fsdp import Fsdp

        return Fsdp(model, device)
    place(model, spec.architecture, device)
    broadcast(changing_tensors(model))
    if spec.settings.strategy == "average":
        return Averaging(model, spec.settings.sync_every)
    if spec.settings.strategy == "diloco":
        return Diloco(model, spec.settings.sync_every, spec.settings.outer)
    if dist.get_world_size() == 1:
        return Strategy(model)
    gradients = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    # torch's DDP would first send the frozen weights too.
    if device.type == "cuda" and gradients > _DDP_BUCKET_BYTES and not has_adapter(model):
        name = spec.architecture["name"]
        return OverlappedDdp(model, may_skip_layers=is_users_model(name) or name.startswith(HF))
    return FlatDdp(model)
