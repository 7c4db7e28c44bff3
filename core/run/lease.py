"""Gives each run one owner at a time, by a lease in the store.

A lease is the highest-numbered entry in a folder. Taking, renewing and releasing it all create
the next number exclusively, so of any two changes based on the same entry only one succeeds.
"""

from __future__ import annotations

import threading
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from gpuflow.core import clock
from gpuflow.core.errors import BadInput, GpuflowError, Superseded
from gpuflow.core.run.process import ProcessId
from gpuflow.core.store import Store, keys
from gpuflow.core.units import duration
from gpuflow.training.formats.files import dump_versioned, load_versioned

FORMAT = 1
LEASE_SECONDS = 600
RENEW_SECONDS = 60
_KEPT_ENTRIES = 3


class LeaseHeld(BadInput):
    """A live owner has the run."""


@dataclass(frozen=True)
class Claim:
    token: str
    holder: ProcessId
    purpose: str
    expires_at: float
    outlives_holder: bool = False

    def is_live(self) -> bool:
        if clock.now() >= self.expires_at:
            return False
        return self.outlives_holder or not self.holder.is_provably_dead()

    def __str__(self) -> str:
        return f"`gpuflow {self.purpose}` (process {self.holder.pid} on {self.holder.host})"


def current_claim(store: Store, run_id: str) -> tuple[int, Claim | None]:
    while names := [name for name in store.children(keys.lease(run_id)) if name.isdigit()]:
        # An entry that has gone since the listing was pruned, so there is a newer one.
        if (data := store.read(f"{keys.lease(run_id)}/{names[-1]}")) is not None:
            entry = load_versioned(data, FORMAT, f"The lease of {run_id}")
            return int(names[-1]), Claim(**{**entry, "holder": ProcessId(**entry["holder"])})
    return 0, None


def has_live_owner(store: Store, run_id: str) -> bool:
    claim = current_claim(store, run_id)[1]
    return claim is not None and claim.is_live()


def is_being_worked_on(store: Store, run_id: str) -> bool:
    """Return whether a live process owns the run. Merely keeping its nodes does not count."""
    claim = current_claim(store, run_id)[1]
    return claim is not None and claim.is_live() and not claim.outlives_holder


class Lease:
    # Set by `take`.
    _keeper: clock.Repeater

    def __init__(self, store: Store, run_id: str, purpose: str) -> None:
        self._store, self._run_id = store, run_id
        self._claim = Claim(uuid.uuid4().hex, ProcessId.own(), purpose, 0)
        self._lock = threading.Lock()
        self._is_released = False
        self._lost_to: Claim | None = None
        self._superseded: Claim | None = None

    @classmethod
    def take(cls, store: Store, run_id: str, purpose: str, *, force: bool = False) -> Lease:
        """Take the lease, and keep it renewed until `release`."""
        lease = cls(store, run_id, purpose)
        while True:
            number, claim = current_claim(store, run_id)
            if claim is not None and claim.is_live():
                if not force and not (claim.outlives_holder and purpose == "resume"):
                    raise LeaseHeld(
                        f"{run_id} belongs to {claim}. If that is gone, its lease lapses in "
                        f"{duration(claim.expires_at - clock.now())}. "
                        f"`gpuflow down {run_id}` ends the run now."
                    )
                lease._superseded = claim
            if lease._succeed(number, expires_at=clock.now() + LEASE_SECONDS):
                lease._keeper = clock.current().repeat(lease._keep, 2 * store.poll_seconds)
                return lease

    def raise_if_lost(self) -> None:
        """Raise if the last check found the lease taken. This does not ask the store again."""
        if self._lost_to is not None:
            raise Superseded(f"{self._run_id} was taken over by {self._lost_to}")

    def confirm(self) -> None:
        """Make sure that the lease is still ours, and renew it if that is due."""
        with self._lock:
            while self._lost_to is None:
                number = self._own_number()
                due = self._claim.expires_at - clock.now() < LEASE_SECONDS - RENEW_SECONDS
                if number is None or not due or self._is_released:
                    break
                self._succeed(number, expires_at=clock.now() + LEASE_SECONDS)
        self.raise_if_lost()

    def is_surely_ours(self) -> bool:
        """Return whether we hold the lease. In a store outage, we do until it expires."""
        with suppress(GpuflowError, OSError):
            self.confirm()
        return self._lost_to is None and clock.now() < self._claim.expires_at

    def wait_for_superseded_owner(self) -> None:
        """Give the owner that we superseded time to stop, so that it starts nothing after us."""
        claim, seconds = self._superseded, self._store.poll_seconds
        if claim is None or claim.outlives_holder:
            return
        for _ in clock.Polls(seconds / 5, 10 + 4 * seconds):
            if not claim.is_live() or self._store.read(self._stop_marker(claim)) is not None:
                return

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *_: object) -> None:
        # A lease that cannot be released lapses by itself.
        with suppress(GpuflowError, OSError):
            self.release()

    def release(self, keep_seconds: float = 0) -> None:
        """Let the lease expire now, or after `keep_seconds` whether this process lives or not."""
        self._is_released = True
        self._keeper.stop()
        with self._lock:
            if (number := self._own_number()) is None:
                self._store.write(self._stop_marker(self._claim), b"")
            elif keep_seconds:
                self._succeed(number, expires_at=clock.now() + keep_seconds, outlives_holder=True)
            else:
                self._succeed(number, expires_at=0)

    def _own_number(self) -> int | None:
        number, claim = current_claim(self._store, self._run_id)
        if claim is None:
            raise GpuflowError(f"The lease of {self._run_id} has vanished from the store")
        if claim.token != self._claim.token:
            self._lost_to = self._lost_to or claim
            return None
        return number

    def _succeed(self, number: int, expires_at: float, outlives_holder: bool = False) -> bool:
        claim = replace(self._claim, expires_at=expires_at, outlives_holder=outlives_holder)
        folder = keys.lease(self._run_id)
        if not self._store.create(
            f"{folder}/{number + 1:09d}", dump_versioned(asdict(claim), FORMAT)
        ):
            return False
        # After a long pause the number may be free only because its entry was pruned.
        names = [name for name in self._store.children(folder) if name.isdigit()]
        if int(names[-1]) != number + 1:
            return False
        self._claim = claim
        for name in names[:-_KEPT_ENTRIES]:
            self._store.delete(f"{folder}/{name}")
        return True

    def _keep(self) -> None:
        # An outage does not end ownership; only another's claim does.
        with suppress(GpuflowError, OSError):
            self.confirm()

    def _stop_marker(self, claim: Claim) -> str:
        return f"{keys.lease(self._run_id)}/stopped-{claim.token}"
