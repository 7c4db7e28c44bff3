"""Deletes what a cloud lists as a run's, until it lists no more."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from gpuflow.core import clock
from gpuflow.core.concurrency import try_on_all
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.progress import note
from gpuflow.core.units import duration
from gpuflow.infra.targets.billing.accounts import Session
from gpuflow.infra.targets.billing.errors import Denied
from gpuflow.infra.targets.billing.vendor import CloudResource

# How long after a create was cut off the cloud may still begin to list something.
SETTLE_SECONDS = 60.0
POLL_SECONDS = 5.0
# How long calls may fail with nothing gained. A network stays in use for a while after its nodes.
_PATIENCE_SECONDS = 180.0
# Bare metal and the largest GPU machines take many minutes to go.
_LONGEST_SECONDS = 2400.0
_AT_ONCE = 8


def settled_at() -> float:
    return clock.monotonic() + SETTLE_SECONDS


async def pause() -> None:
    await asyncio.sleep(POLL_SECONDS)


async def sweep(
    session: Session,
    store_id: str,
    run_id: str,
    not_before: float = 0,
    only: Callable[[CloudResource], bool] = lambda _: True,
) -> None:
    """Delete tagged resources until a listing begun after `not_before` is empty, or raise."""
    began = gained_at = clock.monotonic()
    left: list[CloudResource] | None = None
    announced: set[str] = set()
    while True:
        listed_at, problems = clock.monotonic(), []
        try:
            before, left = left, list(filter(only, await session.find(store_id, run_id)))
        except GpuflowError as error:
            problems = [error]
        else:
            if not left and listed_at >= not_before:
                return
            if new := [str(each) for each in left if str(each) not in announced]:
                note(f"Deleting {', '.join(new)}")
                announced.update(new)
            problems = await _delete(session, left)
            if not problems or len(left) < len(before or ()):
                gained_at = clock.monotonic()
        what = ", ".join(map(str, left)) if left else f"all that is tagged with {run_id}"
        if problems and (
            all(not isinstance(each, TryAgain) for each in problems)
            or clock.monotonic() - gained_at > _PATIENCE_SECONDS
        ):
            kind = Denied if isinstance(problems[0], Denied) else TryAgain
            raise kind(f"{problems[0]}\nNot confirmed gone on {session}: {what}")
        if clock.monotonic() - began > _LONGEST_SECONDS:
            raise GpuflowError(f"After {duration(_LONGEST_SECONDS)}, {session} still lists {what}")
        await pause()


async def _delete(session: Session, left: list[CloudResource]) -> list[GpuflowError]:
    # All else is in use until the machines have gone.
    machines = [each for each in left if each.kind in ("instance", "cluster network")]
    due = [each for each in machines or left if each.state != "going"]
    return list((await try_on_all(due, session.delete, limit=_AT_ONCE if machines else 1)).values())
