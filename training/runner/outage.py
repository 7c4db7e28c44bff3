"""Waits for a store that is away, for as long as the run's limits allow."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from ..formats.events import Journal
from ..formats.launch import Launch
from .diagnosis import Failure, as_failure
from .machine import NodeInfo

_Result = TypeVar("_Result")
RETRY_SECONDS = 5.0


def patiently(
    work: Callable[[], _Result],
    launch: Launch,
    host: NodeInfo,
    journal: Journal,
    is_hopeless: Callable[[], bool] = lambda: False,
) -> _Result:
    deadline, said = launch.waits_until(host.now()), ""
    while True:
        try:
            return work()
        except (Failure, OSError) as error:
            if as_failure(error, "").cause != "transient" or is_hopeless():
                raise
            if host.now() > deadline:
                raise Failure(f"{error}\nThere is no time left to wait for it", "limit") from None
            if said != (said := str(error)):
                journal.note(f"{error}\nWaiting for the store")
        time.sleep(RETRY_SECONDS)
