"""Gets a run its cluster: the one that it has, a warm one, or one in the first zone with room."""

from __future__ import annotations

from dataclasses import replace

from gpuflow.core.concurrency import on_all, to_thread_shielded
from gpuflow.core.errors import NoCapacity
from gpuflow.core.job.fields import TargetSection
from gpuflow.core.progress import note
from gpuflow.core.result import NodeSummary
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.run.run import Run
from gpuflow.infra.attempts.launch import next_launch
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.teardown import release
from gpuflow.infra.lifecycle.warm import (
    clear_earlier_run,
    new_cluster_id,
    new_keep_alive,
    take_warm_cluster,
)
from gpuflow.infra.setup.environment import install_software
from gpuflow.infra.setup.uv import store_uv
from gpuflow.infra.targets.base import Unusable
from gpuflow.infra.targets.registry import backend_of


async def provision_cluster(context: RunContext, secrets: dict[str, str]) -> None:
    run = context.run
    paths, configs = zip(*run.job.targets().items(), strict=True)
    first = run.record.choice if context.borrowed else 0
    run.record.torn_down, refusals = False, []

    async def succeeds(config: TargetSection) -> bool:
        try:
            await _bring_up(run, context.cluster, config, secrets)
        except (NoCapacity, Unusable) as error:
            note(str(error))
            if isinstance(error, NoCapacity):
                refusals.append(str(error))
            return False
        context.has_had_nodes = True
        return True

    if context.borrowed and run.record.open_rental and await succeeds(configs[first]):
        return
    if not context.borrowed and (warm := await to_thread_shielded(take_warm_cluster, run)):
        context.borrow(warm)
        if await succeeds(configs[run.record.choice]):
            return
    for choice in sorted(range(len(configs)), key=lambda each: each != first):
        if choice != first:
            machine = getattr(configs[choice], "machine", None)
            note(
                f"Trying {paths[choice]}, on {configs[choice].kind}"
                + (f" ({machine})" if machine else "")
            )
        for zone in configs[choice].zones_to_try:
            if context.borrowed:
                await release(run, context.borrowed)
            earlier = context.borrowed.record if context.borrowed else None
            if earlier and earlier.warmth and not run.warm_seconds:
                await context.cluster.confirm_gone()
                earlier = None
            context.borrow(_new_cluster(run, choice, configs[choice], zone, earlier))
            context.cluster.save()
            if await succeeds(configs[choice]):
                return
    if not any(config.is_rented for config in configs):
        raise NoCapacity("\n".join(refusals))
    raise NoCapacity(
        "\n".join(["No zone could supply the machines:", *refusals])
        + "\nTry later, add zones or fallbacks, or ask for more quota."
    )


def _new_cluster(
    run: Run, choice: int, config: TargetSection, zone: str | None, earlier: ClusterRecord | None
) -> ClusterRecord:
    rental = run.budget.begin(backend_of(config.kind).hourly_cost(config))
    run.record.choice, run.record.target, run.record.zone = choice, config.kind, zone
    warmth = new_keep_alive(run, rental.deadline) if run.warm_seconds else None
    # The places that were tried are searched for one id at the end.
    name = earlier.id if earlier else new_cluster_id() if warmth else run.id
    run.record.cluster, run.record.warm_until = name if warmth else None, None
    run.save()
    return ClusterRecord(
        id=name,
        kind=config.kind,
        settings=config.model_dump(mode="json"),
        number=max(len(run.record.rentals), earlier.number + 1 if earlier else 0),
        zone=zone,
        began_at=rental.began_at,
        deadline=rental.deadline,
        hourly_cost=rental.hourly_cost,
        warmth=warmth,
        **(earlier.model_dump(include={"places", "store_id"}) if earlier else {}),
    )


async def _bring_up(
    run: Run, cluster: Cluster, config: TargetSection, secrets: dict[str, str]
) -> None:
    record, follower, cluster.nodes = run.record, cluster.follower, []
    cluster.is_joined, cluster.record.detaches, cluster.config = False, run.detaches, config
    nodes = await cluster.target.provision(run.job, config)
    has_joined = await follower.join()
    if has_joined:
        note("Training has carried on meanwhile, and is left to run")
    elif nodes:
        await follower.close(goes_on=True)
        if cluster.record.setups or cluster.record.warmth:
            await on_all(nodes, lambda node: node.end_processes())
        await clear_earlier_run(cluster, nodes)
        record.nodes = [NodeSummary.model_validate(node, from_attributes=True) for node in nodes]
        note(f"{record.target}: {', '.join(node.name for node in nodes)}")
    elif cluster.record.attempt is None:
        # A scheduler finds machines only for a job, so only a job shows whether it has room.
        gpus = cluster.target.gpus_by_node()
        record.nodes = [NodeSummary(name=name, address="") for name in gpus]
        record.device, record.backend = ("cuda", "nccl") if any(gpus.values()) else ("cpu", "gloo")
        launch = next_launch(run, "train", gpus)
        if login := cluster.target.login_node():
            backend = await cluster.target.torch_backend()
            setup = await install_software(run, [login], login, secrets, backend)
            cluster.record.setups = {login.name: setup}
        elif launch.keys.requirements:
            uv = await to_thread_shielded(store_uv, run.store)
            launch = replace(launch, builds_environment=True, keys=replace(launch.keys, uv=uv))
        await follower.start(launch, secrets)
    if not nodes:
        await follower.follow(until="running")
    cluster.nodes = nodes
