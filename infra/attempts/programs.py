"""What the nodes run for each purpose."""

from __future__ import annotations

import json
import os
import re
from dataclasses import replace
from pathlib import Path

from gpuflow.core.job.rehearsal import REHEARSAL_STEPS
from gpuflow.core.job.trainer import architecture_for, preprocessing_for, settings_for
from gpuflow.core.registry.gate import champion_for_nodes, needs_scoring
from gpuflow.core.run.record import Attempt
from gpuflow.core.run.run import Run
from gpuflow.infra.attempts.cluster import Cluster, agent_path
from gpuflow.infra.attempts.launch import Program, ProgramFor, attempt_dir
from gpuflow.infra.attempts.shards import bounds_of, data_dir, shard_dir
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.environment import code_dir
from gpuflow.infra.setup.fabric import logging_variables
from gpuflow.training.formats.shards import Dataset
from gpuflow.training.formats.spec import CHAMPION, DATASET, SPEC, TrainerSpec

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


def output_dir(node: Node) -> str:
    return f"{node.folder}/output"


def checkpoint_dir(node: Node) -> str:
    return f"{node.folder}/checkpoint"


def pretrained_path(node: Node) -> str:
    return f"{node.folder}/pretrained"


def champion_dir(node: Node) -> str:
    return f"{node.folder}/{CHAMPION}"


def check_program(cluster: Cluster, attempt: Attempt) -> ProgramFor:
    record = cluster.run.record
    spec = json.dumps({"device": record.device, "backend": record.backend}).encode()

    def program(node: Node, _: dict[str, str]) -> Program:
        env = logging_variables(attempt_dir(node, attempt)) if node.role.fabric else {}
        return replace(_ours(cluster, node, attempt, "check", {SPEC: spec}), env=env)

    return program


def trainer_program(
    cluster: Cluster, attempt: Attempt, dataset: Dataset, restored_ranks: int
) -> ProgramFor:
    run, manifest = cluster.run, dataset.dump()
    champion = champion_for_nodes(run)

    def program(node: Node, _: dict[str, str]) -> Program:
        spec = replace(
            _spec_on(cluster, node, dataset),
            pretrained=run.record.pretrained and pretrained_path(node),
            restored_ranks=restored_ranks,
            starts_from_champion=champion is not None and run.job.train.warm_start,
            scores_champion=champion is not None and needs_scoring(run, champion),
        )
        return _ours(cluster, node, attempt, "train", {SPEC: spec.dump(), DATASET: manifest})

    return program


def scoring_program(cluster: Cluster, attempt: Attempt, dataset: Dataset) -> ProgramFor:
    """Scores the model that lies in the nodes' champion folders."""

    def program(node: Node, _: dict[str, str]) -> Program:
        files = {SPEC: _spec_on(cluster, node, dataset).dump(), DATASET: dataset.dump()}
        return _ours(cluster, node, attempt, "score", files)

    return program


def trainer_spec(
    run: Run, dataset: Dataset, bounds: dict[str, list[int]], folder: str, shards: str
) -> TrainerSpec:
    """For a fresh start on the CPU, in a folder that is laid out as a node's."""
    preprocessing = preprocessing_for(run.job, dataset)
    return TrainerSpec(
        settings=settings_for(run.job),
        architecture=architecture_for(run.job, dataset, preprocessing),
        preprocessing=preprocessing,
        bounds=bounds,
        device="cpu",
        backend="gloo",
        shard_dir=shards,
        code_dir=f"{folder}/code",
        output_dir=f"{folder}/output",
        pretrained=None,
        restored_ranks=0,
        champion_dir=f"{folder}/{CHAMPION}",
    )


def _spec_on(cluster: Cluster, node: Node, dataset: Dataset) -> TrainerSpec:
    run, bounds = cluster.run, bounds_of(cluster, dataset)
    assert run.record.device and run.record.backend
    spec = trainer_spec(run, dataset, bounds, node.folder, shard_dir(cluster, node))
    return replace(spec, device=run.record.device, backend=run.record.backend)


def users_program(cluster: Cluster) -> ProgramFor:
    train, rehearsal = cluster.run.job.train, cluster.run.record.rehearsal

    def program(node: Node, variables: dict[str, str]) -> Program:
        env, python = _users_variables(cluster, node), cluster.setup(node).python
        if champion_for_nodes(cluster.run):
            env["GPUFLOW_CHAMPION_DIR"] = champion_dir(node)
        args = _expanded(cluster, train.args, variables | env)
        if train.script and rehearsal:
            script = _shipped(cluster, train.script)
            argv = [python, agent_path(node), "rehearse", script, str(REHEARSAL_STEPS), *args]
        elif train.script:
            argv = [python, _shipped(cluster, train.script), *args]
        elif isinstance(train.command, str):
            line = f'{train.command.strip()} "$@"' if args else train.command
            argv = ["/bin/sh", "-c", line, "sh", *args]
        else:
            argv = [*_expanded(cluster, train.command or [], variables | env), *args]
        per_rank = train.script is not None
        return Program(argv, code_dir(node), per_rank, env, checkpoint_dir=checkpoint_dir(node))

    return program


def evaluation_program(cluster: Cluster) -> ProgramFor:
    evaluate = cluster.run.job.evaluate

    def program(node: Node, variables: dict[str, str]) -> Program:
        assert evaluate.script is not None
        # A script that joins a process group finds itself the only member.
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
        env = _users_variables(cluster, node) | alone
        args = _expanded(cluster, evaluate.args, variables | env)
        argv = [cluster.setup(node).python, _shipped(cluster, evaluate.script), *args]
        return Program(argv, code_dir(node), per_rank=False, env=env)

    return program


def _ours(
    cluster: Cluster, node: Node, attempt: Attempt, command: str, files: dict[str, bytes]
) -> Program:
    argv = [cluster.setup(node).python, agent_path(node), command, attempt_dir(node, attempt)]
    cwd = code_dir(node) if cluster.run.job.train.workdir else node.folder
    return Program(argv, cwd, per_rank=True, files=files)


def _users_variables(cluster: Cluster, node: Node) -> dict[str, str]:
    own_path = cluster.run.job.environment.env.get("PYTHONPATH")
    search = [code_dir(node), f"{code_dir(node)}/src", *([own_path] if own_path else [])]
    return {
        "GPUFLOW_DATA_DIR": data_dir(cluster, node),
        "GPUFLOW_CHECKPOINT_DIR": checkpoint_dir(node),
        "GPUFLOW_OUTPUT_DIR": output_dir(node),
        "PYTHONPATH": os.pathsep.join(search),
        **({"GPUFLOW_REHEARSAL": "1"} if cluster.run.record.rehearsal else {}),
    }


def _expanded(cluster: Cluster, args: list[str], variables: dict[str, str]) -> list[str]:
    """Secrets are not among the variables, since anyone on a node can read a command line."""
    known = cluster.run.job.environment.env | variables
    return [_VARIABLE.sub(lambda at: known.get(at[1] or at[2], at[0]), arg) for arg in args]


def _shipped(cluster: Cluster, file: str) -> str:
    return "./" + Path(file).relative_to(cluster.run.job.train.workdir or "").as_posix()
