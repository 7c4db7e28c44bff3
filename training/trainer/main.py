"""Runs one rank: restores its state, trains, writes the model and scores it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..formats.events import Journal
from ..formats.files import copy_file, write_json
from ..formats.model import ANSWERS, CODE, EXAMPLES, REPORT, WEIGHTS
from ..formats.shards import Dataset
from ..formats.spec import DATASET, RESTORE, TrainerSpec, is_users_model
from ..tasks.base import Labels
from ..tasks.objective import summed
from ..tasks.registry import TASKS
from .all_reduce import process_group
from .batches import feeder_for
from .champion import score_champion, start_from_champion
from .checkpointing import Checkpointer
from .examples import describe_sample
from .loop import DivergedError, TrainingLoop
from .models import build_model, imported_files, keep_freed_memory, place
from .optimizers import Optimizer
from .scoring import answers_of, first_of_all_ranks
from .state import TrainingState
from .step import automatic_precision
from .strategies import Averaging, Diloco, FlatDdp, OverlappedDdp, Strategy, broadcast
from .validation import Validator
from .weights import load_pretrained, save_weights

# torch's DDP sends gradients in buckets of this size, so with less it has nothing to overlap.
_DDP_BUCKET_BYTES = 25 << 20


def main(attempt: Path) -> None:
    spec = TrainerSpec.load(attempt)
    try:
        with process_group(spec.device, spec.backend) as device:
            train(spec, attempt, device)
    except DivergedError as error:
        raise SystemExit(f"Training diverged: {error}") from None


def train(spec: TrainerSpec, attempt: Path, device: torch.device) -> None:
    settings, rank, journal = spec.settings, dist.get_rank(), Journal(attempt)
    dataset = Dataset.load((attempt / DATASET).read_bytes())
    if settings.precision == "auto":
        settings = replace(settings, precision=automatic_precision(device))
        spec = replace(spec, settings=settings)
        if rank == 0:
            journal.note(f"train.precision is auto, which here is {settings.precision}")

    # Trying cuDNN's kernels once per shape pays, since the shapes do not change.
    torch.backends.cudnn.benchmark = True
    if device.type == "cpu":
        keep_freed_memory()
    else:
        # torch asks that the steps before a capture are not on the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    state = _starting_state(spec, dataset, attempt, device)
    checkpointer = Checkpointer(state, settings, attempt)
    feeder = feeder_for(spec, dataset, "train", device)
    # Only for training. Held-out images are decoded as in `predict`, so that the scores hold there.
    if settings.gpu_decode and dataset.kind == "images":
        feeder.decode_jpegs_on_gpu(journal.note)
    counts = summed(torch.from_numpy(feeder.samples.class_counts()).to(device)).tolist()
    task = TASKS[settings.task]
    labels = Labels(dataset.classes, spec.preprocessing, counts, settings.class_weights)
    objective = task.objective(labels, device)
    validator = None
    if dataset.validation:
        samples = feeder_for(spec, dataset, "validation", device)
        validator = Validator(state, samples, task, objective, settings.early_stop, journal)
    bounds = spec.bounds["train"]
    TrainingLoop(state, settings, feeder, bounds, attempt, checkpointer, objective, validator).run()
    # Scoring is over too soon for that.
    torch.backends.cudnn.benchmark = False
    feeder, output = feeder_for(spec, dataset, "test", device), Path(spec.output_dir)
    answers = answers_of(state.strategy.model, feeder, objective, journal)
    # Ranks meet only afterwards, so uneven shares cannot hang.
    report: dict[str, Any] = objective.totals(answers, in_full=True) | {"class_counts": counts}
    held_out = {
        "labels": first_of_all_ranks(answers.labels, feeder),
        "answers": first_of_all_ranks(answers.values, feeder),
    }
    describe = partial(describe_sample, feeder, dataset)
    examples = objective.examples(answers, describe) if spec.shows_samples else {}
    report["samples_per_second"] = state.tally.samples / state.tally.seconds
    if validator:
        report |= {"validation": state.tally.validations, "best_epoch": validator.best_epoch}
    weights = state.strategy.whole_state()
    if rank == 0:
        save_weights(weights, output / WEIGHTS)
        for file in imported_files(Path(spec.code_dir)):
            copy_file(file, output / CODE / file.relative_to(spec.code_dir))
    checkpointer.wait()
    if spec.scores_champion:
        report["champion"] = score_champion(spec, dataset, device, journal, counts)
        held_out["champion"] = report["champion"].pop("answers", [])
    if rank == 0:
        # Labels that are numbers are data, which may have to stay on its nodes.
        if spec.shows_samples or task.has_classes:
            write_json(output / ANSWERS, held_out)
        write_json(output / EXAMPLES, examples)
        write_json(output / REPORT, report)


def _starting_state(
    spec: TrainerSpec, dataset: Dataset, attempt: Path, device: torch.device
) -> TrainingState:
    settings, rank = spec.settings, dist.get_rank()
    torch.manual_seed(settings.seed)
    model = build_model(spec.architecture, Path(spec.code_dir))
    if rank == 0 and not spec.restored_ranks:
        if spec.pretrained:
            done = load_pretrained(model, spec.architecture, Path(spec.pretrained))
            Journal(attempt).write("note", text=done)
        if spec.champion_dir and spec.starts_from_champion:
            done = start_from_champion(
                model, Path(spec.champion_dir), settings.task, dataset.classes
            )
            Journal(attempt).write("note", text=done)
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
    broadcast([*model.parameters(), *model.buffers()])
    if spec.settings.strategy == "average":
        return Averaging(model, spec.settings.sync_every)
    if spec.settings.strategy == "diloco":
        return Diloco(model, spec.settings.sync_every, spec.settings.outer)
    if dist.get_world_size() == 1:
        return Strategy(model)
    gradients = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    if device.type == "cuda" and gradients > _DDP_BUCKET_BYTES:
        return OverlappedDdp(model, may_skip_layers=is_users_model(spec.architecture["name"]))
    return FlatDdp(model)
