"""The target for every cloud and platform: tries zone after zone, and leaves nothing in any."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from gpuflow.core.concurrency import to_the_end
from gpuflow.core.errors import NoCapacity, TryAgain
from gpuflow.core.job.clouds import CloudTarget, RentedTarget
from gpuflow.core.job.managed import ManagedTarget
from gpuflow.core.job.schema import job_from
from gpuflow.core.progress import note
from gpuflow.core.run.budget import Budget
from gpuflow.core.run.record import RunRecord
from gpuflow.core.run.run import target_in_use
from gpuflow.core.store import Store, store_id
from gpuflow.core.units import count, dollars
from gpuflow.infra.pulumi.stack import Stack
from gpuflow.infra.remote.node import Node
from gpuflow.infra.targets.cloud.accounts import Session, remember_place
from gpuflow.infra.targets.cloud.errors import Denied
from gpuflow.infra.targets.cloud.keys import Keys, passphrase
from gpuflow.infra.targets.cloud.machines import Machines
from gpuflow.infra.targets.cloud.placement import Placement, SiteRecord
from gpuflow.infra.targets.cloud.request import hourly_cost, nodes_of
from gpuflow.infra.targets.cloud.site import Belonging, LiveSite
from gpuflow.infra.targets.cloud.sweep import sweep
from gpuflow.infra.targets.managed.job import ManagedJob
from gpuflow.infra.targets.registry import vendor_of

if TYPE_CHECKING:
    from gpuflow.infra.attempts.cluster import Cluster


class Rented:
    def __init__(self, record: RunRecord, store: Store, owner: Cluster | None) -> None:
        target, job = target_in_use(record), job_from(record.job)
        assert isinstance(target, RentedTarget)
        self._record, self._store, self._target, self._owner = record, store, target, owner
        self._allowance, self._replacements = Budget(record, job), job.limits.recoveries
        self._placement = Placement.model_validate(record.placement)
        self._stack = Stack(store, record.run_id)
        self.site = self._live(self._placement.site) if self._placement.site else None

    async def provision(self, save: Callable[[], None]) -> list[Node]:
        def save_placement() -> None:
            self._note_placement()
            save()

        refusals = []
        # None stands for the site that the run has already.
        for zone in [None, *self._target.zones_to_try]:
            try:
                if site := await (self._begin(zone, save_placement) if zone else self._usable()):
                    return list(await site.gather(save_placement, self._replacements))
            except NoCapacity as refusal:
                note(str(refusal))
                refusals.append(str(refusal))
            if self.site:
                await self._leave(self.site)
                save_placement()
        raise NoCapacity("\n".join(refusals))

    async def attach(self) -> list[Node]:
        return list(await self.site.attach()) if self.site else []

    async def check(self, after_failure: bool) -> None:
        # A cloud that does not answer says nothing about the nodes, which train on.
        with suppress(TryAgain, Denied):
            if self.site:
                await self.site.check(after_failure)

    async def teardown(self) -> None:
        placement, site = self._placement, self.site
        if site:
            await self._leave(site)
        for place in placement.tried:
            if not site or place != site.record.place:
                await sweep(Session(place), placement.store_id, self._record.run_id)
        listed = ", ".join(str(Session(place)) for place in placement.tried)
        note(f"Nothing with the run's tag is listed on {listed}")

    def close(self) -> None:
        if self.site:
            self.site.close()

    async def _usable(self) -> LiveSite | None:
        if self.site and (reason := await self.site.why_unusable()):
            note(reason)
            return None
        return self.site

    async def _begin(self, zone: str, save: Callable[[], None]) -> LiveSite:
        target, placement = self._target, self._placement
        session = Session(vendor_of(target.kind).place(target, zone))
        known = await session.call(lambda account: account.look_up(target, zone))
        place = await session.call(lambda account: account.place)
        placement.store_id = await to_the_end(store_id, self._store)
        await to_the_end(remember_place, self._store, place)
        salt = secrets.token_hex(16)
        login_public = Keys.derive(passphrase(), salt).login_public
        rental = self._allowance.begin(hourly_cost(target))
        assert rental.deadline is not None
        placement.site = SiteRecord(
            number=len(self._record.rentals),
            place=place,
            zone=zone,
            deadline=int(rental.deadline),
            known=known,
            salt=salt,
            login_public=login_public,
            nodes=dict.fromkeys(nodes_of(target) if isinstance(target, CloudTarget) else ()),
        )
        placement.tried += [] if place in placement.tried else [place]
        self._record.zone, self.site = zone, self._live(placement.site)
        note(
            f"Creating {count(target.node_count, 'machine')} in {target.kind} {zone}, at "
            f"{dollars(rental.hourly_cost)} an hour. They end by themselves at "
            f"{datetime.fromtimestamp(rental.deadline, UTC):%Y-%m-%d %H:%M} UTC."
        )
        await self.site.create(save)
        return self.site

    async def _leave(self, site: LiveSite) -> None:
        await site.remove()
        if (rental := self._allowance.current) and not site.has_billed:
            rental.hourly_cost = 0
        self._allowance.end()
        self.site = self._placement.site = None
        self._note_placement()

    def _live(self, record: SiteRecord) -> LiveSite:
        belonging = Belonging(self._placement.store_id, self._record.run_id, self._stack)
        if isinstance(self._target, CloudTarget):
            return Machines(self._target, record, belonging)
        assert isinstance(self._target, ManagedTarget)
        return ManagedJob(self._target, record, belonging, self._store, self._owner)

    def _note_placement(self) -> None:
        self._record.placement = self._placement.model_dump(mode="json")
