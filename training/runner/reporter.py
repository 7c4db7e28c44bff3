"""Keeps a node's journal and heartbeat in the store."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import replace

from ..formats.events import JOURNAL, Journal, json_line
from ..formats.launch import Launch
from ..formats.reports import Heartbeat, ReportWriter
from ..formats.storage import Storage
from .diagnosis import Failure
from .machine import NodeInfo
from .outage import patiently
from .peers import in_thread

# A controller follows a machine over SSH, and a scheduler's job only through the store.
MACHINE_SECONDS, JOB_SECONDS = 5.0, 2.0


class Reporter:
    def __init__(self, launch: Launch, host: NodeInfo, store: Storage, seconds: float) -> None:
        """Report every `seconds`, from now until `finish`."""
        self._launch, self._host, self._attempt = launch, host, host.attempt(launch.number)
        self._writer = ReportWriter(store, launch.keys.attempt, launch.nodes[host.rank].name)
        if patiently(self._writer.continue_stored, launch, host, Journal(self._attempt)):
            self._writer.append(json_line({"kind": "restarted", "time": host.now()}))
        self._offset, self._is_done = 0, threading.Event()
        self._beating = in_thread(self._keep_beating, seconds)

    def finish(self, last: Heartbeat) -> None:
        """Store the last events, which say why the attempt has ended. An outage is waited out."""
        self._is_done.set()
        self._beating.result()
        with suppress(Failure, OSError):
            patiently(lambda: self._send(last), self._launch, self._host, Journal(self._attempt))

    def _keep_beating(self, seconds: float) -> None:
        while not self._is_done.is_set():
            with suppress(Failure, OSError):
                self._send(Heartbeat(0))
            self._is_done.wait(seconds)

    def _send(self, heartbeat: Heartbeat) -> None:
        with (self._attempt / JOURNAL).open("rb") as journal:
            journal.seek(self._offset)
            new = journal.read()
        self._writer.append(lines := new[: new.rfind(b"\n") + 1])
        self._offset += len(lines)
        self._writer.store(replace(heartbeat, at=self._host.now(), folder=self._host.folder))
