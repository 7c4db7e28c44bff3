"""Gives rented machines the rights with which they store their work and end themselves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, Superseded, TryAgain
from gpuflow.core.job.clouds import CloudTarget
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store
from gpuflow.infra.targets.access import (
    RELAYED,
    require_no_controller,
    usual_scope,
    why_no_lasting_grant,
)
from gpuflow.infra.targets.billing.resources import RentedResources
from gpuflow.infra.targets.billing.vendor import own_tags
from gpuflow.infra.targets.machines.cloud.contract import IDENTITY, Cloud
from gpuflow.infra.targets.machines.cloud.staging import Staging
from gpuflow.training.formats.grant import Grant, Scope


class NodeRights:
    """A missing right ties the run to its controller, and so stops only a run that detaches."""

    def __init__(self, cluster: ClusterRecord, rented: RentedResources, cloud: Cloud[Any]) -> None:
        self._cluster, self._rented, self._cloud = cluster, rented, cloud

    async def arrange(self, config: CloudTarget, store: Store, staging: Staging) -> None:
        """Arrange lasting access for the machines, to the store or else to the staging bucket.

        This comes before anything is rented, so a new right settles while the machines boot.
        """
        is_own = store.location.startswith(self._cloud.bindable_stores)
        problem = None if is_own else await self._why_no_access(store)
        if problem and not config.staging and not self._cluster.warmth:
            return
        has_identity = False
        uses_bucket = is_own or bool(problem and config.staging)
        lacking = "The nodes have no identity of their own"
        with self._optional(lacking if uses_bucket else "A machine can only power off"):
            await self._make_identity(config, uses_bucket)
            has_identity = True
        if not has_identity:
            return
        problem = await self._why_no_access(store) if is_own else problem
        if problem and config.staging:
            with self._optional(f"{RELAYED}, as there is no staging bucket for the nodes"):
                await self._stage(staging)
        elif problem and is_own:
            require_no_controller(problem, self._cluster.detaches)

    def grant(self, store: Store, scope: Scope, until: float) -> Grant:
        if self._can_bind(store):
            with self._optional("The nodes' access to the store has to be renewed"):
                return self._lasting_grant(store, scope, until)
        return store.grant(scope, until)

    async def allow_ending(self, has_reservation: bool) -> dict[str, Any] | None:
        """Let the machines end what bills. Return what they have to release besides themselves."""
        rented, release = self._rented, None
        who, until = rented.state.known.get(IDENTITY), rented.state.deadline
        with self._optional("Not all that bills can end itself once the work is stored"):
            if who or has_reservation:
                found = await rented.session.find(*rented.ids)
                release = await rented.session.call(lambda a: a.allow_ending(who, found, until))
        return release

    @property
    def _until(self) -> float:
        return self._cluster.deadline or self._rented.state.deadline

    async def _make_identity(self, config: CloudTarget, uses_bucket: bool) -> None:
        rented, until = self._rented, self._until if uses_bucket else None
        tags = own_tags(*rented.ids, rented.state.deadline)
        who = await rented.session.change(lambda each: each.make_identity(config, tags, until))
        rented.state.known |= {IDENTITY: who} if who else {}

    async def _stage(self, staging: Staging) -> None:
        try:
            await staging.begin()
            self._rented.save()
            if problem := await self._why_no_access(staging.volume):
                raise GpuflowError(problem.removeprefix(f"{RELAYED}: "))
        except GpuflowError:
            self._rented.state.staging = None
            raise

    async def _why_no_access(self, store: Store) -> str | None:
        new_grant, scope = partial(self._lasting_grant, store), usual_scope(self._cluster.run_id)
        return await to_thread_shielded(why_no_lasting_grant, new_grant, scope, self._until)

    def _can_bind(self, store: Store) -> bool:
        is_own = store.location.startswith(self._cloud.bindable_stores)
        return is_own and IDENTITY in self._rented.state.known

    def _lasting_grant(self, store: Store, scope: Scope, until: float) -> Grant:
        if not self._can_bind(store):
            return store.grant(scope, until)
        who, session = self._rented.state.known[IDENTITY], self._rented.session
        grant: Grant = session.call_now(lambda each: each.bind(who, store.location, scope, until))
        return grant

    @contextmanager
    def _optional(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except (TryAgain, Superseded):
            raise
        except GpuflowError as error:
            # The vendor's general remedy is about other rights.
            said = str(error).removesuffix(self._cloud.errors.remedy).strip()
            problem = f"{consequence}: {said}\nAsk for {self._cloud.staging_rights}."
            require_no_controller(problem, self._cluster.detaches)
