"""Builds the Kubernetes objects of one job, as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gpuflow.core.job.environment import REGISTRY_PASSWORD
from gpuflow.core.job.queued import KubernetesTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.store import is_bucket
from gpuflow.infra.targets.billing.vendor import RUN_TAG
from gpuflow.infra.targets.schedulers.driver import job_name
from gpuflow.training.formats import ticket
from gpuflow.training.formats.launch import ARCHIVE

Object = dict[str, Any]
DEFAULT_IMAGE = "pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime"
# The other has no C compiler, which `train.compile` needs.
COMPILING_IMAGE = DEFAULT_IMAGE.replace("runtime", "devel")
CONTAINER = "main"
STORE_MOUNT = "/gpuflow/store"
LOGIN = ".dockerconfigjson"
# What a pod has for its last checkpoint, and for how long a finished Job stays.
GRACE_SECONDS, TTL_SECONDS = 120, 600
_SECRET, _SCRATCH, _USERS_KEYS = "/gpuflow/job", "/gpuflow/scratch", "/gpuflow/keys"
# The disk for saves and requirements. Autopilot gives a CPU pod at most 10 GiB in all.
_SPARE_MIB, _SPARE_WITH_GPUS_MIB = 4 << 10, 20 << 10


@dataclass(frozen=True)
class Manifest:
    job: Job
    config: KubernetesTarget
    run_id: str
    name: str
    seconds: float
    # The most that any pod fetches.
    shard_bytes: int = 0

    @property
    def leader(self) -> str:
        return f"{self.name}-0.{self.name}"

    def secret(self, data: dict[str, str]) -> Object:
        kind = "kubernetes.io/dockerconfigjson" if self._has_login else "Opaque"
        return self._object("v1", "Secret", type=kind, data=data)

    def indexed_job(self) -> Object:
        spec = {
            "completionMode": "Indexed",
            "completions": self.config.nodes,
            "parallelism": self.config.nodes,
            # All ranks have to start again together, which only another Job can do.
            "backoffLimit": 0,
            "activeDeadlineSeconds": max(1, math.ceil(self.seconds)),
            "ttlSecondsAfterFinished": TTL_SECONDS,
            "template": patched(self._pod(), self.config.pod),
        }
        made = self._object("batch/v1", "Job", spec=spec)
        if self.config.queue:
            made["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = self.config.queue
            # Kueue would do so too. Where it is absent, the job must not jump the queue.
            spec["suspend"] = True
        return made

    @property
    def _has_login(self) -> bool:
        return (
            bool(self.job.environment.image) and REGISTRY_PASSWORD in self.job.environment.secrets
        )

    def _object(self, version: str, kind: str, **rest: Any) -> Object:
        return {
            "apiVersion": version,
            "kind": kind,
            "metadata": _metadata(self.name, self.run_id),
            **rest,
        }

    def _pod(self) -> Object:
        config, environment, volumes = self.config, self.job.environment, self._volumes()
        limits = _given({"nvidia.com/gpu": config.gpus, "memory": config.memory})
        mounts = [
            _given(
                {"name": name, "mountPath": path, "subPath": name == "store" and config.claim_path}
            )
            for name, (path, _) in volumes.items()
        ]
        runner = [environment.python or "python3", f"{_SECRET}/{ARCHIVE}"]
        spare = _SPARE_WITH_GPUS_MIB if config.gpus else _SPARE_MIB
        disk = f"{spare + math.ceil(self.shard_bytes / 2**20)}Mi"
        requests = _given({"cpu": config.cpus, "ephemeral-storage": disk}) | limits
        usual_image = COMPILING_IMAGE if self.job.train.compile else DEFAULT_IMAGE
        container = {
            "name": CONTAINER,
            "image": environment.image or usual_image,
            "command": [*runner, "kubernetes", _SECRET, _SCRATCH, _USERS_KEYS],
            "resources": _given({"limits": limits, "requests": requests}),
            "volumeMounts": mounts,
            # So that a runner which cannot start needs no right to read logs.
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        pull_secrets = [*config.pull_secrets, *([self.name] if self._has_login else [])]
        spec = {
            "restartPolicy": "Never",
            "subdomain": self.name,
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "containers": [container],
            "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
            "nodeSelector": config.node_selector,
            "tolerations": config.tolerations,
            "serviceAccountName": config.service_account,
            "imagePullSecrets": [{"name": name} for name in pull_secrets],
        }
        # Otherwise an autoscaler would end a running job to pack its nodes.
        annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
        # Karpenter would not evict such a pod from a spot node, so it would die with no warning.
        if not _asks_for_spot(config):
            annotations["karpenter.sh/do-not-disrupt"] = "true"
        metadata = {"labels": {RUN_TAG: self.run_id}, "annotations": annotations}
        return {"metadata": metadata, "spec": _given(spec)}

    def _volumes(self) -> dict[str, tuple[str, Object]]:
        """Return the pod's volumes by name, each with its mount path."""
        config = self.config
        memory = _given({"medium": "Memory", "sizeLimit": config.shared_memory})
        volumes: dict[str, tuple[str, Object]] = {
            "job": (_SECRET, {"secret": {"secretName": self.name}}),
            "scratch": (_SCRATCH, {"emptyDir": {}}),
            "shm": ("/dev/shm", {"emptyDir": memory}),
        }
        if config.claim:
            volumes["store"] = STORE_MOUNT, {"persistentVolumeClaim": {"claimName": config.claim}}
        if config.store_secret:
            volumes["keys"] = _USERS_KEYS, {"secret": {"secretName": config.store_secret}}
        return volumes


