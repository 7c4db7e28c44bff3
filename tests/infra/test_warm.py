"""Machines that stay after a run, for the next one."""

import json
import time
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest

from gpuflow.core import GpuflowError
from gpuflow.core.job.schema import job_from
from gpuflow.core.run.cluster import cluster_ids, find_cluster
from gpuflow.core.run.lease import Lease
from gpuflow.flows import train
from gpuflow.infra.lifecycle.reaper import down, reap
from support.cloud.world import KINDS, STORES
from support.hosts import L4
from support.waiting import wait_for

pytestmark = pytest.mark.slow

LEAVES_TRACES = """
    for folder in . "$GPUFLOW_OUTPUT_DIR" "$GPUFLOW_CHECKPOINT_DIR"; do
        echo "$TOKEN" >"$folder/trace"
    done
    setsid -f sleep 600 >/dev/null 2>&1
    exit 1
"""
FINDS_NO_TRACE = """
    cat "$GPUFLOW_DATA_DIR"/* >"$GPUFLOW_OUTPUT_DIR/seen"
    ! grep -rls "planted""-token" "$GPUFLOW_NODE_DIR" /proc/[0-9]*/environ | grep .
"""
# It runs until its file is there.
WAITS = "echo waiting; until [ -e {} ]; do sleep 0.1; done"


def watchdogs(store):
    found = psutil.process_iter(["cmdline"])
    return [
        each
        for each in found
        if {"gpuflow.infra.lifecycle.watchdog", store.location} <= {*(each.info["cmdline"] or ())}
    ]


def kill_watchdog(store):
    (watchdog,) = watchdogs(store)
    watchdog.kill()


def listed(gpuflow, *options):
    return gpuflow("clusters", "--json", *options).json["clusters"]


@pytest.fixture
def run_warm(in_process, document, store):
    def run(target, command="true", warm="10m", **sections):
        return train(job_from(document(target, command, **sections)), warm=warm)

    yield run
    for name in cluster_ids(store):
        down(store, name)
    wait_for(lambda: not watchdogs(store))


@pytest.fixture
def target(request):
    if request.param == "local":
        return {"nodes": 2}
    if request.param == "ssh":
        (network := request.getfixturevalue("network")).add(2, gpus=[L4])
        return network.target(allow_install=True, allow_reboot=True)
    return request.getfixturevalue("cloud").target(request.param, gpu=True, nodes=2)


def on(*kinds, long=()):
    cases = [*kinds, *(pytest.param(kind, marks=pytest.mark.long) for kind in long)]
    return pytest.mark.parametrize("target", cases, indirect=True)


@on("local", "ssh", long=["oci"])
def test_the_next_run_takes_the_machines_as_they_are_and_sees_nothing_of_the_last(
    target, run_warm, said, store, tmp_path, monkeypatch, request
):
    monkeypatch.setenv("USERS_SECRET", "".join(["planted", "-token"]))
    (tmp_path / "data").write_text("content")
    data = {"source": str(tmp_path / "data")}
    environment = {"python": "/usr/bin/python3", "secrets": {"TOKEN": "env:USERS_SECRET"}}
    with pytest.raises(GpuflowError) as end:
        run_warm(target, LEAVES_TRACES, data=data, environment=environment)
    first = end.value.result
    assert (first.status, first.torn_down) == ("failed", True)
    assert 540 < (first.warm_until - datetime.now(UTC)).total_seconds() <= 600

    monkeypatch.delenv("USERS_SECRET")
    said.clear()
    second = run_warm(target, FINDS_NO_TRACE, warm=None, data=data)
    assert (second.cluster, second.nodes, second.warm_until) == (first.cluster, first.nodes, None)
    assert sorted(each.name for each in Path(second.model).iterdir()) == ["gpuflow.json", "seen"]
    assert Path(second.model, "seen").read_text() == "content"
    assert not any(map(said.has, ("Creating", "rebooted;", "Python is", "step driver")))
    assert cluster_ids(store) == []
    if target.get("kind") in KINDS:
        cloud = request.getfixturevalue("cloud")
        assert (len(cloud.instances()), cloud.left) == (2, [])


