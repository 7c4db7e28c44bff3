"""Runs a user's command on the nodes of a run that another process may own."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from gpuflow.core.concurrency import on_all
from gpuflow.core.errors import BadInput, GpuflowError
from gpuflow.core.run.cluster import cluster_of
from gpuflow.core.run.record import RunRecord
from gpuflow.core.store import Store
from gpuflow.infra.remote.node import Completed, Node
from gpuflow.infra.targets.base import Owner
from gpuflow.infra.targets.registry import backend_of

# In the job's code, with the job's Python first on the path.
_ENTER = 'cd "$1/code" 2>/dev/null || cd "$1" || exit; PATH=${2:+$2:}$PATH; shift 2; exec "$@"'


async def execute_on_nodes(
    store: Store, record: RunRecord, argv: Sequence[str], timeout: float
) -> dict[str, Completed]:
    """Each node's outcome, by its name. One word is a line for the shell, as with ssh."""
    if (cluster := cluster_of(store, record)) is None:
        raise BadInput(
            f"{record.run_id} is {record.status}, and has no nodes. "
            "To look at them after a failure, use `gpuflow run --keep 30m`."
        )
    command = ["sh", "-c", argv[0]] if len(argv) == 1 else argv

    async def run(node: Node) -> Completed:
        python = cluster.setups[node.name].python if node.name in cluster.setups else ""
        entering = ["sh", "-c", _ENTER, "sh", node.folder, posixpath.dirname(python)]
        try:
            return await node.run([*entering, *command], timeout=timeout)
        except GpuflowError as error:
            return Completed(255, "", str(error))

    # Attaching changes nothing, so it needs no lease.
    target = backend_of(cluster.kind).open(cluster, store, Owner(lambda: None, lambda: None))
    try:
        nodes = await target.attach()
        outcomes = dict(zip((node.name for node in nodes), await on_all(nodes, run), strict=True))
    finally:
        target.close()
    unreached = Completed(255, "", "cannot be reached")
    return {node.name: unreached for node in record.nodes} | outcomes
