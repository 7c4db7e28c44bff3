"""Checks the sign-in, the Role, the manifest and the pods' way to the store. It creates nothing."""

from __future__ import annotations

import time
from collections.abc import Iterator

from gpuflow.core.errors import GpuflowError
from gpuflow.core.job.queued import KubernetesTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.store import keys, store_of
from gpuflow.infra.targets.checks import CheckResult, checked, failure, unchecked
from gpuflow.infra.targets.schedulers.kubernetes.api import Namespace
from gpuflow.infra.targets.schedulers.kubernetes.grants import grant_for
from gpuflow.infra.targets.schedulers.kubernetes.kueue import check_queue
from gpuflow.infra.targets.schedulers.kubernetes.manifest import planned
from gpuflow.training.formats.grant import Scope

_NEEDED = {
    "jobs": ("create", "get", "delete"),
    "pods": ("list", "delete"),
    "events": ("list",),
    "services": ("create", "delete"),
    "secrets": ("create", "patch", "delete"),
}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


def results(job: Job, config: KubernetesTarget) -> Iterator[CheckResult]:
    try:
        api = Namespace(config.model_dump())
    except GpuflowError as error:
        yield failure("kubeconfig", error)
        yield from unchecked("kubeconfig", "permissions", "manifest")
    else:
        yield (rights := checked("permissions", lambda: _permissions(api)))
        if rights.has_failed:
            yield from unchecked("permissions", "manifest")
        else:
            yield checked("manifest", lambda: _manifest(api, job, config))
            if queue := config.queue:
                yield checked("queue", lambda: check_queue(api, queue))
    if not config.claim:
        yield checked("store", lambda: _store(job, config))


def _permissions(api: Namespace) -> str:
    def may(verb: str, kind: str) -> bool:
        asked = {"namespace": api.name, "verb": verb, "resource": kind}
        asked["group"] = "batch" if kind == "jobs" else ""
        review = api.call("POST", _REVIEWS, {"spec": {"resourceAttributes": asked}})
        return bool(review["status"]["allowed"])

    needed = ((verb, kind) for kind, verbs in _NEEDED.items() for verb in verbs)
    if lacking := [" ".join(each) for each in needed if not may(*each)]:
        raise GpuflowError(
            f"In {api}, you may not {', '.join(lacking)}. Correct target.namespace, or ask for "
            "the Role in docs/kubernetes.md."
        )
    return f"You may run jobs in {api}"


def _manifest(api: Namespace, job: Job, config: KubernetesTarget) -> str:
    _, indexed_job, _ = planned(job, config, 3600)
    api.create(indexed_job, dryRun="All")
    return "The cluster accepts the Job"


def _store(job: Job, config: KubernetesTarget) -> str:
    store, scope = store_of(job), Scope([keys.probe("")], [keys.probe("")])
    grant_for(store, config.model_dump(), scope, time.time() + 3600)
    return f"The pods can be given access to {store.location}"
