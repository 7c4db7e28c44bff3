"""Holds a run's job, record, store and lease for the process that owns it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property

from gpuflow.core import clock
from gpuflow.core.errors import BadInput, describe
from gpuflow.core.job.schema import OWN_PROGRAMS, Job, job_from
from gpuflow.core.progress import StageBegan, StageEnded, announce
from gpuflow.core.result import Status
from gpuflow.core.run.budget import Budget
from gpuflow.core.run.lease import Lease
from gpuflow.core.run.record import RunRecord, load_record, save_record
from gpuflow.core.store import Store, keys
from gpuflow.core.units import seconds_of
from gpuflow.training.formats.shards import Dataset

_LONGEST_WARM_SECONDS = 7 * 86400


@dataclass(frozen=True)
class Options:
    """The options of one run that are not part of its job."""

    keep_seconds: float = 0
    warm_seconds: float = 0
    detaches: bool = False
    # For a run in another thread, which no signal reaches.
    is_interrupted: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def parse(cls, keep: str | None, warm: str | None, detach: bool, flag: str = "") -> Options:
        keep_seconds = 0 if keep is None else seconds_of(keep, f"{flag}keep")
        warm_seconds = 0 if warm is None else seconds_of(warm, f"{flag}warm")
        if keep_seconds and warm_seconds:
            raise BadInput(f"{flag}warm keeps the nodes after a failure too. Remove {flag}keep.")
        if warm_seconds > _LONGEST_WARM_SECONDS:
            raise BadInput(f"{flag}warm: should be at most 7d")
        return cls(keep_seconds, warm_seconds, detach)

    def apply_to(self, run: Run) -> None:
        run.keep_seconds, run.warm_seconds = self.keep_seconds, self.warm_seconds
        run.detaches, run.is_interrupted = self.detaches, self.is_interrupted


class Run:
    def __init__(self, store: Store, record: RunRecord, lease: Lease) -> None:
        self.store, self.record, self.lease = store, record, lease
        self.id = record.run_id
        # `keep` holds the nodes after a failure, and `warm` leaves them to the next run.
        self.keep_seconds, self.warm_seconds, self.detaches = 0.0, 0.0, False
        self.is_interrupted = threading.Event()
        # How long the nodes are to be left as they are, once this process lets go.
        self.kept_seconds = 0.0

    @classmethod
    def take(cls, store: Store, run_id: str, purpose: str, force: bool = False) -> Run:
        load_record(store, run_id)
        lease = Lease.take(store, run_id, purpose, force=force)
        try:
            lease.wait_for_superseded_owner()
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
    start, succeeded = clock.monotonic(), False
    try:
        yield
        succeeded = True
    finally:
        elapsed = clock.monotonic() - start
        seconds[name] = round(seconds.get(name, 0) + elapsed, 3)
        announce(StageEnded(name, elapsed, succeeded))
