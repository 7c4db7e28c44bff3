"""Finds how a host is reached: by the controller over SSH, and by the other nodes."""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import asyncssh

from gpuflow.core.errors import GpuflowError, Unreachable
from gpuflow.core.job.logins import parse_login
from gpuflow.core.job.targets import Host

_CONNECT_SECONDS = 15
# A link that drops every packet is noticed after about this many seconds, times four.
_KEEPALIVE_SECONDS = 4
_REFUSALS = asyncssh.HostKeyNotVerifiable, asyncssh.PermissionDenied, asyncssh.KeyExchangeFailed


@dataclass(frozen=True)
class Route:
    """The way to reach a host. The SSH configuration and the agent supply what is left out."""

    login: str
    key: str | None = None
    known_hosts: str | None = None
    config: str | None = None
    jump: str | None = None
    # In place of all those, for a machine that we made: our key for it, and its public host key.
    pinned: tuple[asyncssh.SSHKey, asyncssh.SSHKey] | None = None


async def connect(name: str, route: Route) -> asyncssh.SSHClientConnection:
    jump = None
    if route.jump:
        through = replace(route, login=route.jump, jump=None)
        jump = await connect(f"{name}'s jump host {route.jump}", through)
    try:
        connection = await _connect(name, route, jump)
    except BaseException:
        if jump:
            jump.abort()
        raise
    if jump:
        # So that closing the one closes the other.
        connection.set_tunnel(jump)
    return connection


async def _connect(
    name: str, route: Route, jump: asyncssh.SSHClientConnection | None
) -> asyncssh.SSHClientConnection:
    user, host, port = parse_login(route.login)
    given = {
        "username": user,
        "port": port,
        "tunnel": jump,
        "client_keys": route.key and [route.key],
        "known_hosts": route.known_hosts,
        "config": route.config and [route.config],
    }
    arguments: dict[str, Any] = {key: value for key, value in given.items() if value}
    if route.pinned:
        key, host_key = route.pinned
        arguments |= {"client_keys": [key], "known_hosts": ([host_key], [], [])}
        arguments |= {"config": None, "agent_path": None}
    arguments |= {
        "connect_timeout": _CONNECT_SECONDS,
        "keepalive_interval": _KEEPALIVE_SECONDS,
        "keepalive_count_max": 3,
        # Code on the node must get neither the user's keys nor a terminal.
        "agent_forwarding": False,
        "x11_forwarding": False,
        "request_pty": False,
        # A key with a passphrase is used through the agent.
        "ignore_encrypted": True,
        # The default order begins with a cipher that is several times slower in asyncssh.
        "encryption_algs": "^aes128-gcm@openssh.com,aes256-gcm@openssh.com",
    }
    try:
        options = await asyncssh.SSHClientConnectionOptions.construct(host=host, **arguments)
    except (OSError, ValueError) as error:
        raise GpuflowError(f"{name}: the SSH key or configuration is unusable: {error}") from None
    if options.known_hosts is None:
        raise GpuflowError(
            f"{name}: the SSH configuration turns host key checks off. Set target.known_hosts."
        )
    try:
        return await asyncssh.connect(host, **arguments)
    except _REFUSALS as error:
        if route.pinned:
            # A new machine answers with other keys until its boot script has run.
            raise Unreachable(f"{name} answers, but not with the run's keys ({error})") from None
        raise GpuflowError(_explain_refusal(name, route, options, error)) from None
    except (OSError, asyncssh.Error) as error:
        raise Unreachable(
            f"{name} cannot be reached at {options.host}, port {options.port} "
            f"({str(error) or 'no answer'}). Check the address, that the host is up, and that "
            "its firewall admits SSH from here."
        ) from None


def _explain_refusal(
    name: str, route: Route, options: asyncssh.SSHClientConnectionOptions, error: Exception
) -> str:
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return f"{name}: {_explain_host_key(options, error)}"
    if isinstance(error, asyncssh.KeyExchangeFailed):
        return f"{name}: {error}. Has its host key changed to another type?"
    offered = route.key or "the agent's and the default keys"
    return (
        f"{name} refused {offered} for the user {options.username}. Add the public key to "
        "that user's authorized_keys, or correct target.key or the user name. A key with a "
        "passphrase must be in ssh-agent."
    )


def _explain_host_key(options: asyncssh.SSHClientConnectionOptions, error: Exception) -> str:
    host, port = options.host_key_alias or options.host, options.port
    if f"for host {host}" not in str(error):
        return f"{error}, which is its jump host. Check that key, and put it in ~/.ssh/known_hosts."
    given: Any = options.known_hosts
    files = [given] if isinstance(given, str) else list(given) or ["~/.ssh/known_hosts"]
    present = [str(path) for path in (Path(file).expanduser() for file in files) if path.is_file()]
    if present and any(asyncssh.match_known_hosts(present, host, "", None if port == 22 else port)):
        entry = host if port == 22 else f"[{host}]:{port}"
        return (
            f"its host key has changed, and is not the one in {files[0]}. Somebody may be "
            f"intercepting the connection. If the host was rebuilt, run "
            f"`ssh-keygen -R '{entry}' -f {files[0]}` and add its new key."
        )
    return (
        f"its host key is not in {files[0]}. Log in once with ssh to check and accept it, or run "
        f"`ssh-keyscan -p {port} {host} >> {files[0]}` on a network that you trust."
    )


def peer_address(host: Host, facts: dict[str, str], alone: bool) -> tuple[str, str]:
    """Return the address and interface on which other nodes reach this host.

    The default is the address on which the host saw our connection arrive. Behind NAT that is its
    private one. It is no use if we came through a forwarded port.
    """
    if alone:
        return "127.0.0.1", "lo"
    pairs = (entry.rpartition("@") for entry in facts.get("addresses", "").split())
    interfaces = {address: interface for address, _, interface in pairs}
    on_interface = [address for address, name in interfaces.items() if name == host.interface]
    address = host.address or next(iter(on_interface), facts.get("reached_at", ""))
    if not host.address and (not address or ipaddress.ip_address(address).is_loopback):
        address = facts.get("default_address", "")
    interface = host.interface or interfaces.get(address)
    if not address or not interface:
        known = ", ".join(interfaces) or "unknown, as it lacks the ip command"
        raise GpuflowError(
            f"{host.host}: it is not clear how other nodes reach it. Its addresses are {known}. "
            "Give this host an `address` from among those, or both `address` and `interface`."
        )
    return address, interface
