"""The files through which a Kubernetes or Slurm job and its runners speak, beside the launch."""

from __future__ import annotations

from dataclasses import dataclass, field

from .launch import report_key

# In a Kubernetes job's Secret, and for a bucket in a Secret of the user's.
TICKET, GRANT = "ticket.json", "grant.json"
ACCESS_KEY, SECRET_KEY = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
# In the attempt's folder: for a bucket, the sizes of the run's files.
SIZES = "sizes.json"
# There too, each with a Slurm job's count of restarts after it.
STOP, REQUEUE = "stop-", "requeue-"
PAD_VARIABLE = "GPUFLOW_PAD"
# A runner's exit code if another job has to take its job's place.
SUPERSEDED = 75


@dataclass(frozen=True)
class Ticket:
    """What a pod needs to reach the store and its peers."""

    attempt: str
    # A bucket's URL, or where the pod sees the folder.
    location: str
    leader: str
    cores: int
    secrets: dict[str, str] = field(repr=False)


def reports(attempt: str) -> str:
    """The folder of the nodes' journals."""
    return report_key(attempt, "job")


def folder_key(attempt: str, node: str) -> str:
    """Holds the path of that node's own folder, for a shell."""
    return f"{reports(attempt)}/folders/{node}"


def starts_key(attempt: str) -> str:
    """Is empty until the first node has started."""
    return f"{reports(attempt)}/started"
