import asyncio
import sys
import threading
from contextlib import suppress
from itertools import count

from gpuflow.core import concurrency as loop


def interrupt_at(line):
    """A signal's exception can come between any two lines of the main thread."""
    lines = count()

    def trace(_, event, __):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)


def test_an_interrupt_at_any_line_stops_the_work_and_leaves_the_loop_fit_for_teardown(monkeypatch):
    monkeypatch.setattr(loop, "_CHECK_SECONDS", 0.001)
    monkeypatch.setattr(loop, "_UNWIND_SECONDS", 1)
    background, running, tracer = loop.BackgroundLoop(), set(), sys.gettrace()

    async def work(line):
        running.add(line)
        try:
            await asyncio.sleep(600)
        finally:
            running.remove(line)

    for line in range(300):
        coroutine = work(line)
        with suppress(KeyboardInterrupt):
            interrupt_at(line)
            background.wait(coroutine, lambda: None)
        sys.settrace(tracer)
        teardown = threading.Thread(
            target=background.wait, args=(asyncio.sleep(0), lambda: None), daemon=True
        )
        teardown.start()
        teardown.join(30)
        assert (line, teardown.is_alive(), running) == (line, False, set())
        coroutine.close()
    background.close(lambda: None)
