"""A run, as the process that owns it sees it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property

from gpuflow.core.errors import describe
from gpuflow.core.job.schema import OWN_PROGRAMS, Job, job_from
from gpuflow.core.progress import StageBegan, StageEnded, announce
from gpuflow.core.result import Status
from gpuflow.core.run.budget import Budget
from gpuflow.core.run.lease import Lease
from gpuflow.core.run.record import RunRecord, load_record, save_record
from gpuflow.core.store import Store, keys
from gpuflow.training.formats.shards import Dataset


class Run:
    def __init__(self, store: Store, record: RunRecord, lease: Lease) -> None:
        self.store, self.record, self.lease = store, record, lease
        self.id = record.run_id
        # What the user has asked for: to hold the nodes after a failure, and to leave them to it.
        self.keep_seconds, self.detaches = 0.0, False
        # How long the nodes are to be left as they are, once this process lets go.
        self.kept_seconds = 0.0

    @classmethod
    def take(cls, store: Store, run_id: str, purpose: str, force: bool = False) -> Run:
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
        return keys.of_run(self.id, name)

    def dataset(self) -> Dataset | None:
        data = self.store.read(self.key(keys.DATASET))
        return None if data is None else Dataset.load(data)

    def has_model(self) -> bool:
        return self.store.read(keys.model_description(self.id)) is not None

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
        # Read from the stored job, which teardown must not depend on validating.
        is_own = any(record.job.get("train", {}).get(name) for name in OWN_PROGRAMS)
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
