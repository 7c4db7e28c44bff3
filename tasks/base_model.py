"""Pins a job's hf: model, and gives its nodes what they need to fetch that."""

from __future__ import annotations

import os

from gpuflow.core.job.schema import Job, overridden
from gpuflow.core.progress import note
from gpuflow.core.store import Store
from gpuflow.data.hf_models import BaseModel, find_base_model, stored_base_model
from gpuflow.infra.targets.gpu_memory import with_room_for
from gpuflow.tasks.secrets import HF_TOKEN, resolve_secrets

_ENDPOINT = "HF_ENDPOINT"


def base_model_of(job: Job, store: Store, key: str | None) -> BaseModel:
    """Return the job's model. `key` is its place in the store, if it has come from a folder."""
    if key:
        return stored_base_model(job, store, key)
    return find_base_model(job, resolve_secrets(job).get(HF_TOKEN))


def pinned_to(job: Job, base: BaseModel) -> Job:
    """Return the job with the model's commit, on the targets that have room for the model."""
    counted = f", with {base.parameters:,} parameters" if base.parameters else ""
    note(f"The model is {base.name}{counted}")
    if not job.model.folder:
        job = with_hub_access(overridden(job, {"model.name": base.name}), base.needs_token)
    return with_room_for(job, base.size, base.max_length(job))


def with_hub_access(job: Job, needs_token: bool) -> Job:
    """Return the job with the variables by which its nodes reach the Hub as this machine does."""
    changes, given = {}, {*job.environment.env, *job.environment.secrets}
    # The token goes to the nodes only if they cannot do without it.
    if needs_token and HF_TOKEN not in given:
        changes[f"environment.secrets.{HF_TOKEN}"] = f"env:{HF_TOKEN}"
    if _ENDPOINT in os.environ and _ENDPOINT not in given:
        # A mirror's address may hold its password.
        if "@" in os.environ[_ENDPOINT]:
            changes[f"environment.secrets.{_ENDPOINT}"] = f"env:{_ENDPOINT}"
        else:
            changes[f"environment.env.{_ENDPOINT}"] = os.environ[_ENDPOINT]
    return overridden(job, changes)
