"""Runs a program, and journals its output and how it ended."""

from __future__ import annotations

import os
import pkgutil
import re
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..formats.events import MAX_TEXT, Journal, redactor

SECRET_NAMES = "GPUFLOW_SECRET_NAMES"

_TAIL_LINES = 300
_PLAIN_TAIL_LINES = 20
_REDRAW_SECONDS = 2.0
_DRAIN_SECONDS = 2.0
_LINE = re.compile(rb"([^\r\n]*)(\r*\n|\r+(?=[^\r\n]))")
_TRACEBACK = "Traceback (most recent call last)"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


class Process:
    """A program whose output goes to the journal. `rank` is None for a node's launcher."""

    def __init__(
        self,
        argv: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        journal: Journal,
        rank: int | None,
    ) -> None:
        self._output = Output(journal, rank, env)
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._process = subprocess.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # A program that signals its own process group must not reach the runner.
                start_new_session=rank is None,
            )
        except OSError as error:
            self._output.take(f"Cannot start {argv[0]}: {error.strerror}".encode())
        else:
            journal.tell("started", rank=rank, pid=self._process.pid)

    @property
    def pid(self) -> int | None:
        """Return the program's process id, while it runs."""
        return self._process.pid if self._process and self._process.returncode is None else None

    def wait(self) -> int:
        """Wait for the program. Return its exit code, or minus the signal that ended it."""
        if self._process and self._process.stdout:
            return self._output.follow(self._process.stdout.fileno(), self._process.wait)
        return self._output.end(127)

    def kill_after(self, seconds: float) -> None:
        """Kill the program's group unless it ends in time, in case `end_marked` has missed it."""
        if self._process:
            try:
                self._process.wait(seconds)
            except subprocess.TimeoutExpired:
                os.killpg(self._process.pid, signal.SIGKILL)


def run_rank(attempt: Path, cwd: str, *argv: str) -> None:
    """Run one rank's program under torchrun, and record exactly how it ends."""
    journal, rank = Journal(attempt), int(os.environ["RANK"])
    # Whoever stops us signals the program too, so all that is left to do is to note it.
    signal.signal(signal.SIGTERM, lambda *_: journal.tell("stopping", rank=rank))
    # torchrun may have been started with it blocked.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    code = Process(argv, cwd, os.environ, journal, rank).wait()
    raise SystemExit(128 - code if code < 0 else code)


def end_marked(entry: str) -> None:
    """End the processes that have this entry in their environment, and their descendants."""
    script = pkgutil.get_data(__package__, "end_processes.sh")
    subprocess.run(["sh", "-s", "--", entry], input=script, capture_output=True)


class Output:
    """Journals what one process prints, and how it ends."""

    def __init__(self, journal: Journal, rank: int | None, env: Mapping[str, str]) -> None:
        self._journal, self._rank = journal, rank
        self._tail: deque[tuple[float, str]] = deque(maxlen=_TAIL_LINES)
        self._redrawn, self.heard_at = 0.0, time.time()
        names = env.get(SECRET_NAMES, "").split()
        self._redact = redactor(env.get(name, "") for name in names)

    def follow(self, pipe: int, wait: Callable[[], int]) -> int:
        return self.end(self.drain(pipe, wait))

    def drain(self, pipe: int, wait: Callable[[], int]) -> int:
        """Journal the output until the process has ended, and return its exit code."""
        reader = threading.Thread(target=self._read, args=[pipe], daemon=True)
        reader.start()
        code = wait()
        # A child that was left behind may hold the pipe open for ever.
        reader.join(_DRAIN_SECONDS)
        return code

    def end(self, code: int) -> int:
        text, failed_at = self.last_words() if code else ("", time.time())
        self._journal.tell("ended", rank=self._rank, code=code, output=text, failed_at=failed_at)
        return code

    def _read(self, pipe: int) -> None:
        pending = b""
        while chunk := os.read(pipe, 1 << 16):
            pending, self.heard_at = pending + chunk, time.time()
            end = 0
            while match := _LINE.match(pending, end):
                self.take(match[1], redraw=not match[2].endswith(b"\n"))
                end = match.end()
            pending = pending[end:]
            if len(pending) > 64 * MAX_TEXT:
                self.take(pending)
                pending = b""
        if pending.strip():
            self.take(pending.rstrip())

    def last_words(self) -> tuple[str, float]:
        """Return the last traceback with its causes, else the last lines, and when that began."""
        tail = list(self._tail)
        starts = [index for index, (_, text) in enumerate(tail) if _TRACEBACK in text]
        if not starts:
            return "\n".join(text for _, text in tail[-_PLAIN_TAIL_LINES:])[-MAX_TEXT:], time.time()
        first = starts.pop()
        while starts and any(phrase in tail[first - 2][1] for phrase in _CHAINED):
            first = starts.pop()
        return "\n".join(text for _, text in tail[first:])[-MAX_TEXT:], tail[first][0]

    def take(self, line: bytes, redraw: bool = False) -> None:
        now = time.time()
        # Progress bars redraw their line many times a second.
        if redraw:
            if not line or now - self._redrawn < _REDRAW_SECONDS:
                return
            self._redrawn = now
        text = self._redact(line.decode(errors="replace"))[:MAX_TEXT]
        self._tail.append((now, text))
        self._journal.tell("log", rank=self._rank, text=text)
