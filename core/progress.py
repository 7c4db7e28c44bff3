"""Carries progress events from the stages to the terminal, Prefect and the run's log."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpuflow.core.errors import describe

if TYPE_CHECKING:
    from gpuflow.core.result import RunResult, SweepResult


@dataclass(frozen=True)
class RunBegan:
    # Returns the result as it is when called.
    result: Callable[[], RunResult]


@dataclass(frozen=True)
class SweepEnded:
    result: SweepResult
    # Why machines may still be running.
    doubts: list[str]


@dataclass(frozen=True)
class StageBegan:
    stage: str


@dataclass(frozen=True)
class StageEnded:
    stage: str
    seconds: float
    succeeded: bool


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Output:
    """A line that a program on a node printed."""

    source: str
    text: str


@dataclass(frozen=True)
class Advance:
    """Progress within a stage. Each replaces the one before."""

    # None where the end is not known.
    fraction: float | None
    text: str


@dataclass(frozen=True)
class StepsTaken:
    step: int
    loss: float
    # Spent on all steps so far.
    seconds: float


@dataclass(frozen=True)
class MetricsLogged:
    """The user's program has logged new steps and values, by metric."""

    curves: dict[str, list[tuple[int, float]]]


@dataclass(frozen=True)
class NotFiniteLogged:
    """The set of curves whose last value is NaN or infinite has changed to these."""

    names: list[str]


@dataclass(frozen=True)
class TrainingBegan:
    """The program that trains has been started, maybe not for the first time."""


@dataclass(frozen=True)
class GpusSampled:
    node: str
    # For each: percent busy, and MiB used and in all.
    gpus: list[list[float]]
    # In seconds since 1970.
    at: float


Update = (
    RunBegan
    | SweepEnded
    | StageBegan
    | StageEnded
    | Note
    | Output
    | Advance
    | StepsTaken
    | MetricsLogged
    | NotFiniteLogged
    | TrainingBegan
    | GpusSampled
)


# Updates may arrive from any thread.
Listener = Callable[[Update], None]


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("gpuflow_listeners", default=())


@contextmanager
def listening(listener: Listener, alone: bool = False) -> Iterator[None]:
    """Send progress events to the listener within the block. With `alone`, to nobody else."""
    token = _listeners.set((*(() if alone else _listeners.get()), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def announce(update: Update) -> None:
    for listener in _listeners.get():
        listener(update)


def note(text: str) -> None:
    announce(Note(text))


@contextmanager
def tolerated(consequence: str) -> Iterator[None]:
    """Log an error in the block and go on, for work that must not change how a run ends."""
    try:
        yield
    except Exception as error:
        note(f"{consequence}: {describe(error)}")
