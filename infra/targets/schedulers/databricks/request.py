"""Builds the Databricks cluster and run that a target describes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from gpuflow.core import clock
from gpuflow.core.job.managed import DatabricksTarget, Library
from gpuflow.core.job.schema import runs_in_workspace
from gpuflow.core.store import keys
from gpuflow.infra.pulumi.resources import Resource, filled_in
from gpuflow.infra.targets.billing.aws_catalog import has_instance_store
from gpuflow.infra.targets.schedulers.databricks.catalog import TASK_GPUS, has_gpu_tasks, runtime_of
from gpuflow.infra.targets.schedulers.managed.contract import Submission
from gpuflow.training.formats.files import digest_of
from gpuflow.training.formats.launch import ARCHIVE

# Databricks runs a file and not a command, so this one starts the runner's archive.
STARTER = "start.py"
STARTER_CODE = b"""import runpy, sys

sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_SINGLE_NODE = {"spark.databricks.cluster.profile": "singleNode", "spark.master": "local[*]"}
_SPOT = {"aws": "SPOT", "azure": "SPOT_AZURE", "gcp": "PREEMPTIBLE_GCP"}
_EBS = {"ebs_volume_type": "GENERAL_PURPOSE_SSD", "ebs_volume_count": 1, "ebs_volume_size": 100}


def program(target: DatabricksTarget, submission: Submission) -> list[Resource]:
    if target.cluster != "all_purpose":
        return []
    known = submission.state.known
    provider = {"host": known["host"], "profile": target.profile or known["profile"] or None}
    cluster = _cluster(target, submission) | {
        "cluster_name": f"gpuflow-{submission.run_id}",
        "autotermination_minutes": round(target.autotermination / 60),
        "libraries": list(map(_library, target.libraries)) or None,
    }
    return [
        Resource("pulumi:providers:databricks", "databricks", provider),
        Resource("databricks:index/cluster:Cluster", "cluster", cluster),
    ]


def submit_run(target: DatabricksTarget, submission: Submission) -> dict[str, Any]:
    task = {"task_key": "train", **_work(target, submission)}
    if target.cluster == "all_purpose":
        task["existing_cluster_id"] = submission.state.known["cluster"]
    else:
        task["libraries"] = list(map(_library, target.libraries)) or None
        task["new_cluster"] = _cluster(target, submission) if target.cluster == "job" else None
        task["existing_cluster_id"] = None if target.cluster == "job" else target.cluster
    return {
        "run_name": run_name(submission.tags),
        # The SDK sends a submit again by itself after a 503.
        "idempotency_token": digest_of(submission.tags),
        "timeout_seconds": max(1, submission.state.deadline - int(clock.now())),
        "tasks": [filled_in(task, str, str)],
    }


def run_name(tags: Mapping[str, str]) -> str:
    """Return a name that holds our tags, since a submitted run takes no tags."""
    return " ".join(f"{key}={value}" for key, value in tags.items())


def tags_in(name: str) -> dict[str, str]:
    return dict(re.findall(r"(\S+)=(\S+)", name))


def _work(target: DatabricksTarget, submission: Submission) -> dict[str, Any]:
    train, folder = submission.job.train, submission.folder
    output = f"{submission.mount}/{keys.of_run(submission.run_id, keys.MODEL)}"
    args = [re.sub(r"\$\{?GPUFLOW_OUTPUT_DIR\b\}?", lambda _: output, arg) for arg in train.args]
    if train.notebook:
        parameters = {"GPUFLOW_OUTPUT_DIR": output, **dict(arg.split("=", 1) for arg in args)}
        return {"notebook_task": {"notebook_path": train.notebook, "base_parameters": parameters}}
    if train.main_class:
        return {"spark_jar_task": {"main_class_name": train.main_class, "parameters": args}}
    where = "driver" if target.single_node else "workers"
    argv = [f"{folder}/{ARCHIVE}", "databricks", folder, where]
    if submission.state.secret:
        argv.append(submission.state.secret)
    return {"spark_python_task": {"python_file": f"{folder}/{STARTER}", "parameters": argv}}


def _cluster(target: DatabricksTarget, submission: Submission) -> dict[str, Any]:
    single, scale = target.single_node, target.autoscale
    tags = target.tags | submission.tags | ({"ResourceClass": "SingleNode"} if single else {})
    settings = _SINGLE_NODE if single else {}
    if has_gpu_tasks(target) and not (target.policy or runs_in_workspace(submission.job)):
        settings = {TASK_GPUS: "1"}
    image, login = submission.job.environment.image, submission.login
    if image:
        # Otherwise the container could not see the volume.
        settings = settings | {"spark.databricks.unityCatalog.volumes.enabled": "true"}
    auth = login and {"username": login[0], "password": login[1]}
    return {
        "spark_version": runtime_of(target, has_image=bool(image)),
        "docker_image": image and {"url": image, "basic_auth": auth},
        "node_type_id": target.machine,
        "driver_node_type_id": target.driver_machine,
        "num_workers": None if scale else 0 if single else target.nodes,
        "autoscale": scale and scale.model_dump(),
        # The only mode that has both Unity Catalog and the ML runtimes.
        "data_security_mode": "SINGLE_USER",
        "single_user_name": submission.state.known["user"],
        "spark_conf": settings | target.spark_conf or None,
        "custom_tags": tags,
        f"{target.cloud}_attributes": _attributes(target) or None,
        "policy_id": target.policy,
        "apply_policy_default_values": True if target.policy else None,
    }


def _attributes(target: DatabricksTarget) -> dict[str, Any]:
    """Return the cluster's cloud attributes, without our defaults if a policy has its own."""
    ours: dict[str, Any] = {} if target.policy else {"first_on_demand": 1}
    if target.cloud == "aws" and not target.policy:
        # Only here is the API's default spot, for the driver too.
        ours["availability"] = "ON_DEMAND"
        if not all(map(has_instance_store, filter(None, (target.machine, target.driver_machine)))):
            ours |= _EBS
    if target.spot:
        ours |= {"first_on_demand": 1, "availability": _SPOT[target.cloud]}
    return {**ours, **getattr(target, f"{target.cloud}_attributes")}


def _library(library: Library) -> dict[str, Any]:
    pypi, maven = library.pypi, library.maven
    nested = {"pypi": pypi and {"package": pypi}, "maven": maven and {"coordinates": maven}}
    return library.model_dump() | nested
