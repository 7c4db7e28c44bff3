"""Starts a runner inside a scheduler's job, which sees the store as a mounted folder."""

from __future__ import annotations

import json
import os
import random
import re
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from ..formats.events import Journal
from ..formats.launch import ARCHIVE, FINAL_CAUSES, LAUNCH, SECRETS, Launch, unsealed
from ..formats.reports import Heartbeat
from ..formats.storage import FolderStorage
from .diagnosis import Failure
from .machine import Host
from .publisher import Publisher
from .runner import Runner

# Nodes start as the scheduler finds machines for them.
_RENDEZVOUS_SECONDS = 3 * 3600
_LEADER_SECONDS = 30
# In the attempt's folder, for nodes that the platform starts again.
_FAILED = "failed"
# Databricks keeps its large disk here.
_LARGE_DISK = Path("/local_disk0")
# Vertex AI mounts the driver there, and only images that are built on NVIDIA's know it.
_DRIVER_PATHS = {"PATH": "/usr/local/nvidia/bin", "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}
# TorchDistributor's own torchrun sets these, and they would mislead ours.
_OUTER = re.compile("TORCHELASTIC_|LOCAL_|GROUP_|ROLE_|MASTER_|RANK|NODE_RANK|WORLD_SIZE")


def on_vertex(folder: Path, pad: str = "") -> None:
    """A job with one replica may have no cluster in its CLUSTER_SPEC."""
    for name, path in _DRIVER_PATHS.items():
        os.environ[name] = os.pathsep.join(filter(None, (os.environ.get(name), path)))
    spec = json.loads(os.environ.get("CLUSTER_SPEC") or "{}")
    task, cluster = spec.get("task", {}), spec.get("cluster", {})
    rank = task["index"] + 1 if task.get("type") in ("workerpool1", "worker") else 0
    first = cluster.get("workerpool0") or cluster.get("chief") or ["localhost:0"]
    leader, _, port = first[0].rpartition(":")
    run_in_job(folder, rank, leader, int(port), pad)


def on_spark_driver(folder: Path, where: str, pad: str = "") -> None:
    if where == "driver":
        run_in_job(folder, 0, "localhost", 0, pad)
        return
    from pyspark.ml.torch.distributor import TorchDistributor
    from pyspark.sql import SparkSession

    nodes, port = Launch.load((folder / LAUNCH).read_bytes()).nodes, random.randrange(20000, 32000)
    SparkSession.builder.getOrCreate()
    distributor = TorchDistributor(len(nodes), local_mode=False, use_gpu=bool(nodes[0].gpus))
    distributor.run(f"{folder}/{ARCHIVE}", "spark-task", str(folder), str(port), pad or "-")


def on_spark_worker(folder: Path, port: str, pad: str) -> None:
    rank, leader = int(os.environ["RANK"]), os.environ["MASTER_ADDR"]
    for name in list(filter(_OUTER.match, os.environ)):
        del os.environ[name]
    run_in_job(folder, rank, leader, int(port), pad)


def run_in_job(folder: Path, rank: int, leader: str, port: int, pad: str) -> None:
    """`folder` is the attempt's in the mounted store, and `pad` decrypts the secrets there."""
    launch = Launch.load((folder / LAUNCH).read_bytes())
    store = FolderStorage(Path(str(folder).removesuffix(launch.keys.attempt)), is_mount=True)
    failed = f"{launch.keys.attempt}/{_FAILED}"
    if store.read(failed):
        raise SystemExit("The job has failed in a way that starting it again cannot cure")
    secrets = unsealed(store.read(f"{launch.keys.attempt}/{SECRETS}"), pad)
    disk = _LARGE_DISK if _LARGE_DISK.is_dir() else None
    with tempfile.TemporaryDirectory("", "gpuflow-", disk, ignore_cleanup_errors=True) as own:
        host = Host(rank, leader, port, _RENDEZVOUS_SECONDS, own, f"{own}/shards", secrets)
        shutil.copyfile(folder / ARCHIVE, host.path(ARCHIVE))
        (attempt := host.attempt(launch.number)).mkdir()
        Journal(attempt).note("Started")
        publisher = Publisher(attempt, store, launch.keys.attempt, launch.nodes[rank].name)

        def flush(last: Heartbeat) -> None:
            publisher.finish()
            if last.cause in FINAL_CAUSES and not rank:
                with suppress(OSError):
                    store.write(failed, b"for good")

        with suppress(ValueError):
            signal.signal(signal.SIGTERM, _stopped)
        last = Runner(launch, host).run(store, flush)
    # Databricks takes even an exit with 0 for a failure.
    if last.cause:
        # This exit ends all nodes, and the leader may not have stored the error yet.
        deadline = time.monotonic() + _LEADER_SECONDS
        while (
            rank
            and last.cause in FINAL_CAUSES
            and not store.read(failed)
            and time.monotonic() < deadline
        ):
            time.sleep(0.2)
        raise SystemExit(1)


def _stopped(*_: object) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise Failure("The platform has stopped the job", "transient")
