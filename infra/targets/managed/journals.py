"""Reads the journals that a job's runners publish in the store."""

from __future__ import annotations

from gpuflow.core.store import Store
from gpuflow.infra.targets.base import Events
from gpuflow.training.formats.events import JournalParser
from gpuflow.training.formats.launch import JOURNALS, page_key


class JournalReader:
    def __init__(self, store: Store, attempt_key: str) -> None:
        self._store, self._folder = store, f"{attempt_key}/{JOURNALS}"
        # By the journal's name, which is its node's and a time.
        self._pages_read: dict[str, int] = {}
        self._events: Events = []
        self.has_failure = False

    @property
    def has_begun(self) -> bool:
        return bool(self._pages_read)

    def read_on(self) -> None:
        for journal in self._store.children(self._folder):
            node = journal.partition("@")[0]
            if journal not in self._pages_read:
                if any(each.startswith(f"{node}@") for each in self._pages_read):
                    self._events.append((node, {"kind": "restarted"}))
                self._pages_read[journal] = 0
            while page := self._store.read(
                page_key(f"{self._folder}/{journal}", self._pages_read[journal])
            ):
                self._pages_read[journal] += 1
                events = JournalParser().feed(page)
                self.has_failure |= any(event["kind"] == "failed" for event in events)
                self._events += [(node, event) for event in events]

    def take_events(self) -> Events:
        events, self._events = self._events, []
        return events
