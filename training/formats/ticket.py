"""Defines the files, beside the launch, that a scheduler's job and its runners exchange."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field

# In a Kubernetes job's Secret, and for a bucket in a Secret of the user's.
TICKET, GRANT = "ticket.json", "grant.json"
ACCESS_KEY, SECRET_KEY = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
# In the attempt's folder: for a bucket, the sizes of the run's files.
SIZES = "sizes.json"
# Markers in the attempt's folder. Each name ends with a Slurm job's count of restarts.
STOP, PREEMPTED, REQUEUE = "stop-", "preempted-", "requeue-"
# The job's secrets: a key in a Databricks scope, or for Slurm a file in the attempt's folder.
SECRETS = "secrets"
KEY_VARIABLE = "GPUFLOW_SECRETS_KEY"
# A runner's exit code if another job has to take its job's place.
SUPERSEDED = 75
# A runner prints this in a Slurm job's log.
TOO_SHORT = "No new checkpoint was stored within the time limit. Raise target.time."


@dataclass(frozen=True)
class Ticket:
    """The facts that a pod needs to reach the store and its peers."""

    attempt: str
    # A bucket's URL, or where the pod sees the folder.
    location: str
    leader: str
    cores: int
    secrets: dict[str, str] = field(repr=False)


def encrypt(secrets: dict[str, str]) -> tuple[bytes, str]:
    """Encrypt the secrets for Slurm, which has no store for them. Return ciphertext and key.

    The key is a one-time pad, as the node has no cipher. It travels in the batch script.
    """
    key = os.urandom(len(plain := json.dumps(secrets).encode()))
    return _xor(plain, key), key.hex()


def decrypt(data: bytes | None, key: str) -> dict[str, str]:
    return dict(json.loads(_xor(data, bytes.fromhex(key)))) if data else {}


def _xor(data: bytes, key: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(data, key, strict=True))
