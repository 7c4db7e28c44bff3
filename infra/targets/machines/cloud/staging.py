"""Holds a run's files in the cloud's staging bucket, while its nodes cannot use the store."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, Superseded, TryAgain
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store, keys
from gpuflow.infra.targets.billing.resources import RentedResources
from gpuflow.infra.targets.machines.cloud.contract import Cloud
from gpuflow.infra.targets.mirror import Mirror
from gpuflow.training.formats.launch import Launch

# A run id ends with its time and a random part. A token's policy has room for only so much.
_ID_CHARACTERS = 13


class Staging:
    """A cluster's folder in the bucket. None of it is deleted before its work is in the store."""

    def __init__(
        self,
        cluster: ClusterRecord,
        store: Store,
        rented: RentedResources,
        cloud: Cloud[Any],
        confirm: Callable[[], None],
    ) -> None:
        self._cluster, self._store, self._rented = cluster, store, rented
        self._cloud, self._confirm, self._is_fetching = cloud, confirm, False

    @property
    def is_used(self) -> bool:
        return self._rented.has_begun and self._rented.state.staging is not None

    @cached_property
    def volume(self) -> Store:
        state = self._rented.state
        assert state.staging is not None
        return self._cloud.open_bucket(state.staging, state.place)

    @property
    def mirror(self) -> Mirror:
        return Mirror(self._store, self.volume, self._cluster.run_id, self._confirm)

    async def begin(self) -> None:
        """Choose the cluster's folder, in a bucket that is made if the account has none there."""
        state, (store_id, cluster_id) = self._rented.state, self._rented.ids
        bucket = await self._rented.session.change(lambda each: each.make_bucket(state.zone))
        state.staging = f"{bucket}/{store_id}/{cluster_id[-_ID_CHARACTERS:]}-{state.number}"

    async def send(self, launch: Launch) -> None:
        await to_thread_shielded(self.mirror.send, launch)
        self._rented.state.has_staged_work = True

    async def fetch(self) -> None:
        """Bring the model and the last checkpoint to the store, unless that has been done."""
        if not self._rented.state.has_staged_work:
            return
        if not self._is_fetching:
            note(f"Fetching the run's work from {self.volume.location}")
        self._is_fetching = True
        await to_thread_shielded(self.mirror.fetch_all, False)
        self._rented.state.has_staged_work = False
        self._rented.save()

    async def remove_run(self) -> None:
        """Fetch and delete the run's files. The shards stay for a warm cluster's next run."""
        await self._remove([keys.of_run(self._cluster.run_id)], f"{keys.RUNS}/")

    async def remove_all(self) -> None:
        await self._remove([keys.RUNS, keys.SHARDS, keys.PRETRAINED], "")

    async def _remove(self, folders: list[str], granted: str) -> None:
        try:
            await self.fetch()
            if not self._cluster.is_idle:
                # Not by the record alone, which a superseded owner's last write may have set back.
                description = keys.model_description(self._cluster.run_id)
                if await to_thread_shielded(self._store.read, description) is None:
                    await to_thread_shielded(self.mirror.fetch_all, False)
                # A later owner must not take a folder that is half deleted for a run's work.
                self._rented.save()
            await to_thread_shielded(self.volume.revoke, granted)
            for folder in folders:
                await to_thread_shielded(self.volume.delete, folder)
        except Superseded:
            raise
        except GpuflowError as error:
            where = self._rented.state.staging
            raise TryAgain(f"The run's files are still in {where}: {error}") from None
