"""Reads a Job's state from its pods and events, and decides whether waiting can help."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpuflow.core.errors import GpuflowError, MustEnd, NoCapacity, TryAgain
from gpuflow.infra.targets.base import PermanentError, Status
from gpuflow.infra.targets.schedulers.driver import node_name
from gpuflow.infra.targets.schedulers.kubernetes.manifest import Object
from gpuflow.training.formats.ticket import SUPERSEDED

_INDEX = "batch.kubernetes.io/job-completion-index"
_PULLING = "Check environment.image and, for a private one, target.pull_secrets."
# What keeps a pod from starting, with its remedy. The first kind ends the job at once.
_CERTAIN = {
    r"InvalidImageName|ErrImageNeverPull": _PULLING,
    r"ErrImagePull.*(not found|denied|[Uu]nauthorized|authorization failed)": _PULLING,
    r"serviceaccount .* not found": "Correct target.service_account.",
    r"persistentvolumeclaim .* not found": "Correct target.claim, or the claim in target.pod.",
    r"violates PodSecurity|must specify|maximum .* usage": "Set that in target, or in target.pod.",
    r"LocalQueue .* doesn't exist": "Correct target.queue.",
}
_MISCONFIGURED = re.compile(r"CreateContainer\w*Error|(secret|configmap) .* not found")
_FAILED_PULL = re.compile(r"ErrImagePull|ImagePullBackOff")
# It says the same of a node that is drained, restarting or new, and that may soon take the pod.
_PASSING = re.compile(r"were unschedulable|node\.kubernetes\.io/|node\.cloudprovider")
# The scheduler says so of each node that the pod would not fit even if it were empty.
_FITS_NOWHERE = re.compile(r"0/(\d+) nodes are available: \1 Preemption is not helpful")
# By the cluster autoscaler, and by Karpenter.
_SCALING_UP = ("TriggeredScaleUp", "Nominated")


def rank_of(pod: Object) -> int:
    return int(pod["metadata"]["annotations"][_INDEX])


def ended(job: Object, pods: list[Object], with_runners: set[str]) -> Status | None:
    """Return how the Job has ended, if it has. `with_runners` are the nodes that got started."""
    conditions = {
        c["type"]: c for c in job["status"].get("conditions", ()) if c["status"] == "True"
    }
    if "Complete" in conditions:
        return Status("succeeded", "complete")
    # The other pods may still be storing a checkpoint. Before 1.31, this does not wait for them.
    failed = conditions.get("Failed")
    if failed is None or any(pod["status"]["phase"] == "Running" for pod in pods):
        return None
    if failed["reason"] == "DeadlineExceeded":
        return Status("failed", "past its deadline", MustEnd("The Job's deadline has passed"))
    errors = [error for pod in pods if (error := _failure(pod, with_runners))]
    errors.sort(key=lambda each: isinstance(each, TryAgain))
    return Status("failed", "failed", errors[0] if errors else TryAgain("A pod was deleted"))


def is_running(job: Object, pods: list[Object]) -> bool:
    """Return whether all of the Job's pods have started, or one has ended already."""
    phases = [pod["status"]["phase"] for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    has_all = len(phases) >= job["spec"]["parallelism"] and "Pending" not in phases
    return has_all or bool(job["status"].get("failed") or job["status"].get("succeeded"))


def why_waiting(job: Object, pods: list[Object], events: list[Object]) -> str:
    """Explain why the Job waits. `events` are those of the Job and its pods, oldest first."""
    warnings = [
        f"{each['reason']}: {each['message']}" for each in events if each["type"] == "Warning"
    ]
    reasons = [reason for pod in pods for reason in _reasons(pod)]
    lacks_pods = len(pods) < job["spec"]["parallelism"]
    stuck = (
        ("FailedCreate:",) if lacks_pods else ("FailedMount:", "FailedAttach", "FailedCreatePod")
    )
    reasons += [each for each in reversed(warnings) if each.startswith(stuck)]
    return reasons[0] if reasons else "its pods are starting"


def hopeless(
    reason: str, events: list[Object], has_lasted: bool, may_wait: bool
) -> GpuflowError | None:
    """Return an error if waiting cannot help. With `may_wait`, new nodes may yet be added."""
    for pattern, remedy in _CERTAIN.items():
        if re.search(pattern, reason):
            return PermanentError(f"The job cannot start: {reason}\n{remedy}")
    if not has_lasted:
        return None
    if _MISCONFIGURED.search(reason):
        return PermanentError(f"The job cannot start: {reason}\nCorrect target, or target.pod.")
    if _FAILED_PULL.search(reason) and not _is_pulling(events):
        return TryAgain(f"The job has not started: {reason}\n{_PULLING}")
    may_wait |= any(each["reason"] in _SCALING_UP for each in events)
    if not may_wait and _FITS_NOWHERE.search(reason) and not _PASSING.search(reason):
        return NoCapacity(
            f"No node could ever take the job's pods: {reason}\nAsk for less in target.gpus, cpus "
            "or memory, or correct node_selector and tolerations. To wait for new nodes, set "
            "target.create_timeout."
        )
    return None


def _is_pulling(events: list[Object]) -> bool:
    """Return whether a pull is under way. The pod shows the last one's failure until it ends."""

    def last(*reasons: str) -> str:
        times = (each.get("lastTimestamp") or "" for each in events if each["reason"] in reasons)
        return max(times, default="")

    return last("Pulling") > last("Failed")


def _containers(pod: Object) -> list[Object]:
    return [
        *pod["status"].get("initContainerStatuses", ()),
        *pod["status"].get("containerStatuses", ()),
    ]


def _reasons(pod: Object) -> Iterator[str]:
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            yield f"{condition['reason']}: {condition.get('message', '')}"
    for container in _containers(pod):
        if "message" in (waiting := container["state"].get("waiting", {})):
            yield f"{waiting['reason']}: {waiting['message']}"


def _failure(pod: Object, with_runners: set[str]) -> GpuflowError | None:
    name, status = node_name(rank_of(pod)), pod["status"]
    ends = (each["state"].get("terminated", {}) for each in _containers(pod))
    end = next((each for each in ends if each.get("exitCode")), None)
    if end and end.get("reason") == "OOMKilled":
        return PermanentError(
            f"{name} has run out of memory (OOMKilled). Raise target.memory, which /dev/shm counts "
            "against too, or use smaller batches."
        )
    if re.search(r"[Uu]sage (of EmptyDir|exceeds)", said := status.get("message", "")):
        return PermanentError(
            f"{name} was evicted: {said}\nRaise that limit in target or target.pod."
        )
    # A signal's codes, which 128 for a program that cannot be started is not.
    if said or (
        end and (name in with_runners or end["exitCode"] > 128 or end["exitCode"] == SUPERSEDED)
    ):
        return TryAgain(f"{name} has ended: {said or (end and end['reason'])}")
    if end:
        return PermanentError(
            f"{name} has no runner ({end['reason']}):\n{end.get('message', '')}".strip()
            + "\nThe image needs sh, and Python 3.10 or newer as python3 or in environment.python."
        )
    return None
