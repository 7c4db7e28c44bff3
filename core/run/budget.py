"""Computes how long a run may hold its nodes, over all its retries, fallbacks and resumes."""

from __future__ import annotations

import math

from gpuflow.core import clock
from gpuflow.core.errors import MustEnd
from gpuflow.core.job.schema import Job
from gpuflow.core.run.record import Rental, RunRecord
from gpuflow.core.units import dollars, duration

RENTED_SECONDS = 24 * 3600
# With less left, a rented machine would meet its deadline before it had booted.
SHORTEST_RENTAL_SECONDS = 120
# The end of a rental is set aside: its first half for a last checkpoint, the rest for teardown.
_RESERVE_SECONDS = 600
_RESERVE_SHARE = 0.2


def longest_seconds(job: Job) -> float:
    needs_deadline = any(each.needs_deadline for each in job.targets().values())
    return job.limits.max_duration or (RENTED_SECONDS if needs_deadline else math.inf)


def seconds_left(
    job: Job, hourly_cost: float | None, seconds_used: float = 0, cost: float = 0
) -> tuple[float, str]:
    """Return how long the run may go on, and the name of the limit that ends it."""
    left = [(longest_seconds(job) - seconds_used, "max_duration")]
    if job.limits.max_cost and hourly_cost:
        left.append(((job.limits.max_cost - cost) / hourly_cost * 3600, "max_cost"))
    return min(left)


class Budget:
    def __init__(self, record: RunRecord, job: Job) -> None:
        self._record, self._job = record, job

    def begin(self, hourly_cost: float | None) -> Rental:
        used = self._record.paid_seconds
        left, limit = seconds_left(self._job, hourly_cost, used, self._record.cost_so_far() or 0)
        if left <= (0 if hourly_cost == 0 else SHORTEST_RENTAL_SECONDS):
            raise self._used_up(limit)
        now = clock.now()
        deadline, bound_by = (now + left, limit) if left < math.inf else (None, None)
        rental = Rental(began_at=now, deadline=deadline, hourly_cost=hourly_cost, bound_by=bound_by)
        self._record.rentals.append(rental)
        return rental

    def raise_if_over(self) -> None:
        if clock.now() >= self._moment(reserve_left=0.5):
            raise self.reached()

    def reached(self) -> MustEnd:
        return self._used_up(self._record.rentals[-1].bound_by)

    def last_moments(self) -> tuple[float, float]:
        """Return when the runners must save, and when they must stop, saved or not."""
        return self._moment(reserve_left=1), self._moment(reserve_left=0.5)

    def _moment(self, reserve_left: float) -> float:
        rental = self._record.open_rental
        if rental is None or rental.deadline is None:
            return math.inf
        reserve = min(_RESERVE_SECONDS, _RESERVE_SHARE * (rental.deadline - rental.began_at))
        return rental.deadline - reserve * reserve_left

    def _used_up(self, limit: str | None) -> MustEnd:
        cost = self._job.limits.max_cost
        is_cost = cost and limit == "max_cost"
        amount = dollars(cost) if is_cost else duration(longest_seconds(self._job))
        return MustEnd(
            f"limits.{limit} ({amount}) is all but used up. To go on from the last checkpoint, "
            f"resume with a higher one: --set limits.{limit}=..."
        )
