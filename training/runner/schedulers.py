"""Finds a node's rank, leader, store and secrets inside each scheduler's job."""

from __future__ import annotations

import base64
import json
import os
import random
import re
import signal
import sys
import time
import urllib.request
from dataclasses import replace
from pathlib import Path

from ..formats import ticket as files
from ..formats.grant import Grant
from ..formats.launch import ARCHIVE, LAUNCH, Launch
from ..formats.reports import heartbeat_key
from ..formats.storage import Storage
from .bucket import BucketStorage
from .diagnosis import Failure
from .machine import NodeInfo, usable_cores
from .objects import Objects
from .peers import in_thread
from .ranks import IGNORES_SIGTERM
from .scheduled import exit_if_failed, job_node, open_folder, run_in_job
from .signing import google_headers

# A pod has its own address, so this is always free.
_POD_PORT = 29400
_DATABRICKS_DISK = "/local_disk0"
# TorchDistributor's own torchrun sets these, and they would mislead ours.
_OUTER = re.compile("TORCHELASTIC_|LOCAL_|GROUP_|ROLE_|MASTER_|RANK|NODE_RANK|WORLD_SIZE")
# A new binding in GCP's IAM takes a while to hold.
_SECRET_PAUSES = (1, 2, 4, 8, 15, 30, 60)


def on_kubernetes(secret: Path, scratch: str, users_keys: str) -> None:
    """Run in a pod, given where it has the job's Secret, its disk, and any keys of the store."""
    ticket = files.Ticket(**json.loads((secret / files.TICKET).read_bytes()))
    rank = int(os.environ["JOB_COMPLETION_INDEX"])
    with job_node(rank, ticket.leader, _POD_PORT, ticket.secrets, scratch) as host:
        host.cores = min(ticket.cores, usable_cores())
        try:
            if (secret / files.GRANT).exists():
                launch, store = _open_bucket(ticket, host, secret, Path(users_keys))
            else:
                launch, store = _open_claim(Path(ticket.location, ticket.attempt))
        except (Failure, OSError) as error:
            sys.exit(f"The pod cannot use the store: {error}")
        exit_if_failed(run_in_job(launch, host, store))


def on_slurm(folder: Path, scratch: str = "") -> None:
    """Run as a Slurm task, given the attempt's folder in the one that all nodes share."""
    launch, store = open_folder(folder, is_mount=False)
    encrypted = store.read(f"{launch.keys.attempt}/{files.SECRETS}")
    secrets = files.decrypt(encrypted, os.environ.pop(files.KEY_VARIABLE, ""))
    rank, start = int(os.environ["SLURM_PROCID"]), os.environ.get("SLURM_RESTART_COUNT", "0")
    leader = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    stop, saves_before = folder / f"{files.STOP}{start}", store.children(launch.keys.checkpoints)
    os.environ[IGNORES_SIGTERM] = "1"
    with job_node(rank, *leader, secrets, scratch) as host:
        # Not every site binds a job to its cores.
        host.cores = min(int(os.environ.get("SLURM_CPUS_ON_NODE", 1)), usable_cores())
        if not rank:
            in_thread(_stop_when_told, stop)
        last = run_in_job(launch, host, store)
    if not rank and host.is_evicted and last.cause == "transient":
        # A job that gets nowhere within its time limit would be queued again for ever.
        is_at_limit = stop.exists() and not (folder / f"{files.PREEMPTED}{start}").exists()
        if is_at_limit and store.children(launch.keys.checkpoints) == saves_before:
            print(files.TOO_SHORT)
        else:
            (folder / f"{files.REQUEUE}{start}").touch()
    exit_if_failed(last)


def on_vertex(folder: Path, secret: str = "") -> None:
    """Run as a replica of a CustomJob. `secret` is the name of a secret in Secret Manager."""
    # A job with one replica may have no cluster in its CLUSTER_SPEC.
    spec = json.loads(os.environ.get("CLUSTER_SPEC") or "{}")
    task, cluster = spec.get("task", {}), spec.get("cluster", {})
    rank = task["index"] + 1 if task.get("type") in ("workerpool1", "worker") else 0
    first = cluster.get("workerpool0") or cluster.get("chief") or ["localhost:0"]
    leader, _, port = first[0].rpartition(":")
    _run_on_mount(folder, rank, leader, int(port), _google_secret(secret) if secret else {})


