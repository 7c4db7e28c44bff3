"""Judges a failed attempt across all nodes.

One rank's end makes its peers fail too, often sooner than it is reported itself. So a cause from
outside outranks any exception, and a rank's own exception outranks those that only echo a peer's.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from gpuflow.core.errors import GpuflowError, NodeLost, TryAgain
from gpuflow.infra.remote.commands import is_out_of_space
from gpuflow.training.formats.events import Event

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
    LOST = 0
    OUTSIDE = 1
    OWN_ERROR = 2
    CRASH = 3
    ECHO = 4


@dataclass(frozen=True, order=True)
class Cause:
    weight: Weight
    at: float
    message: str

    def as_error(self) -> GpuflowError:
        kinds = {Weight.LOST: NodeLost, Weight.OWN_ERROR: GpuflowError}
        return kinds.get(self.weight, TryAgain)(self.message)


@dataclass
class NodeJournal:
    """What a node has reported. The launcher, torchrun or the user's command, is rank None."""

    started: set[int | None] = field(default_factory=set)
    stopping: set[int | None] = field(default_factory=set)
    ended: dict[int | None, Event] = field(default_factory=dict)
    latest: dict[str, Event] = field(default_factory=dict)
    # The supervisor is gone, and never reported the launcher's end.
    vanished: bool = False
    # Why the node itself is taken to be gone.
    lost: str | None = None

    def hear(self, event: Event) -> None:
        self.latest[event["kind"]] = event
        if event["kind"] == "started":
            self.started.add(event["rank"])
        elif event["kind"] == "stopping":
            self.stopping.add(event["rank"])
        elif event["kind"] == "ended":
            self.ended[event["rank"]] = event

    @property
    def is_over(self) -> bool:
        return self.vanished or self.lost is not None or None in self.ended

    @property
    def succeeded(self) -> bool:
        return None in self.ended and not any(event["code"] for event in self.ended.values())


def first_cause(journals: Mapping[str, NodeJournal]) -> Cause | None:
    causes = [cause for name, journal in journals.items() for cause in _causes(name, journal)]
    return min(causes, default=None)


def _causes(name: str, journal: NodeJournal) -> Iterator[Cause]:
    if journal.lost is not None:
        yield Cause(Weight.LOST, 0, journal.lost)
        return
    if journal.vanished:
        yield Cause(Weight.OUTSIDE, 0, f"{name}: its processes have vanished")
        return
    ranks = journal.started - {None}
    for rank, event in journal.ended.items():
        if not event["code"]:
            continue
        cause = _cause(name if rank is None else f"{name}, rank {rank}", event)
        # torchrun stops a failed rank's neighbours, and then fails itself.
        follows = rank in journal.stopping if rank is not None else bool(ranks)
        if rank is None and cause.weight is Weight.OUTSIDE and "ChildFailed" not in event["output"]:
            follows = False
        yield Cause(Weight.ECHO, event["time"], cause.message) if follows else cause
    if None in journal.ended and journal.ended[None]["code"]:
        for rank in ranks - journal.ended.keys() - journal.stopping:
            yield Cause(Weight.OUTSIDE, 0, f"{name}, rank {rank} was killed")
        # With no failure of a rank's own on this node, torchrun had no reason to stop any.
        own = [
            r
            for r in ranks - journal.stopping
            if r not in journal.ended or journal.ended[r]["code"]
        ]
        if journal.stopping and not own:
            yield Cause(Weight.OUTSIDE, 0, f"{name} was told to stop from outside")


def _cause(who: str, event: Event) -> Cause:
    code, output, at = event["code"], event["output"], event["failed_at"]
    # A shell reports its child's signal as 128 plus the number.
    number = -code if code < 0 else code - 128 if code - 128 in _FROM_OUTSIDE | _CRASHES else 0
    if number:
        name = _SIGNAL_NAMES.get(number, f"signal {number}")
        if number in _CRASHES:
            weight = Weight.ECHO if _ECHO.search(output) else Weight.CRASH
            return Cause(weight, at, f"{who} crashed with {name}:\n{output}")
        hint = ", as happens when memory runs out" if number == signal.SIGKILL else ""
        return Cause(Weight.OUTSIDE, at, f"{who} was killed by {name}{hint}")
    if _RELAYED_SIGNAL.search(output):
        return Cause(Weight.OUTSIDE, at, f"{who} was ended by a signal:\n{output[-500:]}")
    if _ECHO.search(output):
        return Cause(Weight.ECHO, at, f"{who} lost contact with its peers:\n{output}")
    remedy = "\nIts disk is full. Free some space." if is_out_of_space(output) else ""
    return Cause(Weight.OWN_ERROR, at, f"{who} failed (exit {code}):\n{output}{remedy}")
