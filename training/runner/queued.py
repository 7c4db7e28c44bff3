"""Starts a runner in a Kubernetes pod or a Slurm task."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..formats import ticket as files
from ..formats.events import Journal
from ..formats.grant import Grant
from ..formats.launch import ARCHIVE, LAUNCH, SECRETS, Launch, unsealed
from ..formats.reports import Heartbeat
from ..formats.storage import FolderStorage, Storage
from .bucket import BucketStorage
from .diagnosis import Failure, eviction
from .machine import Host, usable_cores
from .objects import Objects
from .peers import in_thread
from .publisher import Publisher
from .ranks import IGNORES_SIGTERM
from .runner import Runner
from .scratch import own_folder

# Pods start as room is found for each. The controller ends a job that waits for too long.
_RENDEZVOUS_SECONDS = 24 * 3600
# A pod has its own address, so this is always free.
_POD_PORT = 29400


def on_kubernetes(secret: Path, scratch: str, users_keys: str) -> None:
    """The arguments are where the pod has the job's Secret, its disk, and any keys of the store."""
    ticket = files.Ticket(**json.loads((secret / files.TICKET).read_bytes()))
    rank = int(os.environ["JOB_COMPLETION_INDEX"])
    with _host(rank, ticket.leader, _POD_PORT, ticket.secrets, scratch) as host:
        host.cores = min(ticket.cores, usable_cores())
        try:
            if (secret / files.GRANT).exists():
                launch, store = _in_bucket(ticket, host, secret, Path(users_keys))
            else:
                launch, store = _in_claim(ticket)
        except (Failure, OSError) as error:
            sys.exit(f"The pod cannot use the store: {error}")
        last = _run(launch, host, store)
    sys.exit(int(last.cause is not None))


def on_slurm(folder: Path, scratch: str = "") -> None:
    """`folder` is the attempt's, in the folder that all nodes share."""
    launch, rank = Launch.load((folder / LAUNCH).read_bytes()), int(os.environ["SLURM_PROCID"])
    store = FolderStorage(Path(str(folder).removesuffix(launch.keys.attempt)))
    if store.read(launch.keys.current) != launch.keys.attempt.encode():
        sys.exit("A later job has taken this one's place")
    sealed = store.read(f"{launch.keys.attempt}/{SECRETS}")
    secrets = unsealed(sealed, os.environ.pop(files.PAD_VARIABLE, ""))
    leader = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    start, before = (
        os.environ.get("SLURM_RESTART_COUNT", "0"),
        store.children(launch.keys.checkpoints),
    )
    stop = folder / f"{files.STOP}{start}"
    os.environ[IGNORES_SIGTERM] = "1"
    with _host(rank, *leader, secrets, scratch) as host:
        # Not every site binds a job to its cores.
        host.cores = min(int(os.environ.get("SLURM_CPUS_ON_NODE", 1)), usable_cores())
        if not rank:
            in_thread(_stop_when_told, stop)
        last = _run(launch, host, store)
    # One that gets nowhere within its time limit would be queued again for ever.
    is_futile = stop.exists() and store.children(launch.keys.checkpoints) == before
    if not rank and host.is_evicted and last.cause == "transient":
        if is_futile:
            print("No new checkpoint was stored within the time limit. Raise target.time.")
        else:
            (folder / f"{files.REQUEUE}{start}").touch()
    sys.exit(int(last.cause is not None))


@contextmanager
def _host(
    rank: int, leader: str, port: int, secrets: dict[str, str], scratch: str
) -> Iterator[Host]:
    with own_folder(scratch) as own:
        shutil.copyfile(sys.argv[0], Path(own, ARCHIVE))
        yield Host(rank, leader, port, _RENDEZVOUS_SECONDS, own, f"{own}/shards", secrets)


def _run(launch: Launch, host: Host, store: Storage) -> Heartbeat:
    (attempt := host.attempt(launch.number)).mkdir(exist_ok=True)
    journal, name = Journal(attempt), launch.nodes[host.rank].name
    journal.note(f"Started on {os.uname().nodename}")
    store.write(files.folder_key(launch.keys.attempt, name), host.folder.encode())
    publisher = Publisher(attempt, store, files.reports(launch.keys.attempt), name)

    def evict(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        host.is_evicted = True
        if not host.is_training:
            raise eviction()
        journal.tell("evicted")

    runner = Runner(launch, host)
    signal.signal(signal.SIGTERM, evict)
    last = runner.run(store, lambda _: publisher.finish())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return last


def _stop_when_told(marker: Path) -> None:
    """By the batch script. Slurm would give its own signal to the user's program too."""
    while not marker.exists():
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def _in_claim(ticket: files.Ticket) -> tuple[Launch, Storage]:
    store = FolderStorage(Path(ticket.location))
    if (launch := store.read(f"{ticket.attempt}/{LAUNCH}")) is None:
        raise Failure(
            "its claim does not hold it. The job's store has to be that claim's folder, as this "
            "machine has mounted it. Give its place in the claim as target.claim_path."
        )
    return Launch.load(launch), store


def _in_bucket(
    ticket: files.Ticket, host: Host, secret: Path, users_keys: Path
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
    if not host.rank:
        # It may not list the bucket, and what it is told of that would be out of date.
        if objects.get(started := files.starts_key(ticket.attempt)):
            sys.exit(files.SUPERSEDED)
        objects.put(started, b"yes")
    sizes = json.loads(objects.get(f"{ticket.attempt}/{files.SIZES}"))
    store = BucketStorage(launch, host, objects.grant, ticket.location, sizes)
    in_thread(store.keep_renewing, read_grant)
    return launch, store