def on_spark_driver(folder: Path, where: str, scope: str = "") -> None:
    """Train on a Databricks driver or on its workers. `scope` is the job's secret scope."""
    secrets = {}
    if scope:
        from databricks.sdk.runtime import dbutils

        secrets = json.loads(dbutils.secrets.get(scope, files.SECRETS))
    if where == "driver":
        return _run_on_mount(folder, 0, "localhost", 0, secrets)
    from pyspark.ml.torch.distributor import TorchDistributor
    from pyspark.sql import SparkSession

    argv = [f"{folder}/{ARCHIVE}", "spark-task", str(folder), str(random.randrange(20000, 32000))]

    # Spark sends a nested function by value, which keeps the secrets off the command line.
    def start_task() -> None:
        import subprocess
        import sys

        subprocess.run([sys.executable, *argv], input=json.dumps(secrets), text=True, check=True)

    nodes = Launch.load((folder / LAUNCH).read_bytes()).nodes
    SparkSession.builder.getOrCreate()
    TorchDistributor(len(nodes), local_mode=False, use_gpu=bool(nodes[0].gpus)).run(start_task)


def on_spark_worker(folder: Path, port: str) -> None:
    rank, leader = int(os.environ["RANK"]), os.environ["MASTER_ADDR"]
    for name in list(filter(_OUTER.match, os.environ)):
        del os.environ[name]
    _run_on_mount(folder, rank, leader, int(port), json.load(sys.stdin))


def _run_on_mount(folder: Path, rank: int, leader: str, port: int, secrets: dict[str, str]) -> None:
    launch, store = open_folder(folder, is_mount=True)
    scratch = _DATABRICKS_DISK if Path(_DATABRICKS_DISK).is_dir() else ""
    with job_node(rank, leader, port, secrets, scratch) as host:
        exit_if_failed(run_in_job(launch, host, store))


def _google_secret(name: str) -> dict[str, str]:
    url = f"https://secretmanager.googleapis.com/v1/{name}/versions/latest:access"
    for pause in (*_SECRET_PAUSES, 0):
        try:
            request = urllib.request.Request(url, headers=google_headers({}))
            with urllib.request.urlopen(request, timeout=30) as response:
                return dict(json.loads(base64.b64decode(json.load(response)["payload"]["data"])))
        except OSError as error:
            problem = error
            time.sleep(pause)
    sys.exit(f"The job cannot read its secrets from Secret Manager, at {name}: {problem}")


def _stop_when_told(marker: Path) -> None:
    """Wait for the batch script's marker. Slurm's own signal would reach the user's program too."""
    while not marker.exists():
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def _open_claim(attempt: Path) -> tuple[Launch, Storage]:
    if not (attempt / LAUNCH).exists():
        raise Failure(
            "its claim does not hold it. The job's store has to be that claim's folder, as this "
            "machine has mounted it. Give its place in the claim as target.claim_path."
        )
    return open_folder(attempt, is_mount=False)


def _open_bucket(
    ticket: files.Ticket, host: NodeInfo, secret: Path, users_keys: Path
) -> tuple[Launch, Storage]:
    def read_grant() -> Grant:
        grant = Grant(**json.loads((secret / files.GRANT).read_bytes()))
        if not users_keys.exists():
            return grant
        names = {"key": files.ACCESS_KEY, "secret": files.SECRET_KEY}
        keys = {ours: (users_keys / name).read_text().strip() for ours, name in names.items()}
        return replace(grant, credentials=grant.credentials | keys)

    objects = Objects(read_grant(), ticket.location, time.time)
    launch = Launch.load(objects.get(f"{ticket.attempt}/{LAUNCH}"))
    # A pod may not list the bucket, and after a restart what it is told of that is out of date.
    if not host.rank and objects.get(heartbeat_key(ticket.attempt, launch.nodes[0].name)):
        sys.exit(files.SUPERSEDED)
    sizes = json.loads(objects.get(f"{ticket.attempt}/{files.SIZES}"))
    store = BucketStorage(launch, host, objects.grant, ticket.location, sizes)
    in_thread(store.keep_renewing, read_grant)
    return launch, store
