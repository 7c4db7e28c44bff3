"""Keeps a machine's journal and heartbeat in the store."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import replace

from ..formats.events import JOURNAL, Journal
from ..formats.launch import Launch, report_key
from ..formats.reports import PAGE_BYTES, Heartbeat, NodeReport
from ..formats.storage import Storage
from .diagnosis import Failure
from .machine import Host
from .outage import patiently
from .peers import in_thread

_BEAT_SECONDS = 5.0


class Reporter:
    def __init__(self, launch: Launch, host: Host, store: Storage) -> None:
        self._launch, self._host, self._attempt = launch, host, host.attempt(launch.number)
        name = launch.nodes[host.rank].name
        self._report = NodeReport(store, report_key(launch.keys.attempt, name))
        self._offset, self._is_done = 0, threading.Event()
        self._beating = in_thread(self._keep_beating)

    def finish(self, last: Heartbeat) -> None:
        self._is_done.set()
        self._beating.result()
        with suppress(Failure, OSError):
            patiently(lambda: self._send(last), self._launch, self._host, Journal(self._attempt))

    def _keep_beating(self) -> None:
        while not self._is_done.is_set():
            with suppress(Failure, OSError):
                self._send(Heartbeat(0))
            self._is_done.wait(_BEAT_SECONDS)

    def _send(self, heartbeat: Heartbeat) -> None:
        with (path := self._attempt / JOURNAL).open("rb") as journal:
            size = path.stat().st_size
            while self._offset < size:
                number = self._offset // PAGE_BYTES
                journal.seek(number * PAGE_BYTES)
                self._report.write_page(number, page := journal.read(PAGE_BYTES))
                self._offset = number * PAGE_BYTES + len(page)
        self._report.beat(replace(heartbeat, at=self._host.now()))
