"""How stages tell whoever listens what they are doing: the terminal, Prefect, the run's log."""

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
    """By the user's own program: for each name, new steps and values."""

    curves: dict[str, list[tuple[int, float]]]


@dataclass(frozen=True)
class NotFiniteLogged:
    """These are now all the curves whose last logged value is NaN or infinite."""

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
    """With `alone`, those who have listened so far hear nothing of the block."""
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
    """For work whose failure is reported, and must not change how a run ends."""
    try:
        yield
    except Exception as error:
        note(f"{consequence}: {describe(error)}")
