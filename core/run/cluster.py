"""A cluster's record: all that teardown needs, with no help from the run's record or its job."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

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
    """How a node runs the job's processes."""

    python: str
    cores: int
    has_torch: bool
    # The UUIDs of its GPUs. With none, it runs one process on the CPU.
    gpus: list[str] = Field(default_factory=list)


class Attempt(Lenient):
    """One launch of the runners. Its processes may be running, and its saves may be unstored."""

    number: int
    purpose: str
    # Of the nodes that it was started on, by their names. A scheduler's job has none.
    addresses: dict[str, str] = Field(default_factory=dict)
    # Whether its runners can finish with no controller.
    is_unattended: bool = False
    # How many of each node's events are in the run's log.
    logged: dict[str, int] = Field(default_factory=dict)


class ClusterRecord(Lenient):
    # That of the run which has created it. Its resources are tagged with this.
    id: str
    kind: str
    # The job's section for this target, as plain data.
    settings: dict[str, Any] = Field(default_factory=dict)
    # Counts the zones and targets that were tried, and keeps their resources' names apart.
    number: int = 1
    zone: str | None = None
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


def save_cluster(store: Store, cluster: ClusterRecord) -> None:
    store.write(keys.cluster(cluster.id), dump_versioned(cluster.model_dump(mode="json"), FORMAT))


def find_cluster(store: Store, cluster_id: str) -> ClusterRecord | None:
    return store.load(keys.cluster(cluster_id), ClusterRecord, FORMAT, "The cluster record")


def cluster_ids(store: Store) -> list[str]:
    return [name[:-5] for name in store.children(keys.CLUSTERS) if name.endswith(".json")]


def cluster_of(store: Store, run: RunRecord) -> ClusterRecord | None:
    """None if the run has nothing to tear down."""
    return find_cluster(store, run.run_id) or _migrated(run)


def _migrated(run: RunRecord) -> ClusterRecord | None:
    """Release 210f0af kept a run's cluster in the run's own record."""
    old = run.model_extra or {}
    if not (placement := old.get("placement")):
        return None
    attempt, site, launched = None, placement.get("site"), old.get("attempt")
    if site and not site["nodes"]:
        attempt = Attempt(number=site["number"], purpose="train")
    elif launched and not launched["closed"]:
        addresses = {node.name: node.address for node in run.nodes}
        attempt = Attempt(
            number=launched["number"], purpose=launched["purpose"], addresses=addresses
        )
    return ClusterRecord(
        id=run.run_id,
        kind=run.target,
        settings=[run.job["target"], *run.job["fallbacks"]][run.choice],
        number=len(run.rentals),
        zone=run.zone,
        deadline=run.rentals[-1].deadline,
        hourly_cost=run.rentals[-1].hourly_cost,
        places=placement.get("tried", []),
        store_id=placement.get("store_id", ""),
        state=placement,
        setups=old.get("setups", {}),
        attempt=attempt,
        job_id=run.job_id,
        links=run.links,
    )


def drop_old_cluster(run: RunRecord) -> None:
    """Once it is torn down, so that it is never migrated again."""
    for name in ("placement", "setups", "attempt"):
        (run.model_extra or {}).pop(name, None)
