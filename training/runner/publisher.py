"""Copies the journal of a node in a scheduler's job to the store, page by page."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from pathlib import Path

from ..formats.events import JournalTail, json_line
from ..formats.launch import JOURNALS, page_key
from ..formats.storage import Storage
from .diagnosis import Failure
from .peers import in_thread

_PAGE_SECONDS = 2.0
# A page is written anew as it grows, so that teardown has few files to delete.
_PAGE_BYTES = 128 << 10


class Publisher:
    def __init__(self, attempt: Path, store: Storage, folder: str, node: str) -> None:
        self._tail, self._store, self._is_done = JournalTail(attempt), store, threading.Event()
        # A node that the scheduler restarts begins another journal.
        self._key = f"{folder}/{JOURNALS}/{node}@{time.time_ns()}"
        self._publishing = in_thread(self._publish)

    def finish(self) -> None:
        self._is_done.set()
        self._publishing.result()

    def _publish(self) -> None:
        number, page, stored, is_last, pause = 0, b"", 0, False, 0.1
        while not is_last:
            is_last, pause = self._is_done.wait(pause), _PAGE_SECONDS
            page += b"".join(map(json_line, self._tail.new_events()))
            # Events that cannot be stored now wait for the next turn.
            with suppress(OSError, Failure):
                if len(page) > stored:
                    self._store.write(page_key(self._key, number), page)
                    stored = len(page)
                if stored >= _PAGE_BYTES:
                    number, page, stored = number + 1, b"", 0
