"""Finds each node's GPUs, and proves that they compute and that the nodes can talk."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import Displaced, GpuflowError, NodeLost, Unreachable
from gpuflow.core.progress import note
from gpuflow.core.units import count, size
from gpuflow.infra.attempts.cluster import Cluster, agent_path
from gpuflow.infra.attempts.follow import Follower
from gpuflow.infra.attempts.launch import attempt_dir, begin_attempt, launch
from gpuflow.infra.attempts.programs import check_program
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.fabric import confirm_fabric
from gpuflow.infra.targets.cloud.guest import prove_timer

_GPU_CHECK_SECONDS = 600
_ALL_REDUCE_SECONDS = 300
_CUDA_REMEDIES = {
    "rror 802": "On a machine with NVSwitch this means that NVIDIA Fabric Manager is not running. "
    "See `systemctl status nvidia-fabricmanager`; its version must equal the driver's.",
    "no kernel image": "This torch build has no code for that GPU. Pin one that has.",
    "too old": "This torch build needs a newer driver. Upgrade that, or pin an older torch.",
    "not compiled with CUDA": "This torch is a CPU build. Install one with CUDA.",
}


@dataclass
class Finding:
    gpus: list[dict[str, str]] = field(default_factory=list)
    why_no_gpu: str | None = None
    free_bytes: int = 0
    matmul: str = "-"
    all_reduce: str = "-"


async def verify(cluster: Cluster) -> None:
    nodes, record = cluster.nodes, cluster.run.record
    await on_all(nodes, prove_timer)
    findings = dict(zip(nodes, await on_all(nodes, lambda n: _look(cluster, n)), strict=True))
    _divide_gpus(findings)
    for node, finding in findings.items():
        uuids = [gpu["uuid"] for gpu in finding.gpus]
        cluster.set_up(node, replace(cluster.setup(node), gpus=uuids))
    in_use = [(node.machine, gpu["uuid"]) for node in nodes for gpu in findings[node].gpus]
    # NCCL refuses two ranks on one GPU.
    record.backend = "nccl" if in_use and len(set(in_use)) == len(in_use) else "gloo"
    record.device = "cuda" if in_use else "cpu"
    for summary, finding in zip(record.nodes, findings.values(), strict=True):
        summary.gpus = [gpu["name"] for gpu in finding.gpus]
    try:
        if all(cluster.setup(node).has_torch for node in nodes):
            machines = len({node.machine for node in nodes})
            if machines > 1 or (in_use and cluster.world_size > 1):
                await _check_in_one_launch(cluster, findings)
            else:
                await on_all(nodes, lambda node: _check_gpus(cluster, node, findings[node]))
        elif needed := [node.role.fabric for node in nodes if node.role.needs_fabric]:
            raise GpuflowError(
                f"The environment has no torch, with which to prove that NCCL uses {needed[0]}. "
                "Add torch to environment.requirements."
            )
        elif in_use:
            note("The environment has no torch, so the GPUs were listed and not tried")
    finally:
        note(_table(findings))
    note(_what_trains(cluster, findings[nodes[0]], len(set(in_use))))


async def _look(cluster: Cluster, node: Node) -> Finding:
    facts = await cluster.ask(node, "describe", folder=node.folder, modules=[])
    if node.role.gpus == 0:
        return Finding([], "target.gpus is 0", facts["free_bytes"])
    found = await cluster.ask(node, "gpus", _GPU_CHECK_SECONDS)
    return Finding(found["gpus"], found["problem"], facts["free_bytes"])


def _divide_gpus(findings: dict[Node, Finding]) -> None:
    """Nodes on one machine get GPUs of their own if there are enough, and else take turns."""
    for node, finding in findings.items():
        sharing = [other for other in findings if other.machine == node.machine]
        index, found, wanted = sharing.index(node), finding.gpus, node.role.gpus
        each = wanted or len(found) // len(sharing)
        if wanted and wanted * len(sharing) > len(found):
            raise GpuflowError(
                f"{node.name}: target.gpus asks for {count(wanted * len(sharing), 'GPU')} on "
                f"its machine, which has {len(found)}"
                f"{f' ({finding.why_no_gpu})' if finding.why_no_gpu else ''}."
            )
        if found:
            own = found[index * each : (index + 1) * each]
            finding.gpus = own or [found[index % len(found)]]
    without = [node for node, finding in findings.items() if not finding.gpus]
    if 0 < len(without) < len(findings):
        raise GpuflowError(
            f"{without[0].name} has no GPU ({findings[without[0]].why_no_gpu}), and other nodes "
            "have. Leave it out, or set target.gpus to 0 to train on the CPU everywhere."
        )


async def _check_gpus(cluster: Cluster, node: Node, finding: Finding) -> None:
    setup = cluster.setup(node)
    if not setup.gpus:
        return
    visible = f"CUDA_VISIBLE_DEVICES={','.join(setup.gpus)}"
    argv = ["env", visible, setup.python, agent_path(node), "check-gpus"]
    result = await node.run(argv, stdin=b"{}", timeout=_GPU_CHECK_SECONDS)
    usable = 0 if result.code else len(json.loads(result.stdout.splitlines()[-1]))
    finding.matmul = "ok" if usable == len(setup.gpus) else "FAILED"
    if usable != len(setup.gpus):
        cause = result.last_lines(6) if result.code else f"torch sees {count(usable, 'GPU')}"
        remedies = [remedy for sign, remedy in _CUDA_REMEDIES.items() if sign in cause]
        raise GpuflowError(
            f"{node.name}: nvidia-smi lists its GPUs, but CUDA fails:\n{cause}\n"
            f"{next(iter(remedies), 'Repair the driver, or set target.gpus to 0 to use the CPU.')}"
        )


async def _check_in_one_launch(cluster: Cluster, findings: dict[Node, Finding]) -> None:
    """Each rank tries its GPU before the all-reduce. Only a failure is looked into node by node."""
    try:
        await _check_all_reduce(cluster, findings)
    except (Displaced, NodeLost, Unreachable):
        raise
    except GpuflowError:
        await on_all(cluster.nodes, lambda node: _check_gpus(cluster, node, findings[node]))
        raise
    for finding in findings.values():
        finding.matmul = "ok" if finding.gpus else "-"


async def _check_all_reduce(cluster: Cluster, findings: dict[Node, Finding]) -> None:
    attempt = begin_attempt(cluster, "check", cluster.nodes)
    await launch(cluster, attempt, check_program(cluster, attempt))
    follower = Follower(cluster, attempt)
    try:
        finished = await follower.follow(limit=_ALL_REDUCE_SECONDS)
    finally:
        await on_all(cluster.nodes, lambda node: node.end_processes())
    if not finished:
        raise GpuflowError(
            f"The nodes did not finish an all-reduce in {_ALL_REDUCE_SECONDS} seconds. Allow all "
            f"TCP traffic between {', '.join(node.address for node in cluster.nodes)}."
        )
    for node, journal in follower.journals.items():
        findings[node].all_reduce = f"{size(journal.latest['bandwidth']['bytes_per_second'])}/s"
        if node.role.fabric:
            network = await confirm_fabric(node, attempt_dir(node, attempt))
            findings[node].all_reduce += f" over {network}"


def _table(findings: dict[Node, Finding]) -> str:
    rows = [("node", "address", "GPUs", "driver", "matmul", "free disk", "all-reduce")]
    for node, found in findings.items():
        gpus = f"{len(found.gpus)} x {found.gpus[0]['name']}" if found.gpus else "none"
        driver = found.gpus[0]["driver"] if found.gpus else "-"
        checks = found.matmul, size(found.free_bytes), found.all_reduce
        rows.append((node.name, node.address, gpus, driver, *checks))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n  ".join(["Nodes:", *lines])


def _what_trains(cluster: Cluster, first: Finding, gpus: int) -> str:
    processes = count(cluster.world_size, "process")
    if not gpus:
        return f"Training on the CPU over gloo, in {processes} ({first.why_no_gpu})"
    if cluster.run.record.backend == "nccl":
        return f"Training on {count(gpus, 'GPU')} over NCCL"
    return f"Training on {count(gpus, 'GPU')} over gloo, because {processes} have to share"
