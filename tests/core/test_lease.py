import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gpuflow.core.errors import Superseded
from gpuflow.core.run.lease import LEASE_SECONDS, Lease, LeaseHeld, current_claim, has_live_owner
from gpuflow.core.run.process import ProcessId


@pytest.fixture(autouse=True)
def _no_renewing_thread(monkeypatch):
    monkeypatch.setattr(Lease, "_keep", lambda _: None)


def test_a_lease_is_exclusive_until_released(any_store):
    lease = Lease.take(any_store, "r", "run")
    with pytest.raises(LeaseHeld, match="belongs to `gpuflow run`"):
        Lease.take(any_store, "r", "resume")
    lease.release()
    assert not has_live_owner(any_store, "r")
    Lease.take(any_store, "r", "resume").confirm()


def test_of_many_takers_at_once_one_wins(store):
    together = threading.Barrier(8)

    def take(run_id):
        together.wait()
        try:
            return Lease.take(store, run_id, "resume")
        except LeaseHeld:
            return None

    with ThreadPoolExecutor(8) as pool:
        for round_ in range(10):
            assert len(list(filter(None, pool.map(take, [f"r{round_}"] * 8)))) == 1


def test_a_displaced_owner_stops_and_cannot_release_its_successors_lease(any_store):
    first = Lease.take(any_store, "r", "run")
    Lease.take(any_store, "r", "down", force=True)
    with pytest.raises(Superseded, match="gpuflow down"):
        first.confirm()
    first.release()
    assert not first.is_surely_ours()
    assert has_live_owner(any_store, "r")


def test_renewal_keeps_a_lease_and_neglect_loses_it(store, clock):
    lease = Lease.take(store, "r", "run")
    for turn in range(1, 8):
        clock.ahead = turn * 0.9 * LEASE_SECONDS
        assert has_live_owner(store, "r")
        lease.confirm()
    assert len(store.children("runs/r/lease")) <= 3
    clock.ahead = 8 * LEASE_SECONDS
    Lease.take(store, "r", "reap")
    with pytest.raises(Superseded):
        lease.confirm()


def test_a_taker_that_paused_cannot_win_with_a_pruned_number(store, clock, monkeypatch):
    owner = Lease.take(store, "r", "run")
    stale = iter([(1, None)])
    for turn in range(1, 6):
        clock.ahead = turn * 100
        owner.confirm()
    monkeypatch.setattr(
        "gpuflow.core.run.lease.current_claim", lambda *at: next(stale, None) or current_claim(*at)
    )
    with pytest.raises(LeaseHeld):
        Lease.take(store, "r", "reap")
    owner.confirm()


def test_a_dead_holders_lease_has_lapsed_at_once(store):
    code = "from gpuflow.core.run.lease import *; from gpuflow.core.store import *; "
    code += "Lease.take(open_store(None), 'r', 'run')"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert current_claim(store, "r")[1].expires_at > time.time()
    assert not has_live_owner(store, "r")


def test_death_is_provable_only_among_the_same_process_numbers():
    own = ProcessId.own()
    reused_pid = replace(own, seconds_after_boot=own.seconds_after_boot - 100)
    assert not own.is_provably_dead()
    assert reused_pid.is_provably_dead()
    assert not replace(reused_pid, space="another boot").is_provably_dead()
