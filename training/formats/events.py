"""Writes and reads an attempt's journal on one node: JSON lines that its processes append.

The controller reads on from an offset, so a lost connection loses nothing.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

Event = dict[str, Any]
# The points that all nodes pass, in this order.
Milestone = Literal["verified", "sharded", "trained"]
# Why an attempt has failed: a limit, something that may pass or will not, or damaged shards.
Cause = Literal["limit", "transient", "permanent", "shards"]
EventKind = Literal[
    "started",  # rank (None for the launcher), pid
    "log",  # rank, text
    "stopping",  # rank: it was told to stop
    "ended",  # rank, code (negative for a signal), output (its last lines), failed_at
    "progress",  # step, epoch, epochs, fraction, loss, samples_per_second, seconds
    "restoring",  # training is about to start, and what earlier starts have done no longer counts
    "resumed",  # rank: the built-in trainer has loaded its checkpoint
    "saving",  # a script's saves are changing. place: as for `saved`
    # folder, files. From the built-in trainer rank and step. From a script its place (empty for
    # the checkpoint folder), is_model, and has_read: whether it has read what was restored
    "saved",
    "curves",  # curves: by each metric's name, its new steps and values
    "not_finite",  # names: of the curves whose last value is NaN or infinite
    "gpu",  # gpus: utilisation and memory of each
    "measured",  # by the check: flops of each GPU, and bytes per second of all_reduce and link
    "scoring",  # the trainer is still at work on the held-out samples
    "note",  # text
    "fetching",  # done, total: bytes of shards or inputs
    "preempted",  # the cloud is about to take this spot machine
    "evicted",  # the scheduler is stopping the job, which may save first
    "noticed",  # the program is told to save and stop, so its end is not that of training
    "halting",  # the runner is ending its program, so what ends from here on has not failed
    # The runner's last event. is_saved: nothing is left to store. is_salvage: it has trained
    # nothing, and was started only to store what an earlier runner had left
    "finished",
    "restarted",  # the scheduler has started this node again
    # From the leader:
    "checked",  # nodes: the address and gpus of each, where they set themselves up
    "fetched",  # nodes: by its name, each one's shards, and the number and bytes copied
    "reached",  # milestone
    "training",  # the program that trains is being started
    "stored",  # what, bytes: a checkpoint
    "failed",  # text, cause, and for damaged shards their names
]

# The text of the failure with which an attempt makes way for one on more nodes.
PAUSED = "Training has paused, so that more nodes can join"
JOURNAL = "journal.jsonl"
MAX_TEXT = 16_000
_SHORTEST = 4


class Journal:
    def __init__(self, attempt: Path) -> None:
        self._path = attempt / JOURNAL

    def write(self, kind: EventKind, **fields: Any) -> None:
        line = json_line({"kind": kind, "time": time.time(), **fields})
        # One append per event keeps the lines of several processes apart.
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, line)
        finally:
            os.close(descriptor)

    def tell(self, kind: EventKind, **fields: Any) -> None:
        """Write an event if possible. The runner must go on storing checkpoints on a full disk."""
        with suppress(OSError):
            self.write(kind, **fields)

    def note(self, text: str) -> None:
        self.tell("note", text=text)


class JournalParser:
    """Turns successive reads of JSON lines into objects."""

    def __init__(self) -> None:
        self.offset = 0
        self.unfinished = b""

    def feed(self, data: bytes) -> list[Event]:
        self.offset += len(data)
        *lines, self.unfinished = (self.unfinished + data).split(b"\n")
        events = []
        for line in lines:
            try:
                events.append(json.loads(line))
            except ValueError:
                # A full disk or a power cut can tear a line.
                continue
        return events


class JournalTail:
    """Reads what has been appended to a journal on this node."""

    def __init__(self, attempt: Path, offset: int = 0) -> None:
        self._path, self._parser = attempt / JOURNAL, JournalParser()
        self._parser.offset = offset

    @property
    def offset(self) -> int:
        """Return the position in the file where the next event begins."""
        return self._parser.offset - len(self._parser.unfinished)

    def new_events(self, most_bytes: int = -1) -> list[Event]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._parser.offset)
            return self._parser.feed(file.read(most_bytes) + file.readline())
        return []


def json_line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def redactor(secrets: Iterable[str], shortest: int = _SHORTEST) -> Callable[[str], str]:
    """Return a function that hides secrets in a line. Each line of a secret is hidden alone."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    forms = {form for line in lines if len(line) >= shortest for form in (line, quote(line, ""))}
    if not forms:
        return str
    pattern = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))))
    return lambda text: pattern.sub("***", text)
