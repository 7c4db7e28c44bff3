"""Databricks' node types and runtimes, and which of them go together."""

from __future__ import annotations

import re

from gpuflow.core.job.environment import REGISTRY_PASSWORD
from gpuflow.core.job.managed import DatabricksTarget
from gpuflow.core.job.schema import Job, runs_in_workspace
from gpuflow.infra.targets.base import Unsupported
from gpuflow.infra.targets.billing.aws_catalog import gpus_of as aws_gpus
from gpuflow.infra.targets.billing.gcp_catalog import own_gpus as gcp_gpus

TASK_GPUS = "spark.task.resource.gpu.amount"
_RUNTIME = "17.3.x-{}-ml-scala2.13"
# Container Services takes no ML runtime, even on GPUs.
_IMAGE_RUNTIME = "17.3.x-scala2.13"
# The first with torch 2.6.
_OLDEST_RUNTIME = 16, 4
_AZURE_GPUS = {
    **{f"NC{cores}as_T4_v3": 1 for cores in (4, 8, 16)},
    **{"NC64as_T4_v3": 4, "NV36ads_A10_v5": 1, "NV72ads_A10_v5": 2, "ND96asr_v4": 8},
    **{"NC24ads_A100_v4": 1, "NC48ads_A100_v4": 2, "NC96ads_A100_v4": 4},
    **{"NC40ads_H100_v5": 1, "NC80adis_H100_v5": 2},
}
_CLOUDS = "aws", "azure", "gcp"
_CLUSTER_SETTINGS = (
    *("machine", "driver_machine", "autoscale", "runtime", "spark_conf", "policy", "tags", "spot"),
    *(f"{cloud}_attributes" for cloud in _CLOUDS),
)


def check(job: Job, target: DatabricksTarget) -> None:
    if job.environment.python:
        raise Unsupported("the runtime brings its own Python. Remove environment.python.")
    if target.single_node and (target.nodes > 1 or target.autoscale):
        raise Unsupported("single_node has no workers. Remove it, or nodes and autoscale.")
    if target.single_node and target.spot:
        raise Unsupported("the driver is always on demand. Remove spot or single_node.")
    if runs_in_workspace(job):
        _check_notebook(job, target)
    elif has_gpu_tasks(target) and (amount := target.spark_conf.get(TASK_GPUS, "1")) != "1":
        # TorchDistributor would raise, or start fewer tasks than there are nodes.
        raise Unsupported(f"{TASK_GPUS} is {amount}, and each GPU needs a task. Set it to 1.")
    if job.environment.image:
        _check_image(job, target)
    if target.has_own_cluster:
        _check_machines(target)
        if not job.environment.image:
            _check_runtime(target, needs_torch=not runs_in_workspace(job))
        _check_size(target)
    elif unused := [name for name in _CLUSTER_SETTINGS if getattr(target, name)]:
        raise Unsupported(
            f"the cluster {target.cluster} is used as it is. Remove {unused[0]}, or set cluster "
            "to job or all_purpose."
        )
    elif target.gpus is None:
        raise Unsupported(f"set gpus to the number on each worker of {target.cluster}, or to 0")


def replicas(target: DatabricksTarget) -> dict[str, int]:
    """Return each node's GPU count. TorchDistributor starts a task per GPU, each a node to us."""
    gpus = gpus_per_machine(target)
    if target.single_node:
        return {"driver": gpus}
    return {f"task-{index}": min(gpus, 1) for index in range(target.nodes * (gpus or 1))}


def hourly_cost(target: DatabricksTarget) -> float | None:
    workers = target.autoscale.max_workers if target.autoscale else target.nodes
    return target.price and target.price * (1 if target.single_node else workers + 1)


def gpus_per_machine(target: DatabricksTarget) -> int:
    return target.gpus if target.gpus is not None else _gpus_of(target.machine or "") or 0


def has_gpu_tasks(target: DatabricksTarget) -> bool:
    return not target.single_node and gpus_per_machine(target) > 0


def runtime_of(target: DatabricksTarget, has_image: bool = False) -> str:
    if has_image:
        return target.runtime or _IMAGE_RUNTIME
    return target.runtime or _RUNTIME.format(
        "gpu" if _gpus_of(target.machine or "") != 0 else "cpu"
    )


def _cloud_of(machine: str) -> str:
    return "azure" if machine.startswith("Standard_") else "aws" if "." in machine else "gcp"


