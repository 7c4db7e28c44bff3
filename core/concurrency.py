"""Runs coroutines: for synchronous callers, and several at once."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, TypeVar

from gpuflow.core.errors import GpuflowError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_CHECK_SECONDS = 0.2
_UNWIND_SECONDS = 20


class BackgroundLoop:
    """Runs an event loop in its own thread, where no signal can interrupt it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="gpuflow", daemon=True)
        self._thread.start()

    def wait(self, work: Coroutine[Any, Any, _Result], check: Callable[[], None]) -> _Result:
        """Run the work and return its result. An interrupt or an error of `check` cancels it."""
        # No Future and no Event: a signal can leave their locks held, and the loop would hang.
        ended, tasks = SimpleQueue[None](), list[asyncio.Task[_Result]]()

        def start() -> None:
            tasks.append(self._loop.create_task(work))
            tasks[0].add_done_callback(announce)

        def announce(task: asyncio.Task[_Result]) -> None:
            if not task.cancelled():
                # Otherwise asyncio would log it, if nobody waits for it any more.
                task.exception()
            ended.put(None)

        def cancel() -> None:
            if not (tasks and tasks[0].cancel()):
                ended.put(None)

        def ends_within(seconds: float) -> bool:
            with suppress(Empty):
                ended.get(timeout=seconds)
                return True
            return False

        try:
            self._loop.call_soon_threadsafe(start)
            while not ends_within(_CHECK_SECONDS):
                check()
        except BaseException:
            self._loop.call_soon_threadsafe(cancel)
            ends_within(_UNWIND_SECONDS)
            raise
        if tasks[0].cancelled():
            # Unlike asyncio's, this is an Exception, which callers handle.
            raise concurrent.futures.CancelledError
        return tasks[0].result()

    def close(self, last: Callable[[], None]) -> None:
        async def finish() -> None:
            last()
            # Closing a connection takes the loop a few more turns.
            await asyncio.sleep(0.02)
            for task in (leftover := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            if leftover:
                await asyncio.wait(leftover, timeout=_UNWIND_SECONDS)

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def on_all(
    items: Iterable[_Item], work: Callable[[_Item], Awaitable[_Result]], limit: int | None = None
) -> list[_Result]:
    """Work on all at once. The first failure cancels the rest."""
    slots = asyncio.Semaphore(limit or 1 << 30)

    async def one(item: _Item) -> _Result:
        async with slots:
            return await work(item)

    tasks = [asyncio.ensure_future(one(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def try_on_all(
    items: Collection[_Item],
    work: Callable[[_Item], Awaitable[object]],
    tolerated: type[GpuflowError] = GpuflowError,
    limit: int | None = None,
) -> dict[_Item, GpuflowError]:
    """Run the work on every item, even if some fail. Return the errors by item."""
    errors = {}

    async def one(item: _Item) -> None:
        try:
            await work(item)
        except tolerated as error:
            errors[item] = error

    await on_all(items, one, limit)
    return {item: errors[item] for item in items if item in errors}


async def to_thread_shielded(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Run a function in a thread. If cancelled, wait for it, as a thread cannot be stopped."""
    task = asyncio.ensure_future(asyncio.to_thread(function, *arguments))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


async def alongside(work: Awaitable[_Result], helper: Awaitable[NoReturn]) -> _Result:
    """Run an endless helper for as long as the work takes. If it fails, so does the work."""
    main, endless = asyncio.ensure_future(work), asyncio.ensure_future(helper)
    try:
        await asyncio.wait([main, endless], return_when=asyncio.FIRST_COMPLETED)
        return (main if main.done() else endless).result()
    finally:
        main.cancel()
        endless.cancel()
        await asyncio.gather(main, endless, return_exceptions=True)
