"""Sends a run through its stages again when it loses a node."""

from __future__ import annotations

from tenacity import RetryCallState, Retrying

from gpuflow.core.errors import GpuflowError, NodeLost, Unreachable
from gpuflow.core.job.targets import stops_at_any_lost_node
from gpuflow.core.progress import note
from gpuflow.infra.lifecycle.context import RunContext


def recoveries(context: RunContext) -> Retrying:
    job, record = context.run.job, context.run.record

    def should_recover(state: RetryCallState) -> bool:
        error = state.outcome.exception() if state.outcome else None
        # With no nodes yet, none was lost: the job names a host that is not there.
        if not isinstance(error, NodeLost | Unreachable) or not context.has_had_nodes:
            return False
        if stops_at_any_lost_node(list(job.targets().values())[record.choice]):
            raise GpuflowError(f"{error}\nStopping, as target.recovery is manual.") from None
        if state.attempt_number > job.limits.recoveries:
            raise GpuflowError(f"{error}\nStopping, as limits.recoveries is used up.") from None
        record.recoveries += 1
        record.history.add_recovery(str(error))
        note(f"{error}\nRecovering ({state.attempt_number} of {job.limits.recoveries})")
        return True

    return Retrying(retry=should_recover)