@pytest.mark.long
@on("ssh")
def test_what_differs_is_set_up_again_and_another_target_takes_nothing(
    target, run_warm, said, network
):
    first = run_warm(target)
    assert run_warm(target | {"gpus": 0}, warm=None).cluster is None
    said.clear()
    second = run_warm(target, environment={"python": "/bin/python3"})
    assert (second.cluster, said.has("Python is /bin/python3")) == (first.cluster, True)
    assert [host.calls.count("boot") for host in network.hosts] == [2, 2]


@pytest.mark.long
def test_runs_that_start_at_once_never_share_a_cluster(gpuflow, document, tmp_path):
    go = tmp_path / "go"
    job = gpuflow.job(document({}, WAITS.format(go)))
    go.touch()
    warm = gpuflow("run", job, "--warm", "10m", "--json").json["cluster"]
    go.unlink()
    runs = [gpuflow.start("run", job, "--warm", "10m", "--json") for _ in range(2)]
    for run in runs:
        run.until_said("] waiting")
    assert [each["state"] for each in listed(gpuflow)] == ["busy", "busy"]
    go.touch()
    (other,) = {run.ends().json["cluster"] for run in runs} - {warm}
    assert {each["id"]: each["state"] for each in listed(gpuflow)} == {warm: "idle", other: "idle"}
    gpuflow("down", warm)
    gpuflow("down", next(run.json["run_id"] for run in runs if run.json["cluster"] == other))
    assert "Nothing is up" in gpuflow("clusters").stdout
    wait_for(lambda: not gpuflow.processes())
    assert list(gpuflow.home.glob("nodes/*")) == []


def test_of_two_that_see_the_same_idle_cluster_one_takes_it(run_warm, store, document, monkeypatch):
    from gpuflow.infra.lifecycle import warm
    from support.runs import made_up_run

    name = run_warm({}).cluster
    runs = [made_up_run(store, document({}) | {"data": {}}) for _ in range(2)]
    seen = list(warm.warm_clusters_for(store, runs[0].job))
    monkeypatch.setattr(warm, "warm_clusters_for", lambda *_: seen)
    with Lease.take(store, name, "run"):
        assert warm.take_warm_cluster(runs[0]) is None
    assert warm.take_warm_cluster(runs[1]).id == name
    assert warm.take_warm_cluster(runs[0]) is None
    assert find_cluster(store, name).run_id == runs[1].id
    for run in runs:
        run.lease.release()


def test_an_idle_cluster_is_removed_at_its_time(run_warm, store, home):
    result = run_warm({}, warm="5s")
    wait_for(lambda: not cluster_ids(store))
    assert (datetime.now(UTC) > result.warm_until, list(home.glob("nodes/*"))) == (True, [])


@pytest.mark.long
@on("ssh")
def test_hosts_clean_themselves_with_no_controller(target, run_warm, store, network):
    result = run_warm(target, warm="10s")
    kill_watchdog(store)
    assert all(list(host.ours.glob("runs/*")) for host in network.hosts)
    wait_for(
        lambda: not any([*host.ours.glob("runs/*"), *host.processes()] for host in network.hosts)
    )
    assert [(each.run_id, each.error) for each in wait_for(lambda: list(reap(store)))] == [
        (result.cluster, None)
    ]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["gcp", "aws"])
def test_with_no_controller_idle_machines_end_at_their_time_and_their_time_is_counted(
    cloud, run_warm, gpuflow, store, kind
):
    result = run_warm(cloud.target(kind, price=36))
    kill_watchdog(store)
    (instance,), (before,) = cloud.instances(), listed(gpuflow)
    (instance.host.state / "clock-ahead").write_text("500")
    time.sleep(2)
    (after,) = listed(gpuflow)
    assert (instance.state, after["state"], list(reap(store))) == ("running", "idle", [])
    # A cent a second.
    assert after["cost"] - 0.02 > before["cost"] > result.cost
    (instance.host.state / "clock-ahead").write_text("600")
    wait_for(lambda: instance.state != "running")
    wait_for(lambda: not cloud.billing)
    down(store, result.cluster)
    assert (cloud.left, listed(gpuflow)) == ([], [])


