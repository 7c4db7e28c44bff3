"""One node's runner, from the rendezvous to its last event."""

from __future__ import annotations

import os
import socket
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

from ..formats.events import JOURNAL, Journal, redactor
from ..formats.launch import Launch
from ..formats.storage import FolderStorage, Storage
from .diagnosis import Failure, as_failure
from .leader import Leader
from .machine import Host, free_port
from .peers import Channel, Peers, accept_workers, connect_to_leader, in_thread, reachable
from .relay import SOCKET, Relay
from .worker import Worker

_FINISH_SECONDS = 60


class Runner:
    def __init__(self, launch: Launch, host: Host) -> None:
        """The leader listens from here on, at `host.port`."""
        self._launch, self._host, self._name = launch, host, launch.nodes[host.rank].name
        self._journal = Journal(host.attempt(launch.number))
        first, *others = host.salvaging or range(len(launch.nodes))
        self._leads, self._others = host.rank == first, {at: launch.nodes[at].name for at in others}
        if self._leads and others:
            host.port = host.port or free_port()
            is_local = host.addresses and host.leader.startswith("127.")
            self._server = socket.create_server((host.leader if is_local else "", host.port))

    def run(self, store: Storage, flush: Callable[[], None] = lambda: None) -> bool:
        """Returns whether the attempt has succeeded.

        The end of one node may end all others, so `flush` is called before any has ended.
        """
        channels: list[Channel] = []
        outcome: dict[str, Any] = {}
        try:
            outcome = self._lead(store) if self._leads else self._work(store, channels)
        except Exception as error:
            self._report(as_failure(error, self._name))
        self._journal.tell("finished", is_saved=outcome.get("is_saved", False))
        flush()
        for channel in channels:
            channel.close()
        return bool(outcome.get("succeeded"))

    def _work(self, store: Storage, channels: list[Channel]) -> dict[str, Any]:
        host, token = self._host, self._launch.token
        leader = connect_to_leader(
            host.leader, host.port, host.rank, token, host.rendezvous_seconds
        )
        channels.append(leader)
        return Worker(self._launch, host, store, leader).serve()

    def _lead(self, store: Storage) -> dict[str, Any]:
        launch, host, others = self._launch, self._host, {}
        if self._others:
            with self._server as server:
                others = accept_workers(server, self._others, launch.token, host.rendezvous_seconds)
        sockets = [others[rank].socket for rank in sorted(others)]
        addresses = ["127.0.0.1", *(each.getpeername()[0] for each in sockets)]
        addresses = reachable(addresses, [each.getsockname()[0] for each in sockets])
        near, far = map(Channel, socket.socketpair())
        own = in_thread(Worker(launch, host, store, far).serve)
        peers = Peers({host.rank: near, **others}, [each.name for each in launch.nodes])
        leader = Leader(launch, host, store, peers)
        succeeded = self._attempt(
            leader.salvage if host.salvaging else lambda: leader.lead(addresses)
        )
        if not succeeded and not leader.is_saved and not host.salvaging:
            self._attempt(leader.save, is_first_failure=False)
        outcome = {"succeeded": succeeded, "is_saved": leader.is_saved}
        # The others answer by closing their connections, once they have flushed.
        calls = dict(zip(peers.ranks, peers.call_all("finish", **outcome), strict=True))
        futures.wait([own, *(calls[rank] for rank in others)], _FINISH_SECONDS)
        return outcome

    def _attempt(self, work: Callable[[], None], is_first_failure: bool = True) -> bool:
        try:
            work()
        except Exception as error:
            failure = error if isinstance(error, Failure) else as_failure(error, self._name)
            if is_first_failure:
                self._report(failure)
            else:
                self._journal.note(f"What training has left could not be stored: {failure}")
            return False
        return True

    def _report(self, failure: Failure) -> None:
        text = redactor(self._host.secrets.values())(str(failure))
        self._journal.tell("failed", **failure.fields() | {"text": text})
        # For a platform's own log.
        print(text, flush=True)


def start_detached(
    launch: str, host: dict[str, Any], store: str, sees_store: bool, now: float
) -> dict[str, int]:
    """For a controller. Returns the leader's port, and where its events begin in the journal."""
    document, node = Launch.load(launch.encode()), Host(**host, clock_offset=time.time() - now)
    attempt = node.attempt(document.number)
    attempt.mkdir(0o700, parents=True, exist_ok=True)
    os.chdir(attempt)
    Path(JOURNAL).touch(0o600)
    offset = Path(JOURNAL).stat().st_size
    # This socket accepts connections for exactly as long as the runner lives.
    Path(SOCKET).unlink(missing_ok=True)
    server = socket.create_server(SOCKET, family=socket.AF_UNIX)
    runner, journal = Runner(document, node), Journal(attempt)
    if os.fork():
        return {"port": node.port, "offset": offset}
    try:
        os.setsid()
        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        relay = Relay(server, store, journal)
        runner.run(FolderStorage(Path(store)) if sees_store else relay)
    except BaseException:
        journal.note(traceback.format_exc())
    finally:
        os._exit(0)
