"""Describes a job to its replicas, with the same programs that any node would run."""

from __future__ import annotations

import copy
import io
import json
import posixpath
import tomllib
import zipfile
from dataclasses import dataclass
from typing import Any, cast

from gpuflow.core.job.schema import runs_own_program
from gpuflow.core.registry.gate import champion_for_nodes
from gpuflow.core.run.record import Attempt
from gpuflow.core.run.run import REQUIREMENTS, Run
from gpuflow.infra.attempts.cluster import Cluster, Setup
from gpuflow.infra.attempts.launch import ProgramFor, cluster_variables
from gpuflow.infra.attempts.model import describe_model
from gpuflow.infra.attempts.programs import evaluation_program, trainer_program, users_program
from gpuflow.infra.attempts.shards import parts_for, shards_for
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.environment import needed_modules
from gpuflow.training.formats import launch as words
from gpuflow.training.formats.launch import Launch, Role
from gpuflow.training.formats.spec import CHAMPION, REQUIREMENTS_POINTER, SPEC


@dataclass(frozen=True)
class _Replica:
    """Those of a node's attributes that go into its program."""

    name: str
    address: str = words.MASTER_ADDR
    folder: str = words.FOLDER
    shard_cache: str = f"{words.FOLDER}/shards"


def launch_for(owner: Cluster, replicas: dict[str, int], is_mirrored: bool) -> Launch:
    cluster, run = copy.copy(owner), owner.run
    cluster.nodes = nodes = [cast(Node, _Replica(name)) for name in replicas]
    for node, gpus in zip(nodes, replicas.values(), strict=True):
        cluster.set_up(node, Setup(words.PYTHON, "", 1, True, list(map(str, range(gpus)))))
    dataset, champion = run.dataset(), champion_for_nodes(run)
    if runs_own_program(run.job):
        training = users_program(cluster)
    else:
        assert dataset is not None
        attempt = Attempt(number=1, purpose="train", nodes=list(replicas), ranks=cluster.world_size)
        training = trainer_program(cluster, attempt, dataset, restored_ranks=0)
    roles = [
        Role(
            node.name,
            replicas[node.name],
            _described(cluster, training, nodes, node),
            [shard.name for shard in shards_for(cluster, node, dataset)] if dataset else [],
            parts_for(cluster, node, dataset) if dataset and dataset.kind == "files" else None,
        )
        for node in nodes
    ]
    evaluation = None
    if run.job.evaluate.script:
        evaluation = _described(cluster, evaluation_program(cluster), nodes[:1], nodes[0])
    return Launch(
        roles,
        evaluation,
        run.job.environment.env,
        needed_modules(run.job, dataset),
        _pip_arguments(run),
        run.record.pretrained,
        (run.key(CHAMPION) if is_mirrored else champion.folder) if champion else None,
        describe_model(run).dump().decode(),
        run.job.limits.stall,
        *run.budget.last_moments(),
    )


def _described(
    cluster: Cluster, program_for: ProgramFor, nodes: list[Node], node: Node
) -> dict[str, Any]:
    variables = cluster_variables(cluster, nodes, node, words.MASTER_PORT)
    if len(nodes) > 1:
        variables["GPUFLOW_NODE_ADDRS"] = words.ADDRESSES
    program = program_for(node, variables)
    spec = json.loads(program.files[SPEC]) if program.files else None
    kept = {key: value for key, value in vars(program).items() if key != "files"}
    return kept | {"env": variables | program.env, "spec": spec}


def _pip_arguments(run: Run) -> list[str]:
    if (archive := run.store.read(run.key(REQUIREMENTS))) is None:
        return []
    with zipfile.ZipFile(io.BytesIO(archive)) as members:
        name = members.read(REQUIREMENTS_POINTER).decode()
        if not name.endswith(".toml"):
            return ["--requirement", posixpath.basename(name)]
        project = tomllib.loads(members.read(name).decode("utf-8-sig")).get("project", {})
    # Only building the project can tell what it does not list.
    is_listed = project and "dependencies" not in project.get("dynamic", ())
    return list(project.get("dependencies", ())) if is_listed else ["."]
