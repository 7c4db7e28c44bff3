"""What a machine that reaches the store keeps there of itself, for when nobody can ask it."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass

from .events import Cause
from .files import dump_versioned, load_versioned
from .storage import Storage

FORMAT = 1
# The journal is cut into pages of just this size, so an offset names its page. The last one grows.
PAGE_BYTES = 1 << 18
_RECENT_SECONDS = 60


@dataclass(frozen=True)
class Heartbeat:
    # By the controller's clock, in seconds since 1970.
    at: float
    # These are set in its last one, which follows the whole journal.
    has_ended: bool = False
    is_saved: bool = False
    cause: Cause | None = None

    def is_recent(self) -> bool:
        return time.time() - self.at < _RECENT_SECONDS

    @property
    def is_final(self) -> bool:
        """Whether all is stored, and another attempt would be of no use."""
        return self.has_ended and self.is_saved and self.cause in (None, "permanent", "limit")


class NodeReport:
    def __init__(self, store: Storage, folder: str) -> None:
        self._store, self._folder = store, folder

    def beat(self, heartbeat: Heartbeat) -> None:
        self._store.write(f"{self._folder}/heartbeat", dump_versioned(asdict(heartbeat), FORMAT))

    def heartbeat(self) -> Heartbeat | None:
        data = self._store.read(f"{self._folder}/heartbeat")
        return Heartbeat(**load_versioned(data, FORMAT, "A node's heartbeat")) if data else None

    def write_page(self, number: int, data: bytes) -> None:
        self._store.write(f"{self._folder}/{number:09d}", data)

    def read_journal(self, offset: int) -> bytes:
        """Its whole lines, from that offset on."""
        pages: list[bytes] = []
        while not pages or len(pages[-1]) == PAGE_BYTES:
            number = offset // PAGE_BYTES + len(pages)
            pages.append(self._store.read(f"{self._folder}/{number:09d}") or b"")
        data = b"".join(pages)[offset % PAGE_BYTES :]
        return data[: data.rfind(b"\n") + 1]
