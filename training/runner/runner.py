"""Runs one node's part of an attempt, from the rendezvous to its last event."""

from __future__ import annotations

import os
import socket
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

from ..formats.events import JOURNAL, Cause, Journal, redactor
from ..formats.grant import Grant
from ..formats.launch import Launch, report_key
from ..formats.reports import Heartbeat
from ..formats.storage import FolderStorage, Storage
from .bucket import BucketStorage
from .diagnosis import Failure, as_failure
from .fence import FencedStorage
from .leader import Leader
from .machine import NodeInfo, free_port
from .meeting import Meeting
from .objects import Refused
from .peers import Channel, Peers, accept_workers, connect_to_leader, in_thread, listen, reachable
from .relay import SOCKET, RelayStorage
from .rented import start_ending
from .reporter import MACHINE_SECONDS, Reporter
from .worker import Worker

_FINISH_SECONDS = 60
_LEADER_SECONDS = 30


class Runner:
    def __init__(self, launch: Launch, host: NodeInfo) -> None:
        """Set up a node's runner. The leader starts listening at `host.port`."""
        self._launch, self._host, self._name = launch, host, launch.nodes[host.rank].name
        self._journal = Journal(host.attempt(launch.number))
        self._cause: Cause | None = None
        self.has_lost_leader = False
        first, *others = host.salvaging or range(len(launch.nodes))
        self._leads, self._others = host.rank == first, {at: launch.nodes[at].name for at in others}
        if self._leads and others:
            host.port = host.port or free_port()
            is_local = host.addresses and host.leader.startswith("127.")
            self._server = listen(host.leader if is_local else "", host.port)

    def run(self, store: Storage, flush: Callable[[Heartbeat], None]) -> Heartbeat:
        """Run the attempt on this node, and return how it has ended.

        The end of one node may end all others, so `flush` is called before any has ended.
        """
        channels: list[Channel] = []
        outcome: dict[str, Any] = {}
        try:
            outcome = self._lead(store) if self._leads else self._work(store, channels)
        except Exception as error:
            self._report(as_failure(error, self._name))
        # With no word from the leader, the cause is that it was lost.
        outcome = {"is_saved": False, "cause": self._cause or "transient", **outcome}
        is_salvage = bool(self._host.salvaging)
        self._journal.tell("finished", is_saved=outcome["is_saved"], is_salvage=is_salvage)
        flush(last := Heartbeat(self._host.now(), has_ended=True, **outcome))
        for channel in channels:
            # A failing node's exit ends a scheduler's whole job, so the leader's has to come first.
            channel.close(_LEADER_SECONDS if last.cause and not self.has_lost_leader else 0)
        return last

    def _work(self, store: Storage, channels: list[Channel]) -> dict[str, Any]:
        host, token = self._host, self._launch.token
        leader = connect_to_leader(
            host.leader, host.port, host.rank, token, host.rendezvous_seconds, self._waiting(store)
        )
        channels.append(leader)
        outcome = Worker(self._launch, host, store, leader).serve()
        self.has_lost_leader = not outcome
        return outcome

    def _lead(self, store: Storage) -> dict[str, Any]:
        launch, host, others = self._launch, self._host, {}
        if self._others:
            with self._server as server:
                seconds, waiting = host.rendezvous_seconds, self._waiting(store)
                others = accept_workers(server, self._others, launch.token, seconds, waiting)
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
        outcome = {"cause": self._cause, "is_saved": leader.is_saved}
        # The others answer by closing their connections, once they have flushed.
        calls = dict(zip(peers.ranks, peers.call_all("finish", **outcome), strict=True))
        futures.wait([own, *(calls[rank] for rank in others)], _FINISH_SECONDS)
        return outcome

    def _waiting(self, store: Storage) -> Callable[[str], None]:
        # On machines, the controller starts all runners at once, and a short deadline will do.
        if self._host.is_verified:
            return lambda _: None
        return Meeting(self._launch, self._host, store, self._journal).keep_waiting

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
        self._cause = failure.cause
        text = redactor(self._host.secrets.values())(str(failure))
        self._journal.tell("failed", **failure.fields() | {"text": text})
        # For a platform's own log.
        print(text, flush=True)


def start_detached(
    launch: str, host: dict[str, Any], store: dict[str, Any], now: float
) -> dict[str, Any]:
    """Start a runner in the background.

    Return the leader's port, and its journal offset. `store` has its `location`, whether the node
    `sees` that as a folder, and else maybe a `grant` with the `sizes` of the run's files. If that
    is of no use here, the answer has the `problem`. If it may yet come to hold, nothing is started,
    and the answer says that it `is_early`.
    """
    document, node = Launch.load(launch.encode()), NodeInfo(**host, clock_offset=time.time() - now)
    attempt = node.attempt(document.number)
    attempt.mkdir(0o700, parents=True, exist_ok=True)
    os.chdir(attempt)
    Path(JOURNAL).touch(0o600)
    offset, problem = Path(JOURNAL).stat().st_size, None
    try:
        direct = _direct(document, node, store)
    except Failure as failure:
        if isinstance(failure, Refused) and failure.status == 403 and failure.cause == "transient":
            return {"is_early": True}
        direct, problem = None, str(failure)
    # This socket accepts connections for exactly as long as the runner lives.
    Path(SOCKET).unlink(missing_ok=True)
    server = socket.create_server(SOCKET, family=socket.AF_UNIX)
    runner, journal = Runner(document, node), Journal(attempt)
    if os.fork():
        return {"port": node.port, "offset": offset, "problem": problem}
    try:
        os.setsid()
        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        relay = RelayStorage(server, store["location"], store["sizes"], journal)
        if isinstance(direct, BucketStorage):
            in_thread(direct.keep_renewing, relay.new_grant)
        storage, trains = direct or relay, document.purpose == "train"
        if trains:
            storage = FencedStorage(storage, document.keys, node.now)
        if direct and trains and not node.salvaging:
            _run_unattended(runner, document, node, storage)
        else:
            runner.run(storage, lambda _: None)
    except BaseException:
        journal.note(traceback.format_exc())
    finally:
        os._exit(0)


def _direct(launch: Launch, host: NodeInfo, store: dict[str, Any]) -> Storage | None:
    if store["sees"]:
        return FolderStorage(Path(store["location"]), is_in_use=True)
    if not store["grant"]:
        return None
    bucket = BucketStorage(launch, host, Grant(**store["grant"]), store["location"], store["sizes"])
    bucket.try_out(report_key(launch.keys.attempt, f"{launch.nodes[host.rank].name}/trial"))
    return bucket


def _run_unattended(runner: Runner, launch: Launch, host: NodeInfo, store: Storage) -> None:
    """Run the attempt, report to the store, and end the machine once all is stored."""
    last = runner.run(store, Reporter(launch, host, store, MACHINE_SECONDS).finish)
    # A worker alone holds no whole checkpoint.
    if host.ends_after is not None and (last.is_saved or runner.has_lost_leader):
        is_kept = last.cause not in (None, "limit")
        start_ending(host, host.ends_after + launch.keep_seconds * is_kept)
