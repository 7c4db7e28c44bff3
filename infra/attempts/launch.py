"""Turns a run into the launch document for its runners."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from gpuflow.core.job.rehearsal import REHEARSAL_SECONDS, REHEARSAL_STEPS
from gpuflow.core.job.schema import Job, runs_own_program, uses_transformers
from gpuflow.core.job.shareable import shareable
from gpuflow.core.job.trainer import architecture_for, preprocessing_for, settings_for
from gpuflow.core.registry.gate import champion_for_nodes
from gpuflow.core.registry.judging import needs_scoring
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.core.torch_environment import text_modules
from gpuflow.infra.attempts.shards import bounds_of, shares_of
from gpuflow.training.formats.launch import Launch, Purpose, StoreKeys, UserProgram
from gpuflow.training.formats.model import ModelDescription
from gpuflow.training.formats.shards import SPLITS, Dataset


def next_launch(run: Run, purpose: Purpose, gpus: Mapping[str, int]) -> Launch:
    run.record.attempts += 1
    run.save()
    return launch_for(run, run.record.attempts, purpose, gpus)


def launch_for(run: Run, number: int, purpose: Purpose, gpus: Mapping[str, int]) -> Launch:
    """Describe an attempt for the runners. `gpus` has each node's GPU count, in rank order."""
    job, record = run.job, run.record
    dataset = None if purpose == "check" else run.dataset()
    champion = champion_for_nodes(run) if purpose == "train" else None
    is_champion_scored = champion is not None and needs_scoring(run, champion)
    trainer, description = None, describe_model(run, dataset)
    if dataset and description.architecture and purpose != "prefetch":
        trainer = {
            "settings": asdict(settings_for(job)),
            "architecture": description.architecture,
            "preprocessing": description.preprocessing,
            "bounds": bounds_of(dataset, gpus, record.resident_samples),
            "starts_from_champion": champion is not None and job.train.warm_start,
            "scores_champion": is_champion_scored,
            "shows_samples": not job.data.on_nodes,
            "base_name": job.model.folder or job.model.name,
        }
    # An image may lack transformers, so such a job always has requirements.
    has_ours = uses_transformers(job) and not job.environment.python
    inputs = [] if purpose == "check" else record.inputs
    own_keys = StoreKeys(
        attempt=keys.attempt(run.id, number),
        checkpoints=run.key(keys.CHECKPOINTS),
        model=run.key(keys.MODEL),
        shards=keys.SHARDS,
        dataset=run.key(keys.DATASET),
        code=job.train.workdir and run.key(keys.CODE),
        requirements=run.key(keys.REQUIREMENTS)
        if job.environment.requirements or has_ours
        else None,
        pretrained=record.pretrained,
        champion=champion.folder if champion else None,
        inputs=run.key(keys.INPUTS) if inputs else None,
    )
    save_at, stop_at = run.budget.last_moments()
    return Launch(
        run_id=run.id,
        number=number,
        purpose=purpose,
        keys=own_keys,
        nodes=shares_of(dataset, job.data, gpus, ["test"] if purpose == "score" else SPLITS),
        device=record.device or "cpu",
        backend=record.backend or "gloo",
        env=job.environment.env,
        trainer=trainer,
        program=_program(job) if job.train.runs_on_node else None,
        evaluation=_evaluation(job) if job.evaluate.script else None,
        resume_args=job.train.resume_args,
        starts_from_champion=champion is not None and job.train.warm_start,
        evaluated_champion=champion.run_id if champion and is_champion_scored else None,
        modules=needed_modules(job, dataset),
        description=description.dump().decode(),
        rehearsal=(REHEARSAL_STEPS, REHEARSAL_SECONDS) if record.rehearsal else None,
        stall_seconds=job.limits.stall,
        save_at=save_at,
        stop_at=stop_at,
        token=secrets.token_hex(16),
        keep_seconds=run.keep_seconds,
        shares_hub_cache=job.target.is_this_machine and not job.environment.image,
        inputs=inputs,
        setup=job.environment.setup,
        compiles=job.train.compile,
    )


def describe_model(run: Run, dataset: Dataset | None) -> ModelDescription:
    known = run.id, shareable(run.job), run.record.data_version
    if dataset is None or runs_own_program(run.job):
        return ModelDescription(*known)
    preprocessing = preprocessing_for(run.job, dataset)
    architecture = architecture_for(run.job, dataset, preprocessing)
    return ModelDescription(*known, architecture, dataset.classes, preprocessing)


def _program(job: Job) -> UserProgram:
    own = job.train.model_dump(include={"command", "args", "module", "stop_signal", "metrics"})
    return UserProgram(_in_code(job, job.train.script), scratch=job.train.checkpoint.scratch, **own)


def _evaluation(job: Job) -> UserProgram:
    return UserProgram(_in_code(job, job.evaluate.script), None, job.evaluate.args)


def _in_code(job: Job, script: str | None) -> str | None:
    return script and Path(script).relative_to(job.train.workdir or "").as_posix()


def needed_modules(job: Job, dataset: Dataset | None) -> list[str]:
    """Return the modules that a node must have. Each is also the name of its package."""
    if runs_own_program(job):
        return ["torch"] if job.train.uses_torchrun else []
    if job.model.is_hf:
        return ["numpy", *text_modules(job.train.quantize)]
    images = dataset is not None and dataset.kind == "images"
    # What lies on the nodes is not known before their Python has looked at it.
    vision = images or job.data.on_nodes or job.model.takes_rgb
    vision = vision or "trivial" in job.train.augment
    needed = {"torch": True, "numpy": True, "torchvision": vision, "timm": job.model.is_timm}
    return [module for module, is_needed in needed.items() if is_needed]