def service(name: str, run_id: str, owner_uid: str) -> Object:
    """Return the Service that gives the first pod a name by which the others find it."""
    selector = {"batch.kubernetes.io/job-name": name}
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    metadata = _metadata(name, run_id) | owned_by(name, owner_uid)
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def owned_by(name: str, uid: str) -> Object:
    return {
        "ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}]
    }


def planned(job: Job, config: KubernetesTarget, seconds: float) -> list[Object]:
    """Return the objects for `gpuflow plan`, with placeholders for ids and secrets."""
    manifest = Manifest(job, config, "run", name := job_name("run", 1), seconds)
    files = [ARCHIVE, ticket.TICKET, *([ticket.GRANT] if is_bucket(job.store) else [])]
    files += [LOGIN] if manifest.secret({})["type"] != "Opaque" else []
    secret = manifest.secret({each: f"<{each}>" for each in files})
    secret["metadata"] |= owned_by(name, "<uid>")
    return [secret, manifest.indexed_job(), service(name, "run", "<uid>")]


def patched(ours: Any, theirs: Any) -> Any:
    """Apply the user's patch to an object.

    Maps merge, and a null removes a key. Lists grow, but entries of the same name merge.
    """
    if isinstance(ours, dict) and isinstance(theirs, dict):
        merged = ours | {key: patched(ours.get(key), value) for key, value in theirs.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return theirs
    if not all(isinstance(each, dict) for each in (*ours, *theirs)):
        return theirs
    # Entries with no name are told apart by their place.
    own = {each.get("name", at): each for at, each in enumerate(ours)}
    for at, each in enumerate(theirs, len(ours)):
        own[each.get("name", at)] = patched(own.get(each.get("name", at)), each)
    return list(own.values())


def _asks_for_spot(config: KubernetesTarget) -> bool:
    theirs = config.pod.get("spec", {})
    placing = [theirs.get(key) for key in ("nodeSelector", "affinity", "tolerations")]
    return "spot" in str([config.node_selector, config.tolerations, *placing]).lower()


def _metadata(name: str, run_id: str) -> Object:
    return {"name": name, "labels": {"app.kubernetes.io/managed-by": "gpuflow", RUN_TAG: run_id}}


def _given(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value}
