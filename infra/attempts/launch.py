"""Starts an attempt, detached, on its nodes."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpuflow.core.concurrency import on_all
from gpuflow.core.run.record import Attempt
from gpuflow.infra.attempts.cluster import Cluster, agent_path
from gpuflow.infra.remote.commands import put_bytes
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.fabric import fabric_variables
from gpuflow.training.formats.spec import torchrun_arguments


@dataclass(frozen=True)
class Program:
    """What one node runs."""

    argv: list[str]
    cwd: str
    # Once per rank under torchrun, or else once on the node.
    per_rank: bool
    env: dict[str, str] = field(default_factory=dict)
    # Written into the attempt's folder first.
    files: dict[str, bytes] = field(default_factory=dict)
    # A folder to snapshot while it runs.
    checkpoint_dir: str | None = None


# Takes a node and the variables that describe the cluster to it.
ProgramFor = Callable[[Node, dict[str, str]], Program]


def attempt_dir(node: Node, attempt: Attempt) -> str:
    return f"{node.folder}/attempt-{attempt.number}"


def begin_attempt(
    cluster: Cluster, purpose: Literal["check", "train", "evaluate"], nodes: Sequence[Node]
) -> Attempt:
    record = cluster.run.record
    number = record.attempt.number + 1 if record.attempt else 1
    record.attempt = Attempt(
        number=number,
        purpose=purpose,
        nodes=[node.name for node in nodes],
        ranks=sum(cluster.setup(node).processes for node in nodes),
    )
    cluster.run.save()
    return record.attempt


def nodes_of(cluster: Cluster, attempt: Attempt) -> list[Node]:
    """Those of the attempt's nodes that are at hand."""
    return [node for node in cluster.nodes if node.name in attempt.nodes]


async def launch(cluster: Cluster, attempt: Attempt, program_for: ProgramFor) -> None:
    nodes = nodes_of(cluster, attempt)
    port = await cluster.ask(nodes[0], "free-port")

    async def start(node: Node) -> None:
        folder, setup = attempt_dir(node, attempt), cluster.setup(node)
        variables = cluster_variables(cluster, nodes, node, port)
        program = program_for(node, variables)
        for name, content in program.files.items():
            await put_bytes(node, content, f"{folder}/{name}")
        argv, cwd = program.argv, program.cwd
        if program.per_rank:
            argv = [*_torchrun(cluster, nodes, node, port), folder, cwd, *argv]
            cwd = folder
        await cluster.ask(
            node,
            "supervise",
            attempt=folder,
            argv=argv,
            cwd=cwd,
            env={
                **_runtime(cluster, node),
                **cluster.run.job.environment.env,
                **variables,
                **program.env,
            },
            secrets=cluster.secrets,
            checkpoint_dir=program.checkpoint_dir,
            gpus=setup.gpus,
        )

    await on_all(nodes, start)


def cluster_variables(
    cluster: Cluster, nodes: Sequence[Node], node: Node, port: int | str
) -> dict[str, str]:
    return {
        "GPUFLOW_NODE_RANK": str(nodes.index(node)),
        "GPUFLOW_NUM_NODES": str(len(nodes)),
        "GPUFLOW_NODE_ADDRS": ",".join(each.address for each in nodes),
        "GPUFLOW_GPUS_PER_NODE": str(len(cluster.setup(node).gpus)),
        "MASTER_ADDR": nodes[0].address,
        "MASTER_PORT": str(port),
    }


def _runtime(cluster: Cluster, node: Node) -> dict[str, str]:
    """Defaults, which the job's own variables override."""
    setup = cluster.setup(node)
    return {
        "PATH": f"{posixpath.dirname(setup.python)}:{setup.search_path}",
        "PYTHONUNBUFFERED": "1",
        "CUDA_VISIBLE_DEVICES": ",".join(setup.gpus),
        "OMP_NUM_THREADS": str(max(1, setup.cores // setup.processes)),
        # Left to themselves, both would go by the host's name, which peers may not resolve.
        "GLOO_SOCKET_IFNAME": node.interface,
        "NCCL_SOCKET_IFNAME": f"={node.interface}",
        **fabric_variables(node),
    }


def _torchrun(cluster: Cluster, nodes: Sequence[Node], node: Node, port: int) -> list[str]:
    setup = cluster.setup(node)
    place = len(nodes), nodes.index(node), setup.processes, node.address
    meeting = nodes[0].address, str(port), cluster.run.id
    return torchrun_arguments([setup.python, agent_path(node)], *place, *meeting, node.folder)
