"""Reads the journals that a managed job's runners store, page by page."""

from __future__ import annotations

from gpuflow.core.store import Store
from gpuflow.infra.targets.base import Events
from gpuflow.training.formats.events import Event, JournalParser
from gpuflow.training.formats.launch import FINAL_CAUSES, JOURNALS, page_key


class JournalReader:
    def __init__(self, store: Store, attempt_key: str) -> None:
        self._store, self._folder = store, f"{attempt_key}/{JOURNALS}"
        # By the journal's name, which is its node's and a time: a page, and how much of it is read.
        self._read: dict[str, tuple[int, JournalParser]] = {}
        self._events: Events = []
        self._failed: set[str] = set()
        self.causes: set[str] = set()
        self.last_time: float | None = None
        # A runner has said so, and has then stored what was left.
        self.has_failed_for_good = False
        # Whether all nodes have met, at any time.
        self.have_met = False
        # By the node, if its last runner has ended: why it has failed, or None.
        self.outcomes: dict[str, str | None] = {}
        self._last_causes: dict[str, str] = {}

    @property
    def has_begun(self) -> bool:
        return bool(self._read)

    @property
    def nodes(self) -> set[str]:
        """Those whose runners have started."""
        return {journal.partition("@")[0] for journal in self._read}

    def read_on(self) -> None:
        for journal in self._store.children(self._folder):
            node = journal.partition("@")[0]
            if journal not in self._read:
                if node in self.nodes:
                    self._events.append((node, {"kind": "restarted"}))
                    self.outcomes.pop(node, None)
                    self._last_causes.pop(node, None)
                self._read[journal] = 0, JournalParser()
            self._read_pages(journal, node)

    def take_events(self) -> Events:
        events, self._events = self._events, []
        return events

    def _read_pages(self, journal: str, node: str) -> None:
        """The last page grows, and may be seen half written. One with a successor is whole."""
        while True:
            (number, parser), folder = self._read[journal], f"{self._folder}/{journal}"
            is_whole = self._store.read(page_key(folder, number + 1)) is not None
            page = self._store.read(page_key(folder, number)) or b""
            for event in parser.feed(page[parser.offset :]):
                self._hear(node, event)
            if not is_whole:
                return
            self._read[journal] = number + 1, JournalParser()

    def _hear(self, node: str, event: Event) -> None:
        self._events.append((node, event))
        self.last_time = max(self.last_time or 0, event["time"])
        if event["kind"] == "failed":
            self.causes.add(cause := event.get("cause", ""))
            self._failed |= {node} if cause in FINAL_CAUSES else set()
            self._last_causes[node] = cause
        elif event["kind"] == "finished":
            self.outcomes[node] = self._last_causes.get(node)
        self.have_met |= event["kind"] == "reached"
        self.has_failed_for_good |= event["kind"] == "finished" and node in self._failed
