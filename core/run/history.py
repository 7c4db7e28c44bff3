"""What happened in a run and when, as its report and MLflow show it."""

from __future__ import annotations

import time
from itertools import groupby
from statistics import fmean

from pydantic import BaseModel, Field

from gpuflow.core.progress import GpusSampled, StageEnded, StepsTaken, Update

_CURVE_POINTS = 300


class Span(BaseModel):
    """One try at a stage. Times are seconds since 1970."""

    stage: str
    began_at: float
    ended_at: float
    succeeded: bool


class Recovery(BaseModel):
    at: float
    reason: str


class GpuUse(BaseModel):
    """Of one node, over all its GPUs."""

    samples: int = 0
    busy_percent: float = 0
    peak_mib: float = 0
    total_mib: float = 0


class History(BaseModel):
    """Its collections are replaced, never changed, as another thread may be saving them."""

    spans: list[Span] = Field(default_factory=list)
    recoveries: list[Recovery] = Field(default_factory=list)
    # Steps, and the first rank's mean loss since the point before.
    losses: list[tuple[int, float]] = Field(default_factory=list)
    gpus: dict[str, GpuUse] = Field(default_factory=dict)
    # Spent on the built-in trainer's steps. Those that a failure undid do not count.
    step_seconds: float = 0

    def hear(self, update: Update) -> None:
        match update:
            case StageEnded(stage, seconds, succeeded):
                now = time.time()
                span = Span(stage=stage, began_at=now - seconds, ended_at=now, succeeded=succeeded)
                self.spans = [*self.spans, span]
            case StepsTaken(step, loss, seconds):
                # After a resume, steps are taken again from the checkpoint on.
                earlier = [point for point in self.losses if point[0] < step]
                self.losses, self.step_seconds = _thinned([*earlier, (step, loss)]), seconds
            case GpusSampled(node, gpus) if gpus:
                so_far = self.gpus.get(node, GpuUse())
                busy, used, total = zip(*gpus, strict=True)
                samples = so_far.samples + 1
                use = GpuUse(
                    samples=samples,
                    busy_percent=(so_far.busy_percent * so_far.samples + fmean(busy)) / samples,
                    peak_mib=max(so_far.peak_mib, *used),
                    total_mib=max(total),
                )
                self.gpus = self.gpus | {node: use}

    def add_recovery(self, reason: str) -> None:
        self.recoveries = [*self.recoveries, Recovery(at=time.time(), reason=reason)]


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    if len(points) <= 2 * _CURVE_POINTS:
        return points
    last = points[-1][0]
    groups = (list(g) for _, g in groupby(points, lambda p: p[0] * _CURVE_POINTS // last))
    return [(group[-1][0], fmean(loss for _, loss in group)) for group in groups]
