"""Decides, on the leader, when training has to stop early, and gives it time to save first."""

from __future__ import annotations

import math
import time
from typing import Literal

from ..formats.events import PAUSED, Event, Journal
from ..formats.launch import PAUSE_REQUEST, Launch
from .diagnosis import Failure, eviction
from .machine import NodeInfo
from .outputs import CheckpointUploader
from .peers import Peers

_Reason = Literal["limit", "eviction", "preemption", "pause"]
# How long a program has to save, within a scheduler's grace period. One that shows no sign of
# heeding the notice gets only a moment in which to begin.
_SAVE_SECONDS, _BEGIN_SECONDS = 60.0, 2.0
# A program that goes on after its save is stopped once it has saved no more for so long.
_QUIET_SECONDS = 5.0


class Stopper:
    def __init__(
        self, launch: Launch, host: NodeInfo, peers: Peers, uploaders: list[CheckpointUploader]
    ) -> None:
        self._launch, self._host, self._peers, self._uploaders = launch, host, peers, uploaders
        self._attempt = host.attempt(launch.number)
        # Whether the user's program is known to save when it is told to.
        self.is_heeded = False
        self._heard: set[_Reason] = set()
        self._reason: _Reason | None = None
        self.has_given_notice = False
        self._asked_at = self._saving_at = -math.inf
        self._stored_before: list[object] = []
        self._step, self._last_step = 0, math.inf

    def hear(self, event: Event) -> None:
        self._step = event.get("step", self._step)
        if event["kind"] in ("saving", "saved"):
            self._saving_at = time.monotonic()
        elif event["kind"] == "evicted":
            self._heard.add("eviction")
        elif event["kind"] == "preempted":
            self._heard.add("preemption")

    def check(self) -> None:
        """Ask for a save if there is a new reason to. Raise once training is to stop."""
        if (reason := self._weightiest_reason()) != self._reason:
            self._reason = reason
            self._ask_to_save()
        # A cloud takes its machine when it will, and all that is saved until then counts.
        if reason not in (None, "preemption") and self._has_had_its_time():
            raise self.failure()

    def explains_end(self) -> bool:
        """Return whether a program that has ended, in whatever way, was made to."""
        # The scheduler's signal may have reached the program before its notice.
        return self.has_given_notice or "eviction" in self._heard

    def failure(self) -> Failure:
        match self._weightiest_reason():
            case "limit":
                return Failure("A limit is reached", "limit")
            case "preemption":
                return Failure("The program has stopped at the cloud's notice", "transient")
            case "pause":
                return Failure(PAUSED, "transient")
        return eviction()

    def _weightiest_reason(self) -> _Reason | None:
        if self._host.now() > self._launch.save_at:
            return "limit"
        if self._heard:
            return "eviction" if "eviction" in self._heard else "preemption"
        return "pause" if (self._attempt / PAUSE_REQUEST).exists() else None

    def _ask_to_save(self) -> None:
        if self._reason == "limit":
            Journal(self._attempt).note(
                "A limit is near, so training ends with its last checkpoint"
            )
        self._asked_at, self._stored_before = time.monotonic(), self._stored()
        if not self._launch.program:
            self._last_step = max(self._step, 1)
            self._peers.call(0, "request_save")
        # A pause can wait for the next save, so it is no reason to unsettle a program.
        elif not self.has_given_notice and (self.is_heeded or self._reason != "pause"):
            self.has_given_notice = True
            self._peers.call_all("give_notice")

    def _has_had_its_time(self) -> bool:
        if not self._launch.program:
            return self._uploaders[0].stored_step >= self._last_step
        now, has_stored = time.monotonic(), self._stored() != self._stored_before
        if has_stored and (not self.has_given_notice or now - self._saving_at > _QUIET_SECONDS):
            return True
        if self._reason == "pause":
            return False
        # The rest of the time is for storing the save.
        seconds = (self._launch.stop_at - self._launch.save_at) / 2
        seconds = seconds if self._reason == "limit" else _SAVE_SECONDS
        if not self.is_heeded and self._saving_at < self._asked_at:
            seconds = min(seconds, _BEGIN_SECONDS)
        return now - self._asked_at > seconds

    def _stored(self) -> list[object]:
        return [each.stored and each.stored.folder for each in self._uploaders]
