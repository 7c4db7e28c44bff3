"""Reaches the nodes of a run that another process may own, for a user's command or shell."""

from __future__ import annotations

import asyncio
import posixpath
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import TypeVar

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import BadInput, GpuflowError
from gpuflow.core.run.cluster import ClusterRecord, cluster_of, last_cluster_of
from gpuflow.core.run.record import RunRecord
from gpuflow.core.store import Store
from gpuflow.infra.remote.commands import enter_path
from gpuflow.infra.remote.forwarding import forwarding
from gpuflow.infra.remote.node import Completed, Shell
from gpuflow.infra.targets.base import NO_OWNER, NO_SHELL, Target
from gpuflow.infra.targets.registry import backend_of
from gpuflow.training.formats.launch import VARIABLES

_Result = TypeVar("_Result")
# In the job's code, with its variables. Before its program has started, there is only its Python.
_ENTER = f"""
cd "$1/code" 2>/dev/null || cd "$1" || exit
PATH=${{2:+$2:}}$PATH
[ ! -e "$1/{VARIABLES}" ] || . "$1/{VARIABLES}"
shift 2
exec "$@"
"""
_SHELL = ["sh", "-c", 'exec "$(command -v bash || echo sh)" -i']


async def execute_on_nodes(
    store: Store, record: RunRecord, argv: Sequence[str], timeout: float
) -> dict[str, Completed]:
    """Run a command on every node, and return the outcomes. A single word goes to a shell."""
    cluster = _cluster(store, record)
    command = ["sh", "-c", argv[0]] if len(argv) == 1 else argv

    async def run(node: Shell) -> Completed:
        try:
            return await node.run([*_entering(cluster, node), *command], timeout=timeout)
        except GpuflowError as error:
            return Completed(255, "", str(error))

    with closing(_target(store, cluster)) as target:
        nodes = await target.shells()
        outcomes = dict(zip((node.name for node in nodes), await on_all(nodes, run), strict=True))
    unreached = Completed(255, "", "cannot be reached")
    return {node.name: unreached for node in record.nodes} | outcomes


async def open_shell(
    store: Store, record: RunRecord, name: str | None, ports: Mapping[int, int]
) -> int:
    """Open a shell on a node, given by name or number, and return the shell's exit code.

    Meanwhile `ports` lead from this machine to the node. With no terminal, that is all it does.
    """
    cluster = _cluster(store, record)
    with closing(_target(store, cluster)) as target:
        nodes, names = await target.shells(), [each.name for each in record.nodes]
        if not names:
            raise BadInput(f"{record.run_id} has no nodes yet")
        by_word = {str(rank): each for rank, each in enumerate(names)} | {n: n for n in names}
        if (wanted := by_word.get("0" if name is None else name)) is None:
            raise BadInput(f"NODE: {record.run_id} has {', '.join(names)}, and no {name}")
        if (node := next((each for each in nodes if each.name == wanted), None)) is None:
            raise GpuflowError(f"{wanted} cannot be reached")
        if not (sys.stdin.isatty() or ports):
            raise BadInput(f"A shell needs a terminal. Use `gpuflow exec {record.run_id} -- CMD`.")
        async with forwarding(node, ports):
            if not sys.stdin.isatty():
                await asyncio.Event().wait()
            return await node.interact([*_entering(cluster, node, "--tty"), *_SHELL])


async def with_volume(store: Store, record: RunRecord, work: Callable[[Store], _Result]) -> _Result:
    """Do some work on the store that the run's nodes write to, which may be a mirror."""
    cluster = cluster_of(store, record)
    if cluster is None or cluster.attempt is None:
        return work(store)
    with closing(_target(store, cluster)) as target:
        return await asyncio.to_thread(work, target.volume)


def _cluster(store: Store, record: RunRecord) -> ClusterRecord:
    if backend_of(record.target).has_no_shell:
        raise BadInput(NO_SHELL.format(record.target))
    if cluster := last_cluster_of(store, record):
        return cluster
    raise BadInput(
        f"{record.run_id} is {record.status}, and has no nodes. To look at them after a run, "
        "use `gpuflow run --warm 30m`, or after only a failure `--keep 30m`."
    )


def _target(store: Store, cluster: ClusterRecord) -> Target:
    # Attaching changes nothing, so it needs no lease.
    return backend_of(cluster.kind).open(cluster, store, NO_OWNER)


def _entering(cluster: ClusterRecord, node: Shell, *options: str) -> list[str]:
    setup = cluster.setups.get(node.name)
    container = [enter_path(node), *options] if setup and setup.image_id else []
    programs = posixpath.dirname(setup.python) if setup else ""
    return [*container, "sh", "-c", _ENTER, "sh", node.folder, programs]
