"""Copies a node's journal and heartbeat through the store, for when nobody can ask the node.

Buckets and volumes cannot append, so the journal is cut into pages, and the last one is rewritten
as it grows. Reading needs no listing, which a node's grant does not allow.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from .events import Cause, Event, JournalParser
from .files import FormatError, dump_versioned, load_versioned
from .launch import report_key
from .storage import Storage

FORMAT = 1
# All pages but the last have just this size, so an offset names its page.
PAGE_BYTES = 1 << 18
_RECENT_SECONDS = 60


@dataclass(frozen=True)
class Heartbeat:
    # By the controller's clock, in seconds since 1970.
    at: float
    # These three are set in a runner's last heartbeat.
    has_ended: bool = False
    is_saved: bool = False
    cause: Cause | None = None
    # How much of the journal was stored before it. A shared file system may show that only later.
    journal_bytes: int = 0
    # The node's own folder, in which a shell starts.
    folder: str = ""

    def is_recent(self, now: float) -> bool:
        return now - self.at < _RECENT_SECONDS

    @property
    def is_final(self) -> bool:
        """Return whether the runner has ended in a way that starting it again would not change."""
        return self.has_ended and self.cause in (None, "permanent", "limit")


def heartbeat_key(attempt: str, node: str) -> str:
    return report_key(attempt, f"{node}/heartbeat")


def read_heartbeat(store: Storage, attempt: str, node: str) -> Heartbeat | None:
    # A volume may show a file that is half written.
    with suppress(FormatError):
        if data := store.read(heartbeat_key(attempt, node)):
            return Heartbeat(**load_versioned(data, FORMAT, "A node's heartbeat"))
    return None


class ReportWriter:
    def __init__(self, store: Storage, attempt: str, node: str) -> None:
        self._store, self._attempt, self._node = store, attempt, node
        self._number, self._page, self._stored = 0, b"", 0

    def continue_stored(self) -> bool:
        """Append to what an earlier start of this node has stored. Return whether there was one."""
        while len(page := self._store.read(self._key) or b"") == PAGE_BYTES:
            self._number += 1
        self._page, self._stored = page, len(page)
        if has_earlier := bool(page or self._number):
            # Its last line may be torn.
            self.append(b"\n")
        return has_earlier

    def append(self, lines: bytes) -> None:
        self._page += lines

    def store(self, heartbeat: Heartbeat) -> None:
        """Store what has been appended, and then the heartbeat. It can be repeated if it fails."""
        while len(self._page) > self._stored:
            self._store.write(self._key, page := self._page[:PAGE_BYTES])
            self._stored = len(page)
            if self._stored == PAGE_BYTES:
                self._number, self._page, self._stored = (
                    self._number + 1,
                    self._page[len(page) :],
                    0,
                )
        heartbeat = replace(heartbeat, journal_bytes=self._number * PAGE_BYTES + self._stored)
        key = heartbeat_key(self._attempt, self._node)
        self._store.write(key, dump_versioned(asdict(heartbeat), FORMAT))

    @property
    def _key(self) -> str:
        return _page_key(self._attempt, self._node, self._number)


class ReportReader:
    def __init__(self, store: Storage, attempt: str, node: str) -> None:
        self._store, self._attempt, self._node = store, attempt, node
        # How much of the journal has been read, here or from the node itself.
        self.offset = 0
        self.heartbeat: Heartbeat | None = None

    @property
    def has_ended(self) -> bool:
        """Return whether the runner has ended, and all its events have been read."""
        beat = self.heartbeat
        return beat is not None and beat.has_ended and self.offset >= beat.journal_bytes

    def read_heartbeat(self) -> Heartbeat | None:
        self.heartbeat = read_heartbeat(self._store, self._attempt, self._node) or self.heartbeat
        return self.heartbeat

    def read_events(self) -> list[Event]:
        """Read the heartbeat, and return the events that are new."""
        beat = self.read_heartbeat()
        if beat is None or self.offset >= beat.journal_bytes:
            return []
        data = b""
        for number in range(self.offset // PAGE_BYTES, beat.journal_bytes // PAGE_BYTES + 1):
            page = self._store.read(_page_key(self._attempt, self._node, number)) or b""
            data += page
            if len(page) < PAGE_BYTES:
                break
        data = data[self.offset % PAGE_BYTES :]
        lines = data[: data.rfind(b"\n") + 1]
        self.offset += len(lines)
        return JournalParser().feed(lines)


def _page_key(attempt: str, node: str, number: int) -> str:
    return report_key(attempt, f"{node}/{number:09d}")
