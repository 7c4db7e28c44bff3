"""Keeps a run's log in the store, as a series of small pages, since buckets cannot append."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from gpuflow.core import clock
from gpuflow.core.errors import GpuflowError
from gpuflow.core.progress import Advance, Listener, Note, Output, StageBegan, StageEnded, Update
from gpuflow.core.store import Store, keys
from gpuflow.core.units import count, duration

_PAGE_BYTES = 256_000
_WINDOW_SECONDS = 5


class LineWriter:
    """A listener that writes plain lines, with one line of progress per `progress_seconds`."""

    def __init__(self, write: Callable[[str], object], progress_seconds: float = 10) -> None:
        self._write, self._progress_seconds = write, progress_seconds
        self._progress_at = float("-inf")
        self._stage = "gpuflow"

    def __call__(self, update: Update) -> None:
        match update:
            case StageBegan(stage):
                self._stage, self._progress_at = stage, float("-inf")
                self._write(f"[{stage}] started")
            case StageEnded(stage, seconds, succeeded):
                self._stage, outcome = "gpuflow", "done in" if succeeded else "stopped after"
                self._write(f"[{stage}] {outcome} {duration(seconds)}")
            case Note(text):
                self._write(f"[{self._stage}] {text}")
            case Output(source, text):
                self._write(f"[{source}] {text}")
            case Advance(fraction, text):
                is_due = clock.monotonic() - self._progress_at >= self._progress_seconds
                if is_due or (fraction or 0) >= 1:
                    self._progress_at = clock.monotonic()
                    share = "" if fraction is None else f"{fraction:.0%} "
                    self._write(f"[{self._stage}] {share}{text}")


class Throttled:
    """Passes on no more of the programs' output than a listener can keep up with."""

    def __init__(self, listener: Listener, lines_a_second: int) -> None:
        self._listener, self._most = listener, lines_a_second * _WINDOW_SECONDS
        self._began, self._lines = float("-inf"), 0

    def __call__(self, update: Update) -> None:
        is_new = clock.monotonic() - self._began > _WINDOW_SECONDS
        if self._lines > self._most and (is_new or isinstance(update, Note | StageEnded)):
            skipped, self._lines = count(self._lines - self._most, "line"), self._most
            self._listener(Note(f"Skipped {skipped} of output here. `gpuflow logs` has them all"))
        if is_new:
            self._began, self._lines = clock.monotonic(), 0
        self._lines += isinstance(update, Output)
        if self._lines <= self._most or not isinstance(update, Output):
            self._listener(update)


class RunLog:
    """Gathers lines from the start, and stores them once there is a run to store them under."""

    def __init__(self) -> None:
        self.hear = LineWriter(self._add)
        self._lock = threading.Lock()
        self._unstored: list[str] = []
        self._page, self._page_name, self._stored = b"", "", 0

    def _add(self, line: str) -> None:
        with self._lock:
            self._unstored.append(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {line}\n")

    @contextmanager
    def storing(self, store: Store, run_id: str) -> Iterator[None]:
        writer = clock.current().repeat(lambda: self._store(store, run_id), store.poll_seconds)
        try:
            yield
        finally:
            writer.finish(timeout=30)

    def _store(self, store: Store, run_id: str) -> None:
        with self._lock:
            lines, self._unstored = self._unstored, []
        self._page += "".join(lines).encode(errors="replace")
        # Pages are named by time, so that an owner and its successor never write the same one.
        self._page_name = self._page_name or f"{int(clock.now() * 1e9)}.log"
        # A log that cannot be stored must not end a run. The lines wait for the next turn.
        with suppress(GpuflowError, OSError):
            if len(self._page) > self._stored:
                store.write(keys.of_run(run_id, keys.LOG, self._page_name), self._page)
                self._stored = len(self._page)
            if self._stored >= _PAGE_BYTES:
                self._page, self._page_name, self._stored = b"", "", 0


class LogReader:
    def __init__(self, store: Store, run_id: str) -> None:
        self._store, self._folder = store, keys.of_run(run_id, keys.LOG)
        self._read: dict[str, int] = {}

    def new_text(self) -> Iterator[str]:
        for name, size in sorted(self._store.sizes(self._folder).items()):
            if size > (start := self._read.get(name, 0)):
                page = self._store.read(f"{self._folder}/{name}") or b""
                self._read[name] = len(page)
                yield page[start:].decode(errors="replace")
