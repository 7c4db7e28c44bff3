"""Provides the clock for leases, deadlines and waits, and the helpers that poll by it.

Code that decides a run's fate asks this module for the time. Whoever calls that code may pass in
another clock with `using`, and so play hours of a run in milliseconds.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from gpuflow.core.concurrency import BackgroundLoop

_Result = TypeVar("_Result")


class Repeater:
    """Calls a function at regular intervals, on a thread of its own."""

    def __init__(self, work: Callable[[], object], seconds: float) -> None:
        self._is_stopped, self._runs_once_more = threading.Event(), False

        def repeat() -> None:
            while not self._is_stopped.wait(seconds):
                work()
            if self._runs_once_more:
                work()

        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=[repeat], daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped.set()

    def finish(self, timeout: float) -> None:
        """Call the function one last time, and wait at most `timeout` seconds for that."""
        self._runs_once_more = True
        self.stop()
        self._thread.join(timeout)


class Clock:
    """The system's time, with the threads and event loops that run by it."""

    def now(self) -> float:
        """Return the seconds since 1970."""
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def repeat(self, work: Callable[[], object], seconds: float) -> Repeater:
        return Repeater(work, seconds)

    def new_loop(self) -> BackgroundLoop:
        return BackgroundLoop()

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return asyncio.run(work)


_SYSTEM = Clock()
_current = contextvars.ContextVar("gpuflow_clock", default=_SYSTEM)
current = _current.get


@contextmanager
def using(clock: Clock) -> Iterator[None]:
    token = _current.set(clock)
    try:
        yield
    finally:
        _current.reset(token)


def now() -> float:
    return current().now()


def monotonic() -> float:
    return current().monotonic()


class Polls:
    """Paces a `for` or `async for` loop that waits for something.

    Each turn gives the seconds waited so far. The first comes at once, and the last one after the
    timeout, so the loop's `else` runs only if the wait has failed.
    """

    def __init__(self, interval: float, timeout: float = math.inf) -> None:
        self._interval, self._timeout = interval, timeout
        self._began, self._waited = monotonic(), -math.inf

    def __iter__(self) -> Iterator[float]:
        yield self._next_turn()
        while self._waited < self._timeout:
            current().sleep(self._interval)
            yield self._next_turn()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> float:
        if self._waited >= 0:
            if self._waited >= self._timeout:
                raise StopAsyncIteration
            await asyncio.sleep(self._interval)
        return self._next_turn()

    def _next_turn(self) -> float:
        self._waited = monotonic() - self._began
        return self._waited
