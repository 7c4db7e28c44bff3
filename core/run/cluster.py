"""Defines a cluster's record, which holds all that teardown needs without the run or its job."""

from __future__ import annotations

import math
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from gpuflow.core import clock
from gpuflow.core.run.record import RunRecord
from gpuflow.core.store import Store, keys
from gpuflow.training.formats.files import dump_versioned

FORMAT = 1
# All that is needed, beside credentials, to list a part of a cloud account. It has a `kind`.
Place = dict[str, str]


class Lenient(BaseModel):
    """Keys that a later release adds are ignored, and survive a rewrite by this one."""

    model_config = ConfigDict(extra="allow")


class NodeSetup(Lenient):
    """The interpreter, container and GPUs with which a node runs the job."""

    python: str
    cores: int
    has_torch: bool
    # The UUIDs of its GPUs. With none, it runs one process on the CPU.
    gpus: list[str] = Field(default_factory=list)
    # Of its container's image, if the job runs in one.
    image_id: str | None = None
    gpu_names: list[str] = Field(default_factory=list)
    why_no_gpu: str | None = None
    # Set once it is verified, for the next run on a warm cluster: a digest of all that has gone
    # into it, and the node's boot.
    made_from: str | None = None


class Attempt(Lenient):
    """A launch of the runners. Its processes may be running, and its saves may be unstored."""

    number: int
    purpose: str
    # Of the nodes that it was started on, by their names. A scheduler's job has none.
    addresses: dict[str, str] = Field(default_factory=dict)
    # The names of the runners in a scheduler's job, in the order of their ranks.
    nodes: list[str] = Field(default_factory=list)
    # Whether its runners can finish with no controller.
    is_unattended: bool = False
    # Whether the store is known to have all that it has made.
    is_saved: bool = False
    # Whether a node that answers has lost another. None until the nodes are first told to stop.
    has_lost_node: bool | None = None
    # Whether its machines keep their disks at their deadline.
    keeps_disks: bool = False
    # How many of each node's events are in the run's log.
    logged: dict[str, int] = Field(default_factory=dict)


class KeepAlive(Lenient):
    """The idle timeout and history of a warm cluster, which runs take in turn."""

    # The run that has it now, or has had it last.
    run_id: str
    # For how long it is to stay after that run.
    seconds: float
    # While it is idle, its own lease says who may change it. Else the run's does.
    is_idle: bool = False
    # No run's deadline can lie beyond this, which the cloud is told when the machines are made.
    expires_at: float | None = None
    # The run whose files are still on the nodes, though another has the cluster.
    left_by: str | None = None


class ClusterRecord(Lenient):
    # That of the run which has created it, unless it is warm. Its resources are tagged with this.
    id: str
    kind: str
    # The job's section for this target, as plain data.
    settings: dict[str, Any] = Field(default_factory=dict)
    # Counts the zones and targets that were tried, and keeps their resources' names apart.
    number: int = 1
    zone: str | None = None
    began_at: float | None = None
    # That of its run or, while it is idle, the end of that.
    deadline: float | None = None
    hourly_cost: float | None = 0
    # Everywhere that anything was created, on any cloud, and the store's id in the tags there.
    places: list[Place] = Field(default_factory=list)
    store_id: str = ""
    # The target's own note of what it is about to create, or has created.
    state: dict[str, Any] = Field(default_factory=dict)
    setups: dict[str, NodeSetup] = Field(default_factory=dict)
    attempt: Attempt | None = None
    # Whether to fail, rather than train in a way that needs the controller.
    detaches: bool = False
    # A scheduler's id of the last job, and its pages by their titles.
    job_id: str | None = None
    links: dict[str, str] = Field(default_factory=dict)
    warmth: KeepAlive | None = None

    @property
    def run_id(self) -> str:
        return self.warmth.run_id if self.warmth else self.id

    @property
    def is_idle(self) -> bool:
        return self.warmth is not None and self.warmth.is_idle

    @property
    def seconds_left(self) -> float:
        return (math.inf if self.deadline is None else self.deadline) - clock.now()

    def cost_so_far(self) -> float | None:
        """Return what the cluster has cost, over all its runs and the idle time between them."""
        if self.hourly_cost is None or self.began_at is None:
            return None
        seconds = clock.now() + min(self.seconds_left, 0) - self.began_at
        return round(self.hourly_cost * max(seconds, 0) / 3600, 4)


def save_cluster(store: Store, cluster: ClusterRecord) -> None:
    store.write(keys.cluster(cluster.id), dump_versioned(cluster.model_dump(mode="json"), FORMAT))


def find_cluster(store: Store, cluster_id: str) -> ClusterRecord | None:
    return store.load(keys.cluster(cluster_id), ClusterRecord, FORMAT, "The cluster record")


def cluster_ids(store: Store) -> list[str]:
    return [name[:-5] for name in store.children(keys.CLUSTERS) if name.endswith(".json")]


def cluster_of(store: Store, run: RunRecord) -> ClusterRecord | None:
    """Return the cluster that the run holds, or None if it has nothing to tear down."""
    cluster = last_cluster_of(store, run)
    return None if cluster is None or cluster.is_idle else cluster


def last_cluster_of(store: Store, run: RunRecord) -> ClusterRecord | None:
    """Return the run's cluster even if it is idle now, unless another run has taken it."""
    cluster = find_cluster(store, run.cluster or run.run_id)
    return cluster if cluster and cluster.run_id == run.run_id else None