@pytest.mark.long
@pytest.mark.parametrize("kind", ["oci"])
def test_a_run_whose_controller_is_killed_leaves_machines_that_end_after_their_warm_time(
    cloud, impatient, document, network, kind
):
    job = document(cloud.target(kind), WAITS.format("/shared/go"), store=STORES[kind])
    run = impatient.start("run", impatient.job(job), "--warm", "20s")
    run.until_said("] waiting")
    run.process.kill()
    (network.shared / "go").touch()
    began = time.time()
    wait_for(lambda: not cloud.billing, 200)
    assert time.time() - began > 20
    impatient("reap", "--store", STORES[kind])
    (ended,) = impatient("runs", "--json", "--store", STORES[kind]).json["runs"]
    assert (ended["status"], cloud.left) == ("completed", [])
    assert listed(impatient, "--store", STORES[kind]) == []


@pytest.mark.long
def test_with_a_bucket_a_detached_run_hands_its_machines_on_and_the_next_one_outlives_their_time(
    cloud, impatient, document, network
):
    store = "--store", STORES["aws"]
    job = impatient.job(document(cloud.target("aws"), WAITS.format("/shared/go"), store=store[1]))
    first = impatient("run", job, "--warm", "10m", "--detach", "--json").json
    assert [each["state"] for each in listed(impatient, *store)] == ["busy"]
    (network.shared / "go").touch()
    assert impatient("attach", first["run_id"], "--json", *store).json["warm_until"]

    (network.shared / "go").unlink()
    second = impatient.start("run", job, "--json")
    second.until_said("] waiting")
    (instance,) = cloud.instances()
    (instance.host.state / "clock-ahead").write_text("700")
    time.sleep(3)
    assert instance.state == "running"
    (network.shared / "go").touch()
    assert (second.ends().json["cluster"], cloud.left) == (first["cluster"], [])
    wait_for(lambda: not impatient.processes())


@pytest.mark.long
def test_a_cluster_that_has_lost_a_machine_while_idle_makes_way_for_a_new_one(cloud, run_warm):
    target = cloud.target("aws", nodes=2, spot=True)
    run_warm(target)
    cloud.end(cloud.instances()[1])
    assert run_warm(target, warm=None).status == "completed"
    assert (len(cloud.instances()), cloud.left) == (4, [])


@pytest.mark.long
def test_idle_time_stays_within_max_cost(cloud, run_warm, said):
    result = run_warm(cloud.target("aws", price=2), warm="2h", limits={"max_cost": 1})
    assert said.has("as limits.max_cost ends sooner")
    assert 1500 < (result.warm_until - datetime.now(UTC)).total_seconds() < 1800


VERTEX = {
    "kind": "vertex",
    "project": "a-project",
    "regions": "r-east1",
    "machine": "n1-standard-4",
}
AWS = {"kind": "aws", "zones": "us-east-1a", "machine": "g6.xlarge", "allow_from": "203.0.113.7"}


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ({}, ["--warm", "soon"], "soon"),
        ({}, ["--warm", "8d"], "7d"),
        ({}, ["--warm", "1m", "--keep", "1m"], "--keep"),
        (VERTEX, ["--warm", "1m"], "target cannot be kept warm"),
        (AWS | {"reservation": True}, ["--warm", "1m"], "reservation"),
    ],
)
def test_what_cannot_be_kept_warm_is_refused(gpuflow, document, target, options, cause):
    job = document(target) | ({"store": "gs://bucket/a", "environment": {}} if target else {})
    refusal = gpuflow("run", gpuflow.job(job), *options, "--json", code=2)
    assert cause in json.loads(refusal.stdout)["error"]
