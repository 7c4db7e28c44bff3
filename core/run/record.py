"""Defines the run record, which holds all that another process needs to show or resume a run."""

from __future__ import annotations

import math
import re
import secrets
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from gpuflow.core import clock
from gpuflow.core.errors import BadInput
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.schema import Job
from gpuflow.core.result import ClassScores, RunResult
from gpuflow.core.run.history import History
from gpuflow.core.store import Store, keys
from gpuflow.training.formats.files import dump_versioned
from gpuflow.training.formats.inputs import PinnedInput

FORMAT = 1


class Rental(BaseModel):
    """A stretch of time for which the run held nodes. Times are seconds since 1970."""

    began_at: float
    ended_at: float | None = None
    deadline: float | None
    hourly_cost: float | None
    # The field of `limits` that the deadline comes from.
    bound_by: str | None

    @property
    def seconds(self) -> float:
        end = min(self.ended_at or clock.now(), self.deadline or math.inf)
        return max(0, end - self.began_at)


class DataSummary(BaseModel):
    source: str
    # By split. For the user's own program, its files count as `train`.
    samples: dict[str, int]
    # Known only for those files.
    bytes: int | None = None
    # Each one's training samples, or None in an old record that has no counts.
    classes: dict[str, int | None] = Field(default_factory=dict)

    @property
    def learnt(self) -> list[str]:
        return [name for name, samples in self.classes.items() if samples != 0]


class Mistake(BaseModel):
    label: str
    predicted: str
    confidence: float
    # A file's name, or a row's values.
    sample: str = ""
    # A JPEG or PNG, as a data: URL.
    picture: str | None = None


class Reply(BaseModel):
    answer: str
    finished: bool


class Exchange(BaseModel):
    """A held-out prompt with its answer in the data, and what the models have written for it."""

    prompt: str
    reference: str
    own: Reply
    base: Reply | None = None
    champion: Reply | None = None


class ColumnChange(BaseModel):
    """A column of a table in a few words, beside that of the champion's data."""

    name: str
    own: str
    champions: str | None = None
    has_drifted: bool = False


class Baseline(BaseModel):
    """The champion that a run was judged against."""

    data: DataSummary | None = None
    per_class: list[ClassScores] = Field(default_factory=list)
    # Those that differ, by their dotted names: the champion's value, and the run's.
    settings: dict[str, tuple[Any, Any]] = Field(default_factory=dict)


class RunRecord(RunResult):
    # Fields that a later release adds survive a rewrite by this one.
    model_config = ConfigDict(extra="allow")

    job: dict[str, Any]
    # The key of the pretrained weights in the store.
    pretrained: str | None = None
    inputs: list[PinnedInput] = Field(default_factory=list)
    fingerprint: str | None = None
    # Changes with its code, requirements and recipes.
    code_version: str | None = None
    # The version that was champion when the run began, if the run has a use for its model.
    champion: int | None = None
    # The flow run that has last owned it, and the one that has made it.
    flow_run_id: str | None = None
    began_in: str | None = None
    history: History = Field(default_factory=History)
    data: DataSummary | None = None
    baseline: Baseline | None = None
    columns: list[ColumnChange] = Field(default_factory=list)
    # What of the user's own program has come out as NaN or infinite, each in a few words.
    not_finite: list[str] = Field(default_factory=list)
    mistakes: list[Mistake] = Field(default_factory=list)
    exchanges: list[Exchange] = Field(default_factory=list)
    # For regression: the label and the prediction of some held-out samples.
    scatter: list[tuple[float, float]] = Field(default_factory=list)
    # Which of the job's targets is in use: 0 for `target`, then the fallbacks.
    choice: int = 0
    rentals: list[Rental] = Field(default_factory=list)
    # With data.on_nodes: how many samples of each split each node holds.
    resident_samples: dict[str, dict[str, int]] = Field(default_factory=dict)
    # The number of the last attempt.
    attempts: int = 0
    # It was left to train with no owner, which is then no reason to reap it.
    detached: bool = False
    # The nodes have done all their work, and only the gate is left.
    is_trained: bool = False

    def result(self) -> RunResult:
        known = {name: getattr(self, name) for name in RunResult.model_fields}
        current = {
            "cost": self.cost_so_far(),
            "curves": self.history.all_curves(),
            "restarts": max(self.history.starts - 1, 0),
        }
        return RunResult(**known | current)

    @property
    def paid_seconds(self) -> float:
        """Return how long the run has held nodes."""
        return sum(rental.seconds for rental in self.rentals)

    @property
    def open_rental(self) -> Rental | None:
        return self.rentals[-1] if self.rentals and self.rentals[-1].ended_at is None else None

    @property
    def is_billed(self) -> bool:
        return any(each.hourly_cost != 0 for each in self.rentals)

    def cost_so_far(self) -> float | None:
        if any(rental.hourly_cost is None for rental in self.rentals):
            return None
        return round(sum((r.hourly_cost or 0) * r.seconds for r in self.rentals) / 3600, 4)


def new_run_id(job_name: str) -> str:
    """Return a new run id, in the length and characters that every cloud accepts in a label."""
    return f"{id_prefix(job_name)}{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def id_prefix(job_name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", job_name.lower())[:24].strip("-") + "-"


def new_record(job: Job, rehearsal: bool) -> RunRecord:
    facts = {"name": job.name, "target": job.target.kind, "rehearsal": rehearsal, "job": {}}
    return RunRecord(run_id=new_run_id(job.name), started_at=datetime.now(UTC), **facts)


def save_record(store: Store, record: RunRecord) -> None:
    record.cost = record.cost_so_far()
    store.write(keys.record(record.run_id), dump_versioned(record.model_dump(mode="json"), FORMAT))


def find_record(store: Store, run_id: str) -> RunRecord | None:
    is_id = re.fullmatch(r"[a-z0-9-]+", run_id)
    return store.load(keys.record(run_id), RunRecord, FORMAT, "The run record") if is_id else None


def load_record(store: Store, run_id: str) -> RunRecord:
    if record := find_record(store, run_id):
        return record
    hint = suggestion(run_id, run_ids(store)) or " If its job names a store, pass --store."
    raise BadInput(f"There is no run {run_id} in {store.location}.{hint}")


def require_resumable(record: RunRecord) -> None:
    if record.status not in ("running", "failed", "cancelled"):
        raise BadInput(f"{record.run_id} is {record.status}, so there is nothing to resume")


def run_ids(store: Store) -> list[str]:
    return store.children(keys.RUNS)
