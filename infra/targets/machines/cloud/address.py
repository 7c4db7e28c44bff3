"""Keeps a cluster's SSH port open to the controller's own address, and to no other."""

from __future__ import annotations

import asyncio
import ipaddress

import httpx

from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.progress import note
from gpuflow.infra.targets.billing.resources import RentedResources
from gpuflow.infra.targets.machines.cloud.contract import OWN_ADDRESS

# It has no IPv6 address, so its answer is the one that the machines see.
_ECHO = "https://checkip.amazonaws.com"


def own_address() -> str:
    """Return this machine's public address, as a range of one."""
    try:
        answer = httpx.get(_ECHO, timeout=10).raise_for_status()
        return f"{ipaddress.IPv4Address(answer.text.strip())}/32"
    except (httpx.HTTPError, ValueError) as error:
        # What is no address may be a whole page, as from a hotel's network.
        why = "its answer is no IPv4 address" if isinstance(error, ValueError) else error
        raise TryAgain(
            f"This machine's public address cannot be asked of {_ECHO}: {why}\n"
            "Check the network, or give the address in target.allow_from."
        ) from None


class SshSource:
    """The address in the firewall of a cluster whose job names none."""

    def __init__(self, rented: RentedResources) -> None:
        self._rented, self._admitted = rented, ""

    async def find(self) -> None:
        """Look the address up for a firewall that is about to be created."""
        self._admitted = self._rented.state.known[OWN_ADDRESS] = await asyncio.to_thread(
            own_address
        )
        note(f"SSH is open only to this machine's address, {self._admitted.removesuffix('/32')}")

    async def update(self) -> None:
        """Have the firewall follow this machine to another network. A failure is tried again."""
        rented = self._rented
        if not rented.has_begun or OWN_ADDRESS not in rented.state.known:
            return
        try:
            if (address := await asyncio.to_thread(own_address)) == self._admitted:
                return
            # Not by the record, since `shell` from elsewhere changes the firewall and no record.
            has_moved = await rented.session.change(lambda each: each.admit(*rented.ids, address))
        except GpuflowError:
            return
        self._admitted = rented.state.known[OWN_ADDRESS] = address
        if has_moved:
            note(f"SSH is now open only to this machine's new address, {address[:-3]}")
