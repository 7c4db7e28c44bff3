"""Asks Kueue about a queue, and why it keeps a Job suspended."""

from __future__ import annotations

from contextlib import suppress

from gpuflow.core.errors import GpuflowError
from gpuflow.infra.targets.checks import CheckResult
from gpuflow.infra.targets.schedulers.kubernetes.api import Namespace, Refused
from gpuflow.infra.targets.schedulers.kubernetes.manifest import Object

_GROUP = "/apis/kueue.x-k8s.io"


def check_queue(api: Namespace, name: str) -> str | CheckResult:
    try:
        queues = [each["metadata"]["name"] for each in _list(api, "localqueues")]
    except Refused as refusal:
        why = "the cluster has no Kueue" if refusal.status == 404 else "you may not list queues"
        return CheckResult("queue", "warning", f"{name} cannot be looked up, as {why}")
    if name not in queues:
        known = ", ".join(queues) or "none"
        raise GpuflowError(f"{api} has no queue {name}. It has {known}. Correct target.queue.")
    return f"Kueue has the queue {name}"


def why_suspended(api: Namespace, job: Object) -> str:
    selector = f"kueue.x-k8s.io/job-uid={job['metadata']['uid']}"
    with suppress(Refused):
        for workload in _list(api, "workloads", labelSelector=selector):
            for each in workload.get("status", {}).get("conditions", ()):
                if each["type"] == "QuotaReserved" and each["status"] == "False":
                    return f"it is suspended by Kueue: {each['message']}"
    command = f"kubectl describe workloads -n {api.name} -l {selector}"
    return f"it is suspended, as by Kueue until its queue admits it. See `{command}`"


def _list(api: Namespace, kind: str, **query: str) -> list[Object]:
    version = api.call("GET", _GROUP)["preferredVersion"]["version"]
    path = f"{_GROUP}/{version}/namespaces/{api.name}/{kind}"
    return list(api.call("GET", path, None, **query)["items"])