def _gpus_of(machine: str) -> int | None:
    """Return a machine type's number of GPUs, or None if it has an unknown number."""
    if _cloud_of(machine) == "azure":
        size = machine.removeprefix("Standard_")
        return _AZURE_GPUS.get(size) if size.startswith("N") else 0
    if _cloud_of(machine) == "aws":
        return aws_gpus(machine) if machine.startswith(("g", "p")) else 0
    return (gcp_gpus(machine) or ("", None))[1] if machine.startswith(("a", "g")) else 0


def _check_machines(target: DatabricksTarget) -> None:
    if target.machine is None:
        raise Unsupported("machine is required: the workers' node type, such as g5.xlarge")
    for machine in filter(None, (target.machine, target.driver_machine)):
        cloud = _cloud_of(machine)
        for other in set(_CLOUDS) - {cloud}:
            if getattr(target, f"{other}_attributes"):
                raise Unsupported(
                    f"{machine} is a node type on {cloud}, and cannot have {other}_attributes. "
                    f"Use {cloud}_attributes, or a node type of {other}."
                )
        if cloud != target.cloud:
            raise Unsupported(f"{machine} is a node type on {cloud}. Choose one of {target.cloud}.")
    has = _gpus_of(target.machine)
    if has is None and target.gpus is None:
        raise Unsupported(f"the GPUs of {target.machine} are not known. Set gpus.")
    if has is not None and target.gpus not in (None, 0, has):
        raise Unsupported(
            f"{target.machine} has {has} GPUs. Remove gpus, or choose another machine."
        )


def _check_runtime(target: DatabricksTarget, needs_torch: bool) -> None:
    runtime = runtime_of(target)
    for machine in filter(None, (target.machine, target.driver_machine)):
        if ("-gpu-" in runtime) != (_gpus_of(machine) != 0):
            fitting = "cpu" if "-gpu-" in runtime else "gpu"
            raise Unsupported(
                f"the runtime {runtime} does not run on {machine}, which is a {fitting.upper()} "
                f"node. Choose another machine, or a runtime such as {_RUNTIME.format(fitting)}."
            )
    version = re.match(r"(\d+)\.(\d*)", runtime)
    is_old = version and (int(version[1]), int(version[2] or 0)) < _OLDEST_RUNTIME
    if needs_torch and (is_old or "-ml-" not in runtime):
        raise Unsupported(
            f"the runtime {runtime} has no torch, or one that is older than 2.6. Choose an ML "
            "runtime of 16.4 or later."
        )


def _check_image(job: Job, target: DatabricksTarget) -> None:
    if not target.has_own_cluster:
        raise Unsupported(
            f"the cluster {target.cluster} is used as it is. Remove environment.image."
        )
    if "-ml-" in (target.runtime or ""):
        raise Unsupported(f"an ML runtime takes no image. Choose one such as {_IMAGE_RUNTIME}.")
    if target.cluster != "job" and REGISTRY_PASSWORD in job.environment.secrets:
        raise Unsupported("a registry's login is sent only with a job. Set cluster to job.")


def _check_size(target: DatabricksTarget) -> None:
    if (scale := target.autoscale) is None:
        return
    if scale.min_workers > scale.max_workers:
        raise Unsupported("autoscale.min_workers is more than max_workers")
    if target.nodes > scale.min_workers:
        each = gpus_per_machine(target) or 1
        raise Unsupported(
            f"all {target.nodes * each} processes must start at once, and autoscale.min_workers "
            f"holds {scale.min_workers * each}. Raise it to {target.nodes}, or lower nodes."
        )


def _check_notebook(job: Job, target: DatabricksTarget) -> None:
    given = {
        "data.source": job.data.source,
        "evaluate.script": job.evaluate.script,
        **{f"environment.{name}": value for name, value in job.environment},
    }
    if unused := [name for name, value in given.items() if value]:
        raise Unsupported(
            f"a notebook or JAR gets only train.args and target.libraries. Remove {unused[0]}."
        )
    if job.train.notebook and not all("=" in each for each in job.train.args):
        raise Unsupported("a notebook's train.args are its parameters. Write each as NAME=VALUE.")
    if job.train.main_class and not any(each.jar or each.maven for each in target.libraries):
        raise Unsupported("train.main_class needs its JAR. Add {jar: PATH} to libraries.")
