"""Defines a run's result, as users see it."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

Status = Literal["running", "completed", "skipped", "rejected", "failed", "cancelled"]


class ClassScores(BaseModel):
    name: str
    precision: float
    recall: float
    f1: float
    samples: int


class NodeSummary(BaseModel):
    name: str
    address: str
    gpus: list[str] = Field(default_factory=list)
    cloud_id: str | None = None
    public_address: str | None = None


class Check(BaseModel):
    passed: bool
    text: str


class Verdict(BaseModel):
    passed: bool
    checks: list[Check] = Field(default_factory=list)
    # The version that was champion, and whether its metrics are from this run's held-out data.
    champion: int | None = None
    champion_metrics: dict[str, float] = Field(default_factory=dict)
    same_data: bool = False
    # What fails no check, and is still a reason for doubt.
    warnings: list[str] = Field(default_factory=list)
    # Why a model that is not rejected waits for a person.
    held: Literal["approval", "pin", "drift", "incomparable"] | None = None
    # What has changed in the data beyond chance, or why the models cannot be compared.
    doubts: list[str] = Field(default_factory=list)


class RunResult(BaseModel):
    """The result that `train` returns and `gpuflow run --json` prints."""

    run_id: str
    name: str
    status: Status = "running"
    error: str | None = None
    rehearsal: bool = False
    started_at: datetime
    finished_at: datetime | None = None
    target: str
    zone: str | None = None
    # A managed job's id, and its pages in the platform's console by their titles.
    job_id: str | None = None
    links: dict[str, str] = Field(default_factory=dict)
    nodes: list[NodeSummary] = Field(default_factory=list)
    device: str | None = None
    backend: str | None = None
    torn_down: bool = False
    # The warm cluster that it has had, and until when it has left that idle.
    cluster: str | None = None
    warm_until: datetime | None = None
    recoveries: int = 0
    # How often training was started again, for whatever reason.
    restarts: int = 0
    cost: float | None = None
    data_version: str | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    # For sft: the scores of the untuned base on the same held-out rows.
    base_metrics: dict[str, float] = Field(default_factory=dict)
    # With a validation part: the scores on it of the weights that the model has.
    validation: dict[str, float] = Field(default_factory=dict)
    per_class: list[ClassScores] = Field(default_factory=list)
    confusion: list[list[int]] | None = None
    # With train.early_stop: the epoch whose weights the model has.
    best_epoch: int | None = None
    model: str | None = None
    version: int | None = None
    verdict: Verdict | None = None
    # For a skipped run: the run that it would have repeated.
    same_as: str | None = None
    # For a trial: the id of its sweep.
    sweep: str | None = None
    report: str | None = None
    mlflow_run_id: str | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    training_share: float | None = None
    stages: dict[str, float] = Field(default_factory=dict)
    curves: dict[str, list[tuple[int, float]]] = Field(default_factory=dict)


class SweepResult(BaseModel):
    """The result that `gpuflow sweep --json` prints."""

    sweep_id: str
    runs: list[RunResult]
    # The grid's values for each trial that has no run.
    not_started: list[dict[str, Any]]
    best: str | None = None
    cost: float | None
    report: str | None = None
    summary: str
