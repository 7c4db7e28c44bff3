"""Ends a scheduler's job whose nodes have all started, and cannot reach each other."""

from __future__ import annotations

import math

from ..formats.events import Journal
from ..formats.launch import Launch
from ..formats.reports import heartbeat_key, read_heartbeat
from ..formats.storage import Storage
from .diagnosis import Failure
from .machine import NodeInfo
from .objects import Refused

# A new pod's name may take a minute to resolve.
MEET_SECONDS = 180
# The leader gives up first, since its word decides whether the job is tried again.
_WORKERS_DELAY_SECONDS = 20
_LOOK_SECONDS, _REPORT_SECONDS = 5, 60
_REMEDY = (
    "All nodes are running, and cannot reach each other. Allow all TCP traffic between them, in "
    "any firewall or NetworkPolicy, and see that they can look up each other's names."
)


class Meeting:
    """Tells a node that is still queued from one that is cut off, by its heartbeat in the store."""

    def __init__(self, launch: Launch, host: NodeInfo, store: Storage, journal: Journal) -> None:
        self._launch, self._host, self._store, self._journal = launch, host, store, journal
        self._looked_at, self._reported_at = -math.inf, -math.inf
        self._all_started_at = math.inf

    def keep_waiting(self, problem: str) -> None:
        """Log why the nodes have not met. Raise once all of them have run for too long."""
        now = self._host.now()
        if now - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = now
        has_all = all(self._has_started(node.name) for node in self._launch.nodes)
        self._all_started_at = min(self._all_started_at, now) if has_all else math.inf
        waited = now - self._all_started_at
        if waited > MEET_SECONDS + (_WORKERS_DELAY_SECONDS if self._host.rank else 0):
            raise Failure(f"{problem}.\n{_REMEDY}")
        if min(waited, now - self._reported_at) >= _REPORT_SECONDS:
            self._reported_at = now
            self._journal.note(f"Still waiting: {problem}")

    def _has_started(self, name: str) -> bool:
        attempt = self._launch.keys.attempt
        self._store.expect({heartbeat_key(attempt, name): 0})
        try:
            beat = read_heartbeat(self._store, attempt, name)
        except (Refused, OSError):
            # To those who may not list, S3 does not admit that a key is absent.
            return False
        return beat is not None and beat.is_recent(self._host.now())
