"""Reads what the nodes of one attempt have reported to the store."""

from __future__ import annotations

from collections.abc import Iterable

from gpuflow.core import clock
from gpuflow.core.store import Store, keys
from gpuflow.infra.targets.base import Events, Status
from gpuflow.training.formats.reports import Heartbeat, ReportReader


class AttemptReports:
    def __init__(self, store: Store, run_id: str, number: int, names: Iterable[str]) -> None:
        """Prepare to read an attempt's reports. `names` are the nodes' names, in rank order."""
        self.key = keys.attempt(run_id, number)
        self.readers = {name: ReportReader(store, self.key, name) for name in names}
        # Whether all nodes have met, at any time.
        self.have_met = False
        # How many the nodes have stored.
        self.checkpoints = 0
        self._events: Events = []

    def read_on(self) -> None:
        for name, reader in self.readers.items():
            new = reader.read_events()
            self._events += ((name, event) for event in new)
            self.checkpoints += sum(event["kind"] == "stored" for event in new)
            self.have_met |= any(event["kind"] == "reached" for event in new)

    def take_events(self) -> Events:
        events, self._events = self._events, []
        return events

    @property
    def heartbeats(self) -> dict[str, Heartbeat]:
        """Return the last heartbeat that was read of each node whose runner has started."""
        return {name: each.heartbeat for name, each in self.readers.items() if each.heartbeat}

    @property
    def last_word(self) -> Heartbeat | None:
        """Return how the leader has ended, if it has and all its events have been read."""
        leader = next(iter(self.readers.values()), None)
        return leader.heartbeat if leader and leader.has_ended else None

    def probe(self) -> Status:
        """Judge by the heartbeats alone whether the attempt runs, or has ended for good."""
        beats = [beat for reader in self.readers.values() if (beat := reader.read_heartbeat())]
        if not beats or len(beats) < len(self.readers):
            return Status("unknown")
        if beats[0].is_final and beats[0].is_saved:
            return Status("failed" if beats[0].cause else "succeeded", billed_until=beats[0].at)
        now = clock.now()
        are_well = all(not beat.cause if beat.has_ended else beat.is_recent(now) for beat in beats)
        return Status("running" if are_well else "unknown")
