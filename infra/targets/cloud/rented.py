"""What clouds and managed platforms share: a Pulumi stack, and teardown by tag."""

from __future__ import annotations

import asyncio
import re
import secrets
from abc import abstractmethod
from collections.abc import Iterable
from datetime import UTC, datetime

from gpuflow.core.concurrency import to_the_end
from gpuflow.core.errors import GpuflowError, NoCapacity, describe
from gpuflow.core.job.clouds import RentedTarget
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store, keys, store_id
from gpuflow.core.units import count, dollars, duration
from gpuflow.infra.pulumi.resources import Resource
from gpuflow.infra.pulumi.stack import PulumiFailed, Stack
from gpuflow.infra.targets.base import Owner, Target
from gpuflow.infra.targets.cloud.accounts import Session, remember_place
from gpuflow.infra.targets.cloud.contract import CloudResource, Vendor, ZoneState
from gpuflow.infra.targets.cloud.errors import diagnostics
from gpuflow.infra.targets.cloud.keys import SshKeys, passphrase
from gpuflow.infra.targets.cloud.preflight import check_quota
from gpuflow.infra.targets.cloud.sweep import settled_at, sweep
from gpuflow.training.formats.events import redactor

_DESTROY_SECONDS = 600
# The key of the ZoneState in the record's state.
_STORED_AS = "site"


class Rented(Target):
    # These two are set if `_has_begun` is.
    _state: ZoneState
    _session: Session

    def __init__(self, cluster: ClusterRecord, store: Store, owner: Owner, vendor: Vendor) -> None:
        super().__init__(cluster, store, Owner(self._save, owner.confirm))
        self._vendor, self._save_record = vendor, owner.save
        state_key = keys.of_owner(cluster.id, keys.PULUMI_STATE)
        self._stack = Stack(store, cluster.id, state_key, vendor.provider_env)
        self._where = f"{cluster.kind} {cluster.zone}"
        self._has_begun = self._has_billed = False
        self._derived_keys: SshKeys | None = None
        if stored := cluster.state.get(_STORED_AS):
            self._take(ZoneState.model_validate(stored))
            state = self._state
            self._has_billed = state.has_asked and (
                not state.is_creating or any(state.nodes.values())
            )

    async def teardown(self) -> None:
        """Returns only once the cloud lists nothing of the cluster's."""

        def bills(resource: CloudResource) -> bool:
            self._has_billed |= resource.bills
            return resource.bills

        if self._has_begun and self._state.has_asked:
            self.close()
            await self._stack.end_processes()
            not_before = settled_at() if self._may_be_unlisted() else 0
            # First what bills, since a destroy knows only what is in its state, and would wait
            # for a network that an unknown machine still uses.
            try:
                await sweep(self._session, *self._ids, not_before, only=bills)
            except GpuflowError:
                self._has_billed = True
                await self._end_without_api()
            else:
                not_before = 0
            await self._destroy()
            await sweep(self._session, *self._ids, not_before)
            await self._stack.forget()
        if not self._has_billed:
            self._cluster.hourly_cost = 0

    async def _end_without_api(self) -> None:
        """For when the vendor cannot be asked to, as after credentials have expired."""
        return

    def _note_asking(self) -> None:
        self._state.has_asked = True
        self._save()

    @abstractmethod
    def _may_be_unlisted(self) -> bool:
        """Whether something may exist, or be about to, that listings do not show yet."""

    @property
    def _ids(self) -> tuple[str, str]:
        """What the cluster's resources are tagged with."""
        return self._cluster.store_id, self._cluster.id

    async def _begin(self, config: RentedTarget, node_names: Iterable[str] = ()) -> None:
        """Look up what the zone has, and record what is about to be created there."""
        cluster, zone = self._cluster, self._cluster.zone
        assert zone is not None and cluster.deadline is not None
        session = Session(self._vendor, self._vendor.place(config, zone))
        known = await session.call(lambda account: account.look_up(config, zone))
        if config.preflight:
            await asyncio.to_thread(check_quota, session, config, zone, known)
        place = await session.call(lambda account: account.place)
        cluster.store_id = await to_the_end(store_id, self._store)
        await to_the_end(remember_place, self._store, place)
        cluster.places += [] if place in cluster.places else [place]
        self._derived_keys = SshKeys.derive(passphrase(), salt := secrets.token_hex(16))
        state = ZoneState(
            number=cluster.number,
            place=place,
            zone=zone,
            deadline=int((cluster.warmth and cluster.warmth.expires_at) or cluster.deadline),
            known=known,
            salt=salt,
            login_public=self._derived_keys.login_public,
            nodes=dict.fromkeys(node_names),
            has_asked=False,
        )
        self._take(state)
        self._save()
        note(
            f"Creating {count(config.node_count, 'machine')} in {self._where}, at "
            f"{dollars(cluster.hourly_cost)} an hour. They end by themselves at "
            f"{datetime.fromtimestamp(cluster.deadline, UTC):%Y-%m-%d %H:%M} UTC."
        )

    def _take(self, state: ZoneState) -> None:
        self._state = state
        self._session = Session(self._vendor, state.place)
        self._has_begun = True

    def _save(self) -> None:
        self._cluster.state = {_STORED_AS: self._state.model_dump(mode="json")}
        self._save_record()

    @property
    def _keys(self) -> SshKeys:
        self._derived_keys = self._derived_keys or SshKeys.derive(passphrase(), self._state.salt)
        return self._derived_keys

    def _has_keys(self) -> bool:
        return self._keys.login_public == self._state.login_public

    async def _up(self, resources: list[Resource], seconds: float, secret: str = "") -> None:
        self._note_asking()
        try:
            await self._stack.up(resources, passphrase(), seconds)
        except TimeoutError:
            raise self._too_slow(seconds) from None
        except PulumiFailed as failure:
            # A provider may quote its request, in which a boot script is plain or in base64.
            said = redactor([secret])(diagnostics(str(failure)))
            said = re.sub(r"[A-Za-z0-9+/]{400,}=*", "***", said)
            raise self._vendor.errors.classify(self._where, said, GpuflowError) from None
        self._has_billed = True

    def _too_slow(self, seconds: float) -> NoCapacity:
        return NoCapacity(
            f"{self._where} has not made the machines in {duration(seconds)} "
            "(target.create_timeout)"
        )

    async def _destroy(self) -> None:
        """It may fail, because only the listing that follows confirms teardown."""
        try:
            if not await self._stack.exists():
                return
            if self._has_keys():
                await self._stack.destroy(passphrase(), _DESTROY_SECONDS)
            else:
                note("This machine lacks the run's passphrase, so all is deleted by its tags")
        except Exception as error:
            why = diagnostics(str(error)) if isinstance(error, PulumiFailed) else describe(error)
            note(f"Pulumi's destroy failed, so all is deleted by its tags: {why}")
