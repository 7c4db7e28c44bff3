"""A run, as the process that owns it sees it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property

from gpuflow.core.errors import describe
from gpuflow.core.job.schema import Job, job_from, runs_own_program
from gpuflow.core.job.targets import AnyTarget
from gpuflow.core.progress import StageBegan, StageEnded, announce
from gpuflow.core.registry.versions import Version, Versions
from gpuflow.core.result import Status
from gpuflow.core.run.budget import Budget
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.run.lease import Lease
from gpuflow.core.run.record import RunRecord, load_record, save_record
from gpuflow.core.store import Store
from gpuflow.training.formats.files import digest_of
from gpuflow.training.formats.shards import Dataset

# What a run keeps of its inputs, so that a resume trains on the very same.
CODE = "code.zip"
DATASET = "data.json"
MODEL = "model"
REQUIREMENTS = "requirements.zip"


def target_in_use(record: RunRecord) -> AnyTarget:
    return list(job_from(record.job).targets().values())[record.choice]


def shard_key(name: str) -> str:
    """Shards are named by their checksums, and shared by all runs."""
    return f"shards/{name}".rstrip("/")


def recipe_name(location: str) -> str:
    return f"recipes/{digest_of(location)}"


class Run:
    def __init__(self, store: Store, record: RunRecord, lease: Lease) -> None:
        self.store, self.record, self.lease = store, record, lease
        self.id = record.run_id
        # How long the nodes are to be left as they are, once this process lets go.
        self.kept_seconds = 0.0
        self.checkpoints = Checkpoints(store, self.id)

    @classmethod
    def take(cls, store: Store, run_id: str, purpose: str, *, force: bool = False) -> Run:
        load_record(store, run_id)
        lease = Lease.take(store, run_id, purpose, force=force)
        try:
            lease.wait_for_displaced_owner()
            # Read again, because the last owner may have written until a moment ago.
            return cls(store, load_record(store, run_id), lease)
        except BaseException:
            lease.release()
            raise

    @cached_property
    def job(self) -> Job:
        return job_from(self.record.job)

    @property
    def budget(self) -> Budget:
        return Budget(self.record, self.job)

    def key(self, name: str) -> str:
        return f"runs/{self.id}/{name}"

    def dataset(self) -> Dataset | None:
        data = self.store.read(self.key(DATASET))
        return None if data is None else Dataset.load(data)

    @cached_property
    def champion(self) -> Version | None:
        number = self.record.champion
        return Versions(self.store, self.record.name).get(number) if number else None

    def save(self) -> None:
        self.lease.confirm()
        self.record.training_share = self._training_share()
        save_record(self.store, self.record)

    def conclude(self, status: Status, error: str | None = None) -> None:
        self.record.status, self.record.error = status, error
        self.record.finished_at = datetime.now(UTC)

    def conclude_with(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self.conclude("failed", describe(error))
        else:
            self.conclude("cancelled", "The run was interrupted")

    def _training_share(self) -> float | None:
        record = self.record
        if not record.paid_seconds:
            return None
        # The steps of the user's own code cannot be seen, so all of its stage counts.
        is_own = runs_own_program(self.job)
        seconds = record.stages.get("train", 0) if is_own else record.history.step_seconds
        return round(min(1, seconds / record.paid_seconds), 4)


@contextmanager
def timed_stage(name: str, seconds: dict[str, float]) -> Iterator[None]:
    """Announce a stage, and add its time to what earlier tries took."""
    announce(StageBegan(name))
    start, succeeded = time.monotonic(), False
    try:
        yield
        succeeded = True
    finally:
        elapsed = time.monotonic() - start
        seconds[name] = round(seconds.get(name, 0) + elapsed, 3)
        announce(StageEnded(name, elapsed, succeeded))
