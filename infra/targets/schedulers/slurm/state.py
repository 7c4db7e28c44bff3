"""Translates a Slurm job's state and reason into the attempt's status."""

from __future__ import annotations

import re

from gpuflow.core.errors import GpuflowError, NoCapacity, TryAgain
from gpuflow.infra.targets.base import PermanentError, Status
from gpuflow.infra.targets.schedulers.slurm.login import Listed
from gpuflow.training.formats.ticket import TOO_SHORT

ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL"),
    *("DEADLINE", "OUT_OF_MEMORY"),
)
# Reasons for which Slurm would keep a job in its queue for ever. InvalidAccount and InvalidQOS are
# not among them: sbatch refuses a wrong one, and a sound job shows them while slurmdbd is away.
_NEVER = {
    r"PartitionTimeLimit|WallDurationPerJob": "Lower target.time. The job is queued again as often "
    "as it needs.",
    r"AccountNotAllowed": "Correct target.account.",
    r"QOSNotAllowed": "Correct target.qos.",
    r"DependencyNeverSatisfied": "Correct target.options.",
}
_TOO_LARGE = re.compile(
    r"PartitionNodeLimit|PartitionConfig|BadConstraints|MaxMemPerLimit|Max\w+Per(Job|Node)|QOSMin"
)
_OUT_OF_MEMORY = re.compile(r"oom.kill|Out Of Memory|[Ee]xceeded (job |step )?memory limit")


def live(job: Listed, has_other_partitions: bool = False) -> Status:
    """Return the status of a job that is queued or running."""
    if job.state in ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT"):
        return Status("running", "running")
    text = job.state.lower() + (f": {job.reason}" if job.reason != "None" else "")
    if re.search(r"launch.failed.requeued.held|JobHoldMaxRequeue", job.reason):
        error = TryAgain(f"A node has failed to start the job {job.id}, so Slurm holds that")
        return Status("failed", text, error)
    if re.search(r"[Hh]eld", job.reason):
        return Status("waiting", f"{text}. `scontrol release {job.id}` lets it start")
    # The reason is only that of the partition which Slurm has tried last.
    if has_other_partitions and "Dependency" not in job.reason:
        return Status("waiting", text)
    never = f"Slurm will never start the job {job.id}: {job.reason}."
    for pattern, remedy in _NEVER.items():
        if re.search(pattern, job.reason):
            return Status("failed", text, PermanentError(f"{never} {remedy}"))
    if _TOO_LARGE.search(job.reason):
        remedy = "Fit target.time, nodes, gpus, cpus and memory to the partition and the QOS."
        return Status("failed", text, NoCapacity(f"{never} {remedy}"))
    return Status("waiting", text)


def ended(job: Listed, log: str, has_runners: bool) -> Status:
    """Return the status of a job that has ended. `log` is the end of its output."""
    text = job.state.lower()
    error: GpuflowError
    said = f"Slurm's job {job.id} is {job.state}" + (f":\n{log}" if log else "")
    if job.state == "COMPLETED":
        return Status("succeeded", text)
    if job.state == "OUT_OF_MEMORY" or _OUT_OF_MEMORY.search(log):
        error = PermanentError(
            f"{said}\nIt is out of memory. Raise target.memory, or use smaller batches."
        )
    elif job.state == "CANCELLED":
        error = GpuflowError(f"The job {job.id} was cancelled outside gpuflow")
        return Status("cancelled", text, error)
    elif job.state == "DEADLINE" or (job.state == "FAILED" and not has_runners):
        remedy = (
            "Correct target.modules or environment.python."
            if log
            else (
                "It has left no output. Its nodes must share the store's folder, or target.folder, "
                "with the login node."
            )
        )
        error = PermanentError(f"{said}\n{remedy}")
    elif TOO_SHORT in log:
        error = PermanentError(said)
    else:
        error = TryAgain(said)
    return Status("failed", text, error)
