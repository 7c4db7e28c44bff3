"""Finds the first cause, across all nodes, of an attempt's early end.

When one rank fails its peers fail too, and they often report it first. So a signal from outside
outranks any exception, and a rank's own exception outranks a peer's connection error.
"""

from __future__ import annotations

import errno
import re
import signal
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ..formats.events import Cause, Event
from ..formats.files import FormatError, NewerFormatError, is_out_of_space

# Ends the failure of an upload whose file on the node is no longer what was saved.
DAMAGED = "has changed since it was written"


class Failure(Exception):
    def __init__(
        self, text: str, cause: Cause = "permanent", shards: list[str] | None = None
    ) -> None:
        super().__init__(text)
        self.cause, self.shards = cause, shards or []

    def fields(self) -> dict[str, Any]:
        return {"text": str(self), "cause": self.cause, "shards": self.shards}


class ProgramError(Failure):
    """The program has raised an exception, or has exited with an error of its own."""


def as_failure(error: BaseException, node: str) -> Failure:
    """Convert any error on a node into a Failure that names the node."""
    if isinstance(error, Failure):
        return Failure(f"{node}: {error}", error.cause, error.shards)
    if isinstance(error, OSError) and is_out_of_space(str(error)):
        return Failure(f"{node}: a disk is full ({error}). Free some space.")
    # A mounted bucket reports a fault of its service as an I/O error.
    if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE):
        return Failure(f"{node}: {error}", "transient")
    if isinstance(error, OSError | FormatError | NewerFormatError):
        return Failure(f"{node}: {error}")
    return Failure(f"{node}: {''.join(traceback.format_exception(error))}")


def eviction() -> Failure:
    return Failure("The scheduler has stopped the job", "transient")


_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}
_CRASHES = {signal.SIGABRT, signal.SIGSEGV, signal.SIGILL, signal.SIGFPE, signal.SIGBUS}
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_ECHO = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer.*(gloo|c10d)|DistNetworkError|DistStoreError"
    r"|ncclRemoteError|remote process exited|Watchdog caught collective|EADDRINUSE"
    r"|Gloo connectFullMesh failed|failed to recv, got 0 bytes|Failed to recv, got 0 bytes"
)
# How torchrun and DataLoader report that they, or a process of theirs, were signalled.
_RELAYED_SIGNAL = re.compile(
    r"SignalException: Process \d+ got signal|Signal (9|15) \(SIG\w+\)\s+received"
    r"|is killed by signal: (Killed|Terminated)"
)


class Weight(IntEnum):
    OUTSIDE = 1
    OWN_ERROR = 2
    CRASH = 3
    # An error that only follows from another rank's.
    ECHO = 4


# How long to wait, after a failure, for a weightier one to be reported.
GRACE_SECONDS = {Weight.OUTSIDE: 0, Weight.OWN_ERROR: 3, Weight.CRASH: 5, Weight.ECHO: 20}


@dataclass(frozen=True, order=True)
class Diagnosis:
    weight: Weight
    at: float
    message: str

    def as_failure(self) -> Failure:
        if self.weight is Weight.OWN_ERROR:
            return ProgramError(self.message)
        return Failure(self.message, "transient")


@dataclass
class NodeJournal:
    """The events of one node. The launcher of its ranks, or the user's command, is rank None."""

    started: set[int | None] = field(default_factory=set)
    stopping: set[int | None] = field(default_factory=set)
    ended: dict[int | None, Event] = field(default_factory=dict)
    # The node's runner is gone.
    vanished: bool = False
    is_halted: bool = False
    # Its program was told to save and stop while it ran.
    is_noticed: bool = False

    def hear(self, event: Event | None) -> None:
        """Take in a node's event. None means that its runner is gone."""
        if event is None or self.is_halted:
            self.vanished |= event is None
            return
        self.is_halted = event["kind"] == "halting"
        if event["kind"] == "started":
            self.started.add(event["rank"])
        elif event["kind"] == "stopping":
            self.stopping.add(event["rank"])
        elif event["kind"] == "noticed":
            self.is_noticed = not self.is_over
        elif event["kind"] == "ended":
            self.ended[event["rank"]] = event

    @property
    def is_over(self) -> bool:
        return self.vanished or None in self.ended

    @property
    def succeeded(self) -> bool:
        return self.has_ended_well and not self.is_noticed

    @property
    def has_ended_well(self) -> bool:
        return None in self.ended and not any(event["code"] for event in self.ended.values())


def first_cause(journals: Mapping[str, NodeJournal]) -> Diagnosis | None:
    causes = [cause for name, journal in journals.items() for cause in _causes(name, journal)]
    return min(causes, default=None)


def _causes(name: str, journal: NodeJournal) -> Iterator[Diagnosis]:
    if journal.vanished:
        yield Diagnosis(Weight.OUTSIDE, 0, f"{name}: its processes have vanished")
        return
    ranks = journal.started - {None}
    for rank, event in journal.ended.items():
        if not event["code"]:
            continue
        cause = _cause(name if rank is None else f"{name}, rank {rank}", event)
        # A launcher fails after a rank has. torchrun first stops that rank's neighbours.
        follows = rank in journal.stopping if rank is not None else bool(ranks)
        if rank is None and cause.weight is Weight.OUTSIDE and "ChildFailed" not in event["output"]:
            follows = False
        yield Diagnosis(Weight.ECHO, event["time"], cause.message) if follows else cause
    if None in journal.ended and journal.ended[None]["code"]:
        for rank in ranks - journal.ended.keys() - journal.stopping:
            yield Diagnosis(Weight.OUTSIDE, 0, f"{name}, rank {rank} was killed")
        # With no failure of a rank's own on this node, torchrun had no reason to stop any.
        own = [
            r
            for r in ranks - journal.stopping
            if r not in journal.ended or journal.ended[r]["code"]
        ]
        if journal.stopping and not own:
            yield Diagnosis(Weight.OUTSIDE, 0, f"{name} was told to stop from outside")


def _cause(who: str, event: Event) -> Diagnosis:
    code, output, at = event["code"], event["output"], event["failed_at"]
    # A shell reports its child's signal as 128 plus the number.
    number = -code if code < 0 else code - 128 if code - 128 in _FROM_OUTSIDE | _CRASHES else 0
    if number:
        name = _SIGNAL_NAMES.get(number, f"signal {number}")
        if number in _CRASHES:
            weight = Weight.ECHO if _ECHO.search(output) else Weight.CRASH
            return Diagnosis(weight, at, f"{who} crashed with {name}:\n{output}")
        hint = ", as happens when memory runs out" if number == signal.SIGKILL else ""
        return Diagnosis(Weight.OUTSIDE, at, f"{who} was killed by {name}{hint}")
    if _RELAYED_SIGNAL.search(output):
        return Diagnosis(Weight.OUTSIDE, at, f"{who} was ended by a signal:\n{output[-500:]}")
    if _ECHO.search(output):
        return Diagnosis(Weight.ECHO, at, f"{who} lost contact with its peers:\n{output}")
    remedy = "\nIts disk is full. Free some space." if is_out_of_space(output) else ""
    return Diagnosis(Weight.OWN_ERROR, at, f"{who} failed (exit {code}):\n{output}{remedy}")
