"""Finds each node's GPUs, and proves that they compute and that the nodes can talk."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import GpuflowError
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import NodeSetup
from gpuflow.core.run.record import RunRecord
from gpuflow.core.run.run import Run
from gpuflow.core.units import count, duration, size
from gpuflow.infra.attempts.follow import Follower
from gpuflow.infra.attempts.launch import next_launch
from gpuflow.infra.remote.commands import ask
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.fabric import confirm_fabric
from gpuflow.infra.setup.reuse import LastCheck
from gpuflow.infra.targets.machines.cloud.guest import prove_timer
from gpuflow.training.formats.launch import Launch, attempt_folder

_LISTING_SECONDS = 600
# A node is named if it has less than this share of its peers' speed. Networks vary the more.
_SLOW_GPU, _SLOW_LINK = 0.7, 0.25


@dataclass
class Finding:
    gpus: list[dict[str, str]] = field(default_factory=list)
    why_no_gpu: str | None = None
    free_bytes: int = 0
    matmul: str = "-"
    all_reduce: str = "-"
    # Each GPU's operations per second, and the node's bytes per second to a neighbour.
    flops: list[float] = field(default_factory=list)
    link: float | None = None
    triton_problem: str | None = None


async def verify(
    run: Run,
    nodes: list[Node],
    setups: dict[str, NodeSetup],
    follower: Follower,
    secrets: dict[str, str],
) -> None:
    """Prove that the nodes' GPUs work together, and add each node's GPUs to `setups`."""
    record = run.record
    await on_all(nodes, prove_timer)
    found = await on_all(nodes, lambda node: _look(node, setups[node.name].python))
    findings = dict(zip(nodes, found, strict=True))
    _divide_gpus(findings)
    for node, finding in findings.items():
        setup = setups[node.name]
        setup.gpus, setup.why_no_gpu = [gpu["uuid"] for gpu in finding.gpus], finding.why_no_gpu
        setup.gpu_names = [gpu["name"] for gpu in finding.gpus]
    what_trains, in_use = take_findings(record, nodes, setups), any(each.gpus for each in found)
    try:
        if all(setups[node.name].has_torch for node in nodes):
            if in_use or len({node.machine for node in nodes}) > 1:
                await _check_unless_fresh(run, setups, follower, secrets, findings)
        elif needed := [node.role.fabric for node in nodes if node.role.needs_fabric]:
            raise GpuflowError(
                f"The environment has no torch, with which to prove that NCCL uses {needed[0]}. "
                "Add torch to environment.requirements."
            )
        elif in_use:
            note("The environment has no torch, so the GPUs were listed and not tried")
    finally:
        note(_table(findings))
    _require_triton(findings)
    by_name = {node.name: finding for node, finding in findings.items()}
    for warning in _stragglers(by_name, gpus_are_shared=record.backend != "nccl"):
        note(warning)
    note(what_trains)


async def verify_alone(node: Node, setup: NodeSetup, device: str | None) -> None:
    """Check a node that is to join others, which are busy, and add its GPUs to `setup`."""
    await prove_timer(node)
    _divide_gpus({node: (found := await _look(node, setup.python))})
    if device == "cuda" and not found.gpus:
        raise GpuflowError(f"{node.name} has no GPU ({found.why_no_gpu}), and other nodes have")
    gpus = found.gpus if device == "cuda" else []
    setup.gpus, setup.gpu_names = [gpu["uuid"] for gpu in gpus], [gpu["name"] for gpu in gpus]
    setup.why_no_gpu = found.why_no_gpu
    if gpus and setup.has_torch:
        await ask(node, setup.python, "check-gpus", _LISTING_SECONDS)


def take_findings(record: RunRecord, nodes: list[Node], setups: dict[str, NodeSetup]) -> str:
    """Note in the record what trains, and say it."""
    in_use = [(node.machine, gpu) for node in nodes for gpu in setups[node.name].gpus]
    # NCCL refuses two ranks on one GPU.
    record.backend = "nccl" if in_use and len(set(in_use)) == len(in_use) else "gloo"
    record.device = "cuda" if in_use else "cpu"
    for summary, node in zip(record.nodes, nodes, strict=True):
        summary.gpus = setups[node.name].gpu_names
    processes = count(sum(len(setups[node.name].gpus) or 1 for node in nodes), "process")
    if not in_use:
        return f"Training on the CPU over gloo, in {processes} ({setups[nodes[0].name].why_no_gpu})"
    gpus = count(len(set(in_use)), "GPU")
    if record.backend == "nccl":
        return f"Training on {gpus} over NCCL"
    return f"Training on {gpus} over gloo, because {processes} have to share"


async def _look(node: Node, python: str) -> Finding:
    request = {"folder": node.folder, "lists_gpus": node.role.gpus != 0}
    found = await ask(node, python, "inventory", _LISTING_SECONDS, **request)
    return Finding(found["gpus"], found["problem"], found["free_bytes"])


def _divide_gpus(findings: dict[Node, Finding]) -> None:
    """Give nodes on one machine GPUs of their own, or let them share if there are too few."""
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


async def _check_unless_fresh(
    run: Run,
    setups: dict[str, NodeSetup],
    follower: Follower,
    secrets: dict[str, str],
    findings: dict[Node, Finding],
) -> None:
    facts = [
        [found.gpus, setups[node.name].python, setups[node.name].image_id, node.role.needs_fabric]
        for node, found in findings.items()
    ]
    last = LastCheck(run, list(findings), facts)
    # After a failure the nodes are in doubt, and a rehearsal is meant to try everything.
    if not (run.record.attempts or run.record.rehearsal) and (age := last.seconds_ago()):
        note(f"These nodes have passed their check {duration(age)} ago, so it is not repeated")
        return
    last.forget()
    gpus = {node.name: len(found.gpus) for node, found in findings.items()}
    await _check(follower, next_launch(run, "check", gpus), secrets, findings)
    if not any(each.triton_problem for each in findings.values()):
        last.renew()


async def _check(
    follower: Follower, launch: Launch, secrets: dict[str, str], findings: dict[Node, Finding]
) -> None:
    await follower.start(launch, secrets)
    await follower.follow()
    for node, finding in findings.items():
        finding.matmul = "ok" if finding.gpus else "-"
        if not (measured := follower.latest[node.name].get("measured")):
            continue
        finding.flops, finding.link = measured["flops"], measured["link"]
        finding.triton_problem = measured.get("triton")
        if finding.flops:
            finding.matmul = _teraflops(min(finding.flops))
        if measured["all_reduce"]:
            finding.all_reduce = _rate(measured["all_reduce"])
            if node.role.fabric:
                network = await confirm_fabric(node, attempt_folder(node.folder, launch.number))
                finding.all_reduce += f" over {network}"
    await follower.close()


def _require_triton(findings: dict[Node, Finding]) -> None:
    for node, finding in findings.items():
        if finding.triton_problem:
            raise GpuflowError(
                f"{node.name} cannot run a Triton kernel, as torch.compile does "
                f"({finding.triton_problem}). Triton needs gcc, the headers of the job's Python, "
                "and a GPU that it supports. See to that, or set train.compile to false."
            )


def _stragglers(findings: dict[str, Finding], gpus_are_shared: bool) -> Iterator[str]:
    gpus = {
        f"GPU {gpu['index']} of {name} multiplies matrices": flops
        for name, found in findings.items()
        for gpu, flops in zip(found.gpus, found.flops, strict=False)
        if not gpus_are_shared
    }
    links = {f"{name} reaches its neighbours": f.link for name, f in findings.items() if f.link}
    for speeds, share, shown in ((gpus, _SLOW_GPU, _teraflops), (links, _SLOW_LINK, _rate)):
        for what, speed in speeds.items():
            others = [each for other, each in speeds.items() if other != what]
            if others and speed < share * (usual := statistics.median(others)):
                yield (
                    f"Warning: {what} at {shown(speed)}, and its peers at {shown(usual)}. All "
                    "ranks wait for the slowest, so replace that node or leave it out."
                )


def _teraflops(flops: float) -> str:
    return f"{flops / 1e12:,.0f} TFLOP/s"


def _rate(bytes_per_second: float) -> str:
    return f"{size(bytes_per_second)}/s"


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
