"""Picks the address and interface through which other nodes reach a host."""

from __future__ import annotations

import ipaddress

from gpuflow.core.errors import GpuflowError
from gpuflow.core.job.targets import Host


def peer_address(host: Host, facts: dict[str, str], alone: bool) -> tuple[str, str]:
    """By default the address on which the host saw our connection arrive.

    Behind NAT that is its private one. It is no use if we came through a forwarded port.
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
