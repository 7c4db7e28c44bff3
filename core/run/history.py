"""Records what happened in a run and when, as its report and MLflow show it."""

from __future__ import annotations

from statistics import fmean

from pydantic import BaseModel, Field

from gpuflow.core import clock
from gpuflow.core.progress import (
    GpusSampled,
    MetricsLogged,
    NotFiniteLogged,
    StageEnded,
    StepsTaken,
    TrainingBegan,
    Update,
)
from gpuflow.training.formats.curves import MOST_CURVES, Curve, continued

# Their steps are seconds.
GPU_CURVES = "gpu/busy_percent", "gpu/memory_mib"


class Span(BaseModel):
    """A single try at a stage. Times are seconds since 1970."""

    stage: str
    began_at: float
    ended_at: float
    succeeded: bool


class Recovery(BaseModel):
    at: float
    reason: str


class GpuUse(BaseModel):
    """The utilisation and memory of one node's GPUs, taken together."""

    samples: int = 0
    busy_percent: float = 0
    peak_mib: float = 0
    total_mib: float = 0
    # Of the last sample: the mean percent busy, and the MiB of the fullest GPU.
    last: tuple[float, float] = 0, 0


class History(BaseModel):
    """A run's time line and curves.

    Its collections are replaced and never changed, as another thread may be saving them.
    """

    spans: list[Span] = Field(default_factory=list)
    recoveries: list[Recovery] = Field(default_factory=list)
    # How often training has been started.
    starts: int = 0
    # The curves whose last logged value is NaN or infinite.
    not_finite: list[str] = Field(default_factory=list)
    # Steps, and the first rank's mean loss since the point before.
    losses: Curve = Field(default_factory=list)
    # What the user's own program has logged.
    logged: dict[str, Curve] = Field(default_factory=dict)
    gpus: dict[str, GpuUse] = Field(default_factory=dict)
    gpu_curves: dict[str, Curve] = Field(default_factory=dict)
    first_gpu_sample_at: float | None = None
    # Spent on the built-in trainer's steps. Those that a failure undid do not count.
    step_seconds: float = 0

    def hear(self, update: Update) -> None:
        match update:
            case StageEnded(stage, seconds, succeeded):
                now = clock.now()
                span = Span(stage=stage, began_at=now - seconds, ended_at=now, succeeded=succeeded)
                self.spans = [*self.spans, span]
            case TrainingBegan():
                self.starts, self.not_finite = self.starts + 1, []
            case NotFiniteLogged(names):
                self.not_finite = names
            case StepsTaken(step, loss, seconds):
                self.losses, self.step_seconds = continued(self.losses, [(step, loss)]), seconds
            case MetricsLogged(curves):
                logged = self.logged | {
                    name: continued(self.logged.get(name, []), curves[name]) for name in curves
                }
                self.logged = dict(list(logged.items())[:MOST_CURVES])
            case GpusSampled(node, gpus, at) if gpus:
                self._add_gpu_use(node, gpus)
                self._add_gpu_point(at)

    def all_curves(self) -> dict[str, Curve]:
        curves = ({"loss": self.losses} if self.losses else {}) | self.logged | self.gpu_curves
        return {name: curves[name] for name in sorted(curves, key=importance)}

    def _add_gpu_use(self, node: str, gpus: list[list[float]]) -> None:
        so_far = self.gpus.get(node, GpuUse())
        busy, used, total = zip(*gpus, strict=True)
        samples = so_far.samples + 1
        use = GpuUse(
            samples=samples,
            busy_percent=(so_far.busy_percent * so_far.samples + fmean(busy)) / samples,
            peak_mib=max(so_far.peak_mib, *used),
            total_mib=max(total),
            last=(fmean(busy), max(used)),
        )
        self.gpus = self.gpus | {node: use}

    def _add_gpu_point(self, at: float) -> None:
        self.first_gpu_sample_at = self.first_gpu_sample_at or at
        # One node's samples may arrive after another's later ones.
        last = max((curve[-1][0] for curve in self.gpu_curves.values()), default=0)
        second = max(last, round(at - self.first_gpu_sample_at))
        busy, used = zip(*(use.last for use in self.gpus.values()), strict=True)
        self.gpu_curves = {
            name: continued(self.gpu_curves.get(name, []), [(second, value)])
            for name, value in zip(GPU_CURVES, (fmean(busy), max(used)), strict=True)
        }

    def add_recovery(self, reason: str) -> None:
        self.recoveries = [*self.recoveries, Recovery(at=clock.now(), reason=reason)]


def importance(name: str) -> tuple[bool, bool, int]:
    """Return a sort key for curves that puts losses first and GPU figures last."""
    return name in GPU_CURVES, "loss" not in name.lower(), len(name)
