"""Connects the leader to each node's runner, so that it can call their methods.

torch's own rendezvous cannot serve here, since a node may have no torch.
"""

from __future__ import annotations

import hmac
import ipaddress
import itertools
import json
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from ..formats.events import Event, json_line
from .diagnosis import Failure

_HELLO_SECONDS = 10
_PING_SECONDS = 30
# A worker gives up a leader that is still connected, and has said nothing for so long.
SILENCE_SECONDS = 600
# A peer that has lost power is noticed after three minutes.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 12}


class Channel:
    """A socket that carries JSON lines. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for name in _KEEPALIVE.keys() & vars(socket).keys():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    def send(self, message: dict[str, Any]) -> None:
        # Whoever reads notices that the connection has ended.
        with self._sending, suppress(OSError):
            self.socket.sendall(json_line(message))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with suppress(OSError, ValueError):
            yield from map(json.loads, self._lines)

    def close(self, linger_seconds: float = 0) -> None:
        """End the connection, and wait at most so long for the other side to end it too."""
        with suppress(OSError):
            if linger_seconds:
                self.socket.shutdown(socket.SHUT_WR)
                self.socket.settimeout(linger_seconds)
                while self.socket.recv(1 << 16):
                    pass
            self.socket.shutdown(socket.SHUT_RDWR)


class Peers:
    """The leader's end. Its own node is a peer like any other."""

    def __init__(self, channels: dict[int, Channel], names: list[str]) -> None:
        self.ranks = sorted(channels)
        # Each node's events, and None once its runner is gone.
        self.events: queue.SimpleQueue[tuple[int, Event | None]] = queue.SimpleQueue()
        self._channels, self._names, self._ids = channels, names, itertools.count()
        self._calls: dict[int, dict[int, Future[Any]]] = {rank: {} for rank in channels}
        self._lock = threading.Lock()
        # Set whenever a call has gone to a node that is lost.
        self.has_failed_a_call = False
        for rank in channels:
            in_thread(self._listen, rank)
        in_thread(self._keep_pinging)

    def call(self, rank: int, method: str, **arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if rank not in self._calls:
                future.set_exception(self._gone(rank))
                return future
            self._calls[rank][number := next(self._ids)] = future
        self._channels[rank].send({"id": number, "method": method, "arguments": arguments})
        return future

    def call_all(self, method: str, **arguments: Any) -> list[Future[Any]]:
        return [self.call(rank, method, **arguments) for rank in self.ranks]

    def _keep_pinging(self) -> None:
        while True:
            time.sleep(_PING_SECONDS)
            # A worker that has finished waits for silence.
            for rank in list(self._calls):
                self._channels[rank].send({"method": "ping"})

    def _listen(self, rank: int) -> None:
        for message in self._channels[rank]:
            if "id" not in message:
                self.events.put((rank, message))
            elif "failure" in message:
                self._calls[rank].pop(message["id"]).set_exception(Failure(**message["failure"]))
            else:
                self._calls[rank].pop(message["id"]).set_result(message["result"])
        with self._lock:
            unanswered = self._calls.pop(rank)
        self.events.put((rank, None))
        for future in unanswered.values():
            future.set_exception(self._gone(rank))

    def _gone(self, rank: int) -> Failure:
        self.has_failed_a_call = True
        return Failure(f"{self._names[rank]}: its processes have vanished", "transient")


def listen(address: str, port: int) -> socket.socket:
    """Listen at an address or, if that is empty, at all of this node's, in IPv4 and IPv6."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server((address, port))


def accept_workers(
    server: socket.socket,
    awaited: dict[int, str],
    token: str,
    seconds: float,
    keep_waiting: Callable[[str], None] = lambda _: None,
) -> dict[int, Channel]:
    """Accept a connection from each awaited node. `awaited` has their names by rank.

    Meanwhile `keep_waiting` is told what is missing, and may raise.
    """
    channels: dict[int, Channel] = {}
    deadline = time.monotonic() + seconds
    while absent := [name for rank, name in awaited.items() if rank not in channels]:
        try:
            server.settimeout(min(max(deadline - time.monotonic(), 0.01), 1))
            connection = server.accept()[0]
        except TimeoutError:
            problem = f"{', '.join(absent)} did not connect to its port {server.getsockname()[1]}"
            if time.monotonic() >= deadline:
                remedy = "Allow all TCP traffic between the nodes."
                raise Failure(
                    f"{problem} in {seconds:.0f} seconds. {remedy}", "transient"
                ) from None
            keep_waiting(problem)
            continue
        # Something else may connect, such as a load balancer's health check.
        with suppress(OSError, ValueError):
            connection.settimeout(_HELLO_SECONDS)
            hello = connection.recv(len(token) + 8, socket.MSG_WAITALL)
            if hmac.compare_digest(hello[:-8], token.encode()) and int(hello[-8:]) in awaited:
                connection.settimeout(None)
                channels[int(hello[-8:])] = Channel(connection)
    return channels


def connect_to_leader(
    address: str,
    port: int,
    rank: int,
    token: str,
    seconds: float,
    keep_waiting: Callable[[str], None] = lambda _: None,
) -> Channel:
    deadline = time.monotonic() + seconds
    while True:
        try:
            connection = socket.create_connection((address, port), _HELLO_SECONDS)
            connection.sendall(b"%s%08d" % (token.encode(), rank))
        except OSError as error:
            problem = f"the first node cannot be reached at {address}:{port} ({error})"
            if time.monotonic() > deadline:
                raise Failure(problem, "transient") from None
            keep_waiting(problem)
            time.sleep(0.5)
        else:
            # The leader speaks once all nodes are there.
            connection.settimeout(seconds + SILENCE_SECONDS)
            return Channel(connection)


def reachable(addresses: list[str], called_at: list[str]) -> list[str]:
    """Replace loopback addresses with the leader's own, which other machines can reach."""
    outer = (each for each in map(_parsed, called_at) if not each.is_loopback)
    own = next(outer, "127.0.0.1")
    return [str(own if each.is_loopback else each) for each in map(_parsed, addresses)]


def _parsed(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(text)
    # A socket that takes both families shows an IPv4 peer as ::ffff:10.0.0.7.
    return getattr(address, "ipv4_mapped", None) or address


_Result = TypeVar("_Result")


def in_thread(function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
    # Not an executor: Python joins its threads at exit, and these may wait on a socket.
    future: Future[_Result] = Future()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
