"""Owns a run for the length of a flow: its record, lease and log, and its teardown at the end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any

from prefect.logging import get_run_logger
from prefect.runtime import flow_run

from gpuflow.core.errors import BadInput, Displaced, GpuflowError, MayBeRunning, MustEnd, describe
from gpuflow.core.job.schema import with_new_limits
from gpuflow.core.progress import RunBegan, announce, listening, note
from gpuflow.core.report.page import store_report
from gpuflow.core.report.words import headline
from gpuflow.core.run.lease import Lease
from gpuflow.core.run.log import LineWriter, RunLog
from gpuflow.core.run.record import require_resumable
from gpuflow.core.run.run import Run
from gpuflow.core.store import Store
from gpuflow.core.units import dollars, duration
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.teardown import may_be_running
from gpuflow.infra.lifecycle.watchdog import start_watchdog, watchdog_standing_by
from gpuflow.infra.targets.preflight import check_targets
from gpuflow.tasks.artifacts import progress_bar
from gpuflow.tasks.prepare import Prepared
from gpuflow.tasks.reporting import publish
from gpuflow.tasks.secrets import resolve_secrets
from gpuflow.tasks.teardown import teardown, uninterrupted


@contextmanager
def logged() -> Iterator[RunLog]:
    """Send what the stages say to Prefect, and gather it for the run's own log."""
    log = RunLog()
    with listening(log.hear), listening(LineWriter(lambda line: get_run_logger().info(line))):
        yield log


@contextmanager
def new_run(prepared: Prepared, log: RunLog, keep_seconds: float) -> Iterator[RunContext]:
    store, record = prepared.store, prepared.record
    record.started_at = datetime.now(UTC)
    run = Run(store, record, Lease.take(store, record.run_id, "run"))
    if record.same_as:
        run.conclude("skipped")
        record.torn_down = True
    with _released(run):
        for name, content in prepared.inputs.items():
            store.write(run.key(name), content)
        with _owning(run, prepared.secrets, log, keep_seconds) as context:
            yield context


@contextmanager
def resumed_run(
    store: Store, run_id: str, overrides: dict[str, Any] | None, log: RunLog
) -> Iterator[RunContext]:
    run = Run.take(store, run_id, "resume")
    with _released(run):
        require_resumable(run.record)
        run.job = with_new_limits(run.job, overrides)
        check_targets(run.job)
        secrets = resolve_secrets(run.job)
        run.record.job = run.job.model_dump(mode="json")
        run.record.status, run.record.error, run.record.finished_at = "running", None, None
        with _owning(run, secrets, log, keep_seconds=0) as context:
            yield context


@contextmanager
def _released(run: Run) -> Iterator[None]:
    try:
        yield
    finally:
        # A lease that cannot be released lapses by itself.
        with suppress(GpuflowError, OSError):
            run.lease.release(run.kept_seconds)


@contextmanager
def _owning(
    run: Run, secrets: dict[str, str], log: RunLog, keep_seconds: float
) -> Iterator[RunContext]:
    with ExitStack() as stack:
        context = RunContext(run, secrets)
        stack.callback(context.close)
        stack.enter_context(log.storing(run.store, run.id))
        stack.enter_context(listening(run.record.history.hear))
        stack.enter_context(progress_bar(run.record))
        try:
            run.record.flow_run_id = flow_run.id
            run.save()
            announce(RunBegan(run.record.result))
            note(f"Run {run.id}, in {run.store.location}")
            yield context
        except BaseException as error:
            has_nodes = context.borrowed and context.cluster.nodes
            if has_nodes and isinstance(error, Exception) and not isinstance(error, MustEnd):
                run.kept_seconds = keep_seconds
            _finish(context, error)
            raise
        _finish(context, None)


def _finish(context: RunContext, error: BaseException | None) -> None:
    """Tear down and record the outcome. Raises only what outranks `error`."""
    run = context.run
    with uninterrupted():
        if error is not None and run.record.status == "running":
            run.conclude_with(error)
        outcome = error
        try:
            run.lease.raise_if_lost()
            if run.record.error:
                note(run.record.error)
            _try_to_save(run)
            if run.record.status == "skipped":
                note(headline(run.record))
            elif run.kept_seconds:
                _keep(run)
            else:
                outcome = _teardown(context) or error
            _try_to_save(run)
            store_report(run)
            _try_to_save(run)
        except Displaced as displaced:
            run.conclude("cancelled", str(displaced))
            outcome = displaced
    if not isinstance(outcome, Displaced):
        publish(run, str(outcome) if isinstance(outcome, MayBeRunning) else None)
    if isinstance(outcome, BadInput):
        # Exit code 2 promises that nothing was started.
        outcome = GpuflowError(str(outcome))
    if isinstance(outcome, GpuflowError):
        outcome.result = run.record.result()
    if outcome is not None and outcome is not error:
        raise outcome from error


def _teardown(context: RunContext) -> MayBeRunning | None:
    run = context.run
    # Whoever has cancelled the run may kill this process next. Prefect does, after 30 seconds.
    with watchdog_standing_by(run) if run.record.status == "cancelled" else nullcontext():
        trouble = teardown(context)
    if trouble is None:
        return None
    run.lease.raise_if_lost()
    doubt = may_be_running(run.id, run.store.location, run.record.is_billed, trouble)
    note(str(doubt))
    return doubt


def _keep(run: Run) -> None:
    rental, afterwards = run.record.open_rental, "after that time so does `gpuflow reap`."
    if rental and rental.hourly_cost != 0:
        start_watchdog(run)
        afterwards = (
            "after that time so does a process on this machine. Until then they cost "
            f"{dollars(rental.hourly_cost)} an hour."
        )
    note(
        f"The nodes are kept for {duration(run.kept_seconds)}. Look around with "
        f"`gpuflow exec {run.id} -- CMD`. `gpuflow down {run.id}` removes them, and {afterwards}"
    )


def _try_to_save(run: Run) -> None:
    try:
        run.save()
    except Displaced:
        raise
    except (GpuflowError, OSError) as error:
        note(f"The run's record could not be updated: {describe(error)}")
