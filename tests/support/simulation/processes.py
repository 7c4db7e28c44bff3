"""Processes that take turns on one thread, by a clock that jumps to the next thing due."""

import asyncio
import heapq
import itertools
from contextlib import suppress

from greenlet import getcurrent, greenlet

from gpuflow.core import clock

# No wait is shorter, or a run would spend its time on polls that find nothing.
TICK = 20


class Killed(SystemExit):
    """Whatever a dead process tries raises this, so its `finally` blocks change nothing."""


class Scheduler:
    def __init__(self):
        self.now, self.hub, self.processes = 1_800_000_000, getcurrent(), []
        self._due, self._order = [], itertools.count()

    def after(self, seconds, action):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def run_until(self, is_done, seconds):
        end = self.now + seconds
        while not is_done():
            if not self._due or self._due[0][0] > end:
                self.now = end
                return
            self.now, _, action = heapq.heappop(self._due)
            action()


class Process(clock.Clock):
    """It is the clock of the code that it runs, which so knows who is calling."""

    def __init__(self, scheduler, name, work):
        self.name, self.is_alive, self.pid = name, True, len(scheduler.processes)
        self._scheduler, self._repeaters, self._waits = scheduler, [], 0
        self._can_wake, self._loops = False, []

        def live():
            with clock.using(self), suppress(Killed):
                try:
                    self.require_alive()
                    work()
                finally:
                    self.is_alive = False
                    for loop in self._loops:
                        loop.drain()

        self._greenlet = greenlet(live, scheduler.hub)
        scheduler.processes.append(self)
        scheduler.after(0, self._greenlet.switch)

    def now(self):
        return self._scheduler.now

    monotonic = now

    def sleep(self, seconds, can_wake=False):
        self.pause(max(seconds, TICK), can_wake)
        for repeater in list(self._repeaters):
            repeater.run_if_due()

    def pause(self, seconds, can_wake=False):
        """Stand still with all threads, as on SIGSTOP."""
        self.require_alive()
        self._waits += 1
        self._can_wake = can_wake
        self._resume_after(seconds)
        # asyncio keeps its running loop by thread, and all processes share one.
        loop = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        self._scheduler.hub.switch()
        asyncio._set_running_loop(loop)
        self._waits += 1
        self._can_wake = False
        self.require_alive()

    def wake(self):
        if self._can_wake:
            self._resume_after(0)

    def kill(self):
        self.is_alive = False
        self._resume_after(0)

    def require_alive(self):
        if not self.is_alive:
            raise Killed

    def repeat(self, work, seconds):
        return _Repeater(self, self._repeaters, work, seconds)

    def new_loop(self):
        self._loops.append(loop := _Loop(self))
        return _BackgroundLoop(loop)

    def run(self, work):
        return self.new_loop().wait(work, lambda: None)

    def _resume_after(self, seconds):
        def resume(wait=self._waits):
            if wait == self._waits and not self._greenlet.dead:
                self._greenlet.switch()

        self._scheduler.after(seconds, resume)


class _Repeater:
    def __init__(self, process, running, work, seconds):
        self._process, self._running, self._work, self._seconds = process, running, work, seconds
        self._due = process.now() + seconds
        running.append(self)

    def run_if_due(self):
        if self._process.now() >= self._due:
            self._due = self._process.now() + self._seconds
            self._work()

    def stop(self):
        with suppress(ValueError):
            self._running.remove(self)

    def finish(self, timeout):
        self.stop()
        self._work()


class _Loop(asyncio.BaseEventLoop):
    """Where a real loop would wait for its sockets, this one lets the other processes run."""

    def __init__(self, process):
        super().__init__()
        self._process, self._selector, self.check = process, self, lambda: None
        self.time, self._clock_resolution = process.now, 0.001
        self.set_exception_handler(lambda *_: None)

    def select(self, timeout):
        if timeout != 0:
            self._process.sleep(TICK, can_wake=True)
            self.check()

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def run_task(self, task):
        def stop(_):
            self.stop()

        task.add_done_callback(stop)
        try:
            while not task.done():
                self.run_forever()
        finally:
            task.remove_done_callback(stop)

    def drain(self):
        self.check = lambda: None
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.stop()
            with suppress(Killed):
                self.run_forever()
        self.close()

    def _process_events(self, events):
        pass


class _BackgroundLoop:
    def __init__(self, loop):
        self._loop = loop

    def wait(self, work, check):
        task, self._loop.check = self._loop.create_task(work), check
        try:
            self._loop.run_task(task)
        except Killed:
            raise
        except BaseException:
            self._loop.check = lambda: None
            task.cancel()
            self._loop.run_task(task)
            raise
        return task.result()

    def close(self, last):
        last()
