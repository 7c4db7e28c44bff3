"""Builds the CustomJob that a target describes, and works out its price."""

from __future__ import annotations

from typing import Any

from gpuflow.core import clock
from gpuflow.core.job.clouds import NodeGroup
from gpuflow.core.job.environment import REGISTRY_PASSWORD
from gpuflow.core.job.managed import VertexTarget
from gpuflow.core.job.schema import Job
from gpuflow.infra.pulumi.resources import filled_in
from gpuflow.infra.targets.base import Unsupported
from gpuflow.infra.targets.billing import gcp_catalog as catalog
from gpuflow.infra.targets.billing.catalog import HOURS_A_MONTH
from gpuflow.infra.targets.schedulers.managed.contract import Submission
from gpuflow.training.formats.launch import ARCHIVE

_FEE = 1.15
_SSD_GB_MONTH = 0.17
_RESERVATION_KEY = "compute.googleapis.com/reservation-name"
_FLEX_GPUS = ("l4", "a100", "h100", "h200", "b200")
_FLEX_SECONDS = 7 * 86400


def check(job: Job, target: VertexTarget) -> None:
    catalog.check(target)
    groups = target.node_groups()
    if not (job.store or "").startswith(("gs://", "gcs://")):
        raise Unsupported(
            f"a job on Vertex AI cannot reach the store {job.store or 'on this machine'}. "
            "Set store to a gs:// URL."
        )
    if sum((target.spot, target.flex_start, any(group.reservation for group in groups))) > 1:
        raise Unsupported("spot, flex_start and reservation exclude each other. Choose one.")
    environment, default_image = job.environment, VertexTarget.model_fields["image"].default
    if environment.image and target.image not in (default_image, environment.image):
        raise Unsupported("image and environment.image name different images. Remove one.")
    if environment.image and REGISTRY_PASSWORD in environment.secrets:
        raise Unsupported(
            "Vertex AI takes no registry's login. Push the image to Artifact Registry, and remove "
            f"{REGISTRY_PASSWORD}."
        )
    if environment.secrets and not target.service_account:
        raise Unsupported(
            "the job reads environment.secrets from Secret Manager, which Vertex AI's default "
            "account cannot use. Set service_account."
        )
    is_default_image = (environment.image or target.image) == default_image
    for group in groups:
        if catalog.gpus_and_price(group)[0] is None or (group.gpus and not accelerator(group)):
            raise Unsupported(f"the GPUs of {group.machine} are not known. Set gpu and gpus.")
        if is_default_image and (accelerator(group) or ("",))[0] == "nvidia-tesla-p4":
            raise Unsupported(
                "the default image's torch has no kernels for the P4. Choose a t4, or an image "
                "whose torch is built for CUDA 12.6."
            )
        if group.reservation and not str(group.reservation).startswith("projects/"):
            raise Unsupported("reservation should be projects/PROJECT/zones/ZONE/reservations/NAME")
    if target.flex_start:
        model = (accelerator(groups[0]) or ("",))[0]
        if len({group.machine for group in groups}) > 1 or not any(n in model for n in _FLEX_GPUS):
            raise Unsupported(
                "flex_start needs the same machine in both pools, with L4, A100, H100, H200 or "
                "B200 GPUs. Choose such a one, or remove flex_start."
            )
        if (job.limits.max_duration or 0) > _FLEX_SECONDS:
            raise Unsupported("flex_start runs for at most 7 days. Lower limits.max_duration.")


def replicas(target: VertexTarget) -> dict[str, int]:
    groups = target.node_groups()
    return {name: catalog.gpus_and_price(g)[0] or 0 for g in groups for name in g.node_names}


def hourly_cost(target: VertexTarget) -> float | None:
    total = 0.0
    for group in target.node_groups():
        if not (price := group.price or _FEE * (catalog.gpus_and_price(group)[1] or 0)):
            return None
        total += group.nodes * (price + group.disk_gb * _FEE * _SSD_GB_MONTH / HOURS_A_MONTH)
    return round(total, 4)


def custom_job(target: VertexTarget, submission: Submission) -> dict[str, Any]:
    python, folder = submission.job.environment.python or "python3", submission.folder
    name = submission.state.secret
    secret = [f"projects/{target.project}/secrets/{name}"] if name else []
    container = {
        "image_uri": submission.job.environment.image or target.image,
        "command": [python, f"{folder}/{ARCHIVE}"],
        "args": ["vertex", folder, *secret],
    }
    scheduling = {
        "timeout": f"{max(1, submission.state.deadline - int(clock.now()))}s",
        # The others cannot go on without a replica, and all resume from the checkpoint.
        "restart_job_on_worker_restart": True,
        "strategy": "SPOT" if target.spot else "FLEX_START" if target.flex_start else None,
        "max_wait_duration": f"{target.create_timeout:.0f}s" if target.flex_start else None,
    }
    spec = {
        "worker_pool_specs": [_pool(group, container) for group in target.node_groups()],
        "scheduling": scheduling,
        "service_account": target.service_account,
        "network": target.network,
    }
    labels = target.tags | submission.tags
    job = {"display_name": submission.run_id, "labels": labels, "job_spec": spec}
    parent = f"projects/{target.project}/locations/{submission.state.zone}"
    return {"parent": parent, "custom_job": filled_in(job, str, str)}


def _pool(group: NodeGroup, container: dict[str, Any]) -> dict[str, Any]:
    machine: dict[str, Any] = {"machine_type": group.machine}
    if gpus := accelerator(group):
        machine["accelerator_type"] = gpus[0].upper().replace("-", "_")
        machine["accelerator_count"] = gpus[1]
    if group.reservation:
        machine["reservation_affinity"] = {
            "reservation_affinity_type": "SPECIFIC_RESERVATION",
            "key": _RESERVATION_KEY,
            "values": [group.reservation],
        }
    disk = catalog.disk_type(group).replace("pd-balanced", "pd-ssd")
    return {
        "machine_spec": machine,
        "replica_count": group.nodes,
        "disk_spec": {"boot_disk_type": disk, "boot_disk_size_gb": group.disk_gb},
        "container_spec": container,
    }


def accelerator(group: NodeGroup) -> tuple[str, int] | None:
    named = (group.gpu, group.gpus) if group.gpu and group.gpus else None
    return catalog.attached_gpus(group) or catalog.own_gpus(group.machine) or named
