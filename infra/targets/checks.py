"""Defines the result of one check that comes before anything is created."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gpuflow.core.errors import GpuflowError, SignInLapsed, TryAgain


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    # What was found and, unless that is ok, the remedy.
    text: str
    # For a failure that a fallback or another try may get round.
    is_capacity: bool = False
    is_transient: bool = False

    @property
    def has_failed(self) -> bool:
        return self.status == "failed"


def checked(name: str, work: Callable[[], str | CheckResult]) -> CheckResult:
    """Run one check and return its result. `work` returns what it has found, or raises."""
    try:
        found = work()
    except GpuflowError as error:
        return failure(name, error)
    return CheckResult(name, "ok", found) if isinstance(found, str) else found


def failure(name: str, error: GpuflowError) -> CheckResult:
    is_transient = isinstance(error, TryAgain) and not isinstance(error, SignInLapsed)
    return CheckResult(name, "failed", str(error), is_transient=is_transient)


def unchecked(failed: str, *names: str) -> list[CheckResult]:
    """Return the results of the checks that cannot be made, since another has failed."""
    return [
        CheckResult(name, "skipped", f"the check of {failed} has to pass first") for name in names
    ]
