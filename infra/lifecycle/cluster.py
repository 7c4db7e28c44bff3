"""Provisions, follows and tears down a cluster for the process that holds its lease."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.job.fields import TargetSection
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import ClusterRecord, save_cluster
from gpuflow.core.run.lease import Lease
from gpuflow.core.store import Store, keys
from gpuflow.infra.attempts.follow import Follower
from gpuflow.infra.remote.node import Node
from gpuflow.infra.targets.base import Owner, Status
from gpuflow.infra.targets.billing.sweep import sweep
from gpuflow.infra.targets.registry import backend_of, session_for


class Cluster:
    def __init__(
        self,
        record: ClusterRecord,
        store: Store,
        lease: Lease,
        on_save: Callable[[], None] = lambda: None,
    ) -> None:
        self.record, self._store, self._lease, self._on_save = record, store, lease, on_save
        self.target = backend_of(record.kind).open(record, store, Owner(self.save, lease.confirm))
        self.follower = Follower(self.target, record, store)
        # Its machines, once it is provisioned. A scheduler has none.
        self.nodes: list[Node] = []
        # Whether its training was found under way or over, and is followed with no nodes.
        self.is_joined = False
        # The job's section for it, once it is provisioned.
        self.config: TargetSection | None = None
        # The boot in which each node has passed its checks, by its name.
        self._verified: dict[str, str] = {}

    @property
    def is_elastic(self) -> bool:
        return self.config is not None and self.config.is_elastic

    @property
    def is_short_of_nodes(self) -> bool:
        return self.config is not None and 0 < len(self.nodes) < self.config.node_count

    @property
    def has_only_verified_nodes(self) -> bool:
        """Return whether an elastic run can go on at once, with no install and no check."""
        return self.is_elastic and all(self._verified.get(n.name) == n.machine for n in self.nodes)

    def note_verified(self, nodes: list[Node]) -> None:
        self._verified |= {node.name: node.machine for node in nodes}

    def save(self) -> None:
        assert not self.record.is_idle, "another run may have it by now"
        self._lease.confirm()
        save_cluster(self._store, self.record)
        self._on_save()

    async def probe(self, is_thorough: bool = False) -> Status:
        """Find out what has become of training that nobody has followed."""
        attempt = self.record.attempt
        if attempt is None or attempt.purpose != "train":
            return Status("unknown")
        return await self.target.probe(is_thorough)

    def join(self) -> None:
        """Follow training through the store alone, as its machines may be gone or out of reach."""
        self.target.close()
        self.nodes, self.is_joined, self.follower.is_following = [], True, True

    async def teardown(self) -> None:
        """End the machines.

        This works in a store outage too, which must not leave them running. Only machines that hold
        the sole copy of their work stay.
        """
        await self.end_attempt()
        self.nodes = []
        await self.target.teardown()

    async def end_attempt(self) -> None:
        if not await to_thread_shielded(self._lease.is_surely_ours):
            self._lease.raise_if_lost()
            raise TryAgain("The store cannot be reached, and the run may have another owner by now")
        await self.follower.close()

    async def confirm_gone(self) -> None:
        """Check after teardown that every place the cluster has used is empty. Drop its record."""
        record = self.record
        sessions = [session_for(place) for place in record.places]
        for session in sessions if len(sessions) > 1 else ():
            await sweep(session, record.store_id, record.id)
        if sessions:
            note(f"Nothing with the run's tag is listed on {', '.join(map(str, sessions))}")
        await to_thread_shielded(self.drop_record)

    def drop_record(self) -> None:
        # If these stay, a later reap finds nothing to remove, and deletes them.
        with suppress(GpuflowError, OSError):
            # Teardown takes long, and a new owner may have a new cluster under these keys by now.
            self._lease.confirm()
            # The last run of an idle cluster may have been resumed on another.
            if not self.record.is_idle:
                self._store.delete(keys.of_run(self.record.run_id, keys.ATTEMPTS))
            self._store.delete(keys.cluster(self.record.id))
