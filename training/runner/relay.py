"""Implements the store for a node that cannot reach it, by relaying calls to the controller.

A call waits for as long as no controller is connected, and training goes on meanwhile.
"""

from __future__ import annotations

import base64
import itertools
import os
import shutil
import socket
import sys
import threading
import urllib.request
from concurrent.futures import Future
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

from ..formats.events import Journal, JournalTail, json_line
from ..formats.files import replacing
from ..formats.grant import Grant
from .diagnosis import Failure
from .peers import Channel, in_thread
from .unlisted import Unlisted

# In the attempt's folder, and opened from there, since a socket's path has to be short.
SOCKET = "runner.sock"
_POLL_SECONDS = 0.05
_BEATS_APART = 20
_BATCH_BYTES = 1 << 18
_FETCH_TIMEOUT_SECONDS = 30


class RelayStorage(Unlisted):
    def __init__(
        self, server: socket.socket, location: str, sizes: dict[str, int], journal: Journal
    ) -> None:
        super().__init__(sizes)
        self._location, self._journal = location, journal
        self._ids, self._lock = itertools.count(), threading.Lock()
        self._waiting: dict[int, tuple[dict[str, Any], Future[dict[str, Any]]]] = {}
        self._channel: Channel | None = None
        self._takes_urls, self._said = True, set[str]()
        in_thread(self._accept, server)

    def url(self, key: str) -> str:
        return f"{self._location}/{key}"

    def read(self, key: str) -> bytes | None:
        data = self._call("read", key)
        return None if data is None else base64.b64decode(data)

    def write(self, key: str, data: bytes) -> None:
        self._call("write", key, data=base64.b64encode(data).decode())
        self.expect({key: len(data)})

    def upload(self, path: Path, key: str) -> None:
        size = path.stat().st_size
        self._call("upload", key, path=str(path))
        self.expect({key: size})

    def download(self, key: str, path: Path) -> None:
        # For a shard in a bucket, the answer may be a URL in place of the file.
        if not (url := self._call("download", key, path=str(path), takes_url=self._takes_urls)):
            return
        try:
            with (
                urllib.request.urlopen(url, timeout=_FETCH_TIMEOUT_SECONDS) as response,
                replacing(path, durable=False) as scratch,
                scratch.open("wb") as file,
            ):
                shutil.copyfileobj(response, file)
                if response.length:
                    raise HTTPException("the download was cut short")
            self._say_once("fetching its shards straight from the bucket")
        except (OSError, HTTPException) as error:
            self._takes_urls = False
            self._say_once(f"cannot fetch from the bucket ({error}), so the controller sends them")
            self.download(key, path)

    def delete(self, key: str) -> None:
        # A needless delete could be carried out late, when a later attempt has stored there.
        if doomed := self._at_or_below(key):
            self._call("delete", key)
            self._forget(doomed)

    def new_grant(self) -> Grant:
        return Grant(**self._call("grant", ""))

    def _call(self, method: str, key: str, **arguments: Any) -> Any:
        future: Future[dict[str, Any]] = Future()
        with self._lock:
            request = {"id": next(self._ids), "method": method, "key": key, **arguments}
            self._waiting[request["id"]], channel = (request, future), self._channel
        if channel:
            channel.send(request)
        reply = future.result()
        if "missing" in reply:
            raise FileNotFoundError(reply["missing"])
        if "failure" in reply:
            raise Failure(**reply["failure"])
        return reply["result"]

    def _accept(self, server: socket.socket) -> None:
        """Accept connections, and resend pending requests on each. Every call is safe to repeat."""
        while True:
            channel = Channel(server.accept()[0])
            with self._lock:
                self._channel, unanswered = channel, list(self._waiting.values())
            in_thread(self._listen, channel)
            for request, _ in unanswered:
                channel.send(request)

    def _listen(self, channel: Channel) -> None:
        for reply in channel:
            with self._lock:
                waiting = self._waiting.pop(reply["id"], None)
            if waiting:
                waiting[1].set_result(reply)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._journal.note(text)


def bridge(attempt: Path, offset: str) -> None:
    """Connect a controller, on standard input and output, to the runner and its journal.

    It prints the runner's requests, and batches of events. The last batch says `is_over`.
    """
    tail, printing, is_over = JournalTail(attempt, int(offset)), threading.Lock(), threading.Event()
    connection = socket.socket(socket.AF_UNIX)

    def send(line: bytes) -> None:
        with printing:
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()

    def pass_requests() -> None:
        with suppress(OSError):
            for line in connection.makefile("rb"):
                send(line if line.endswith(b"\n") else b"")
        is_over.set()

    def pass_replies() -> None:
        while data := os.read(0, 1 << 16):
            with suppress(OSError):
                connection.sendall(data)
        os._exit(0)

    # A line of its own, in case the login shell has printed something.
    send(b"\n")
    try:
        os.chdir(attempt)
        connection.connect(SOCKET)
    except OSError:
        is_over.set()
    else:
        in_thread(pass_requests)
        in_thread(pass_replies)
    for turn in itertools.count():
        # Asked first, because the runner writes its last events before it ends.
        has_ended, before = is_over.is_set(), tail.offset
        events = tail.new_events(_BATCH_BYTES)
        is_current = tail.offset - before < _BATCH_BYTES // 2
        is_last = has_ended and is_current
        if events or is_last or turn % _BEATS_APART == 0:
            state = {"offset": tail.offset, "is_current": is_current, "is_over": is_last}
            send(json_line({"events": events, **state}))
        if is_last:
            os._exit(0)
        if is_current:
            is_over.wait(_POLL_SECONDS)
