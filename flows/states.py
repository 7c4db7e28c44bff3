"""Names a flow run's last state in Prefect for how the run has ended."""

from __future__ import annotations

from typing import cast

from prefect.states import Completed, Failed

from gpuflow.core.errors import Rejected
from gpuflow.core.report.words import headline, in_full
from gpuflow.core.result import RunResult


def final_state(result: RunResult) -> RunResult:
    """For a flow to return. Whoever has called the flow gets the result out of it."""
    if result.status == "rejected":
        rejection = Rejected(in_full(result))
        rejection.result = result
        return cast(RunResult, Failed(name="Rejected", message=str(rejection), data=rejection))
    name = "Skipped" if result.status == "skipped" else "Completed"
    return cast(RunResult, Completed(name=name, message=headline(result), data=result))
