"""Defines what the job's checks, the gate and the report ask of a task.

The controller imports this, so a task imports torch, and numpy, only in the methods that use them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from ..formats.arrays import Array
    from .objective import Objective

# What the ranks have added up over their held-out samples. The keys are the task's own.
Totals = dict[str, Any]
Metrics = Mapping[str, float]


@dataclass(frozen=True)
class Labels:
    """The known facts about some data's labels."""

    classes: list[str]
    # The model's preprocessing, which has the statistics of labels that are numbers.
    preprocessing: dict[str, Any]
    # Each class's training samples, if they have been counted.
    counts: list[int] = field(default_factory=list)
    # The job's train.class_weights.
    weights: str | dict[str, float] | None = None


@dataclass(frozen=True)
class Outcome:
    """How a model has done on the held-out samples."""

    labels: Array
    answers: Array
    metrics: Metrics
    # For a task that generates: the answers of the base model, before it was tuned.
    untuned: Array


class Task(ABC):
    # The names of its scores. The `errors` among them are better when lower, and the rest at 1.
    metrics: tuple[str, ...]
    errors: tuple[str, ...] = ()
    # The score by which models are compared, unless the job names another.
    main_metric: str
    # Whether a label is one of a few names. If not, it is a number.
    has_classes: bool
    # Whether the model writes text. It is then shown beside its base and the champion.
    generates = False
    # The scores that a model must reach unless gate.min sets others, each with what less means.
    floors: ClassVar[Mapping[str, tuple[float, str]]] = {}
    # The fields of `train` for which it has defaults of its own, and its learning rate for SGD.
    train_defaults: ClassVar[Mapping[str, Any]] = {}
    sgd_lr: float
    # The columns of a prediction, with their types in MLflow.
    prediction_columns: ClassVar[Mapping[str, str]]

    @abstractmethod
    def objective(self, labels: Labels, device: Any, model: Labels | None = None) -> Objective:
        """Return the task's torch code. `model` is given for one that has learnt other labels."""

    @abstractmethod
    def metrics_of(self, totals: Totals) -> dict[str, float]: ...

    def class_scores(self, totals: Totals) -> list[dict[str, Any]]:
        """Return each class's precision, recall, f1 and number of samples."""
        return []

    @abstractmethod
    def main_score(self, labels: Array, answers: Array) -> float:
        """Compute the main metric from single answers, so that its noise can be estimated."""

    @abstractmethod
    def margins(
        self, own: Metrics, champion: Metrics, noise: float, samples: int
    ) -> dict[str, float]:
        """Return by how much a model may trail the champion, by metric, the main one first.

        `noise` is how far the main metric may differ by chance, on so many held-out samples.
        """

    def excuses_fall(self, recorded: Metrics, today: Metrics) -> bool:
        """Return whether a model whose main metric has got much worse on new data still works."""
        return False

    @abstractmethod
    def beats_baseline(self, known: Labels, outcome: Outcome) -> tuple[bool, str] | None:
        """Return whether the model beats what takes no training, and say by how much.

        Return None if the held-out samples cannot tell.
        """
