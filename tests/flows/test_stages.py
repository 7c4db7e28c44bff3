"""The flow as a plain call, with a failure planted in each stage in turn."""

import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from gpuflow.core import BadInput, GpuflowError, Job, RunResult
from gpuflow.core.errors import MayBeRunning, TryAgain
from gpuflow.core.run.lease import has_live_owner
from gpuflow.core.run.record import load_record, run_ids
from gpuflow.core.store.folder import FolderStore
from gpuflow.flows import train
from gpuflow.flows.reaper import reap as reap_flow
from gpuflow.infra.lifecycle.reaper import reap
from gpuflow.infra.remote.node import MARKER
from gpuflow.infra.targets.machines.local.target import LocalMachine
from support.servers import web_server
from support.waiting import wait_for
from support.wheels import write_wheel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]

STAGES = [
    *("prepare", "provision", "install_drivers", "reboot_and_verify"),
    *("shard", "train", "evaluate", "teardown"),
]
WORK = {
    "provision": "gpuflow.infra.lifecycle.provision.note",
    "install_drivers": "gpuflow.infra.setup.install.install_software",
    "reboot_and_verify": "gpuflow.tasks.reboot_and_verify.verify",
    "shard": "gpuflow.tasks.shard.follow_training",
    "train": "gpuflow.tasks.train.follow_training",
    "evaluate": "gpuflow.infra.lifecycle.finish.parse_metrics",
}


@pytest.fixture
def job(tmp_path):
    (tmp_path / "code").mkdir()
    command = """echo '{"score": 1}' > "$GPUFLOW_OUTPUT_DIR/metrics.json" """
    training = {"command": command, "workdir": tmp_path / "code"}
    return Job(
        name="stages", target={"nodes": 2}, data={"source": "sklearn:digits"}, train=training
    )


@pytest.fixture
def stray(home):
    """Starts a process as if a node had."""
    processes = []

    def start():
        (node,) = home.glob("nodes/*/node-0")
        argv = [sys.executable, "-c", "import time; time.sleep(600)"]
        processes.append(psutil.Popen(argv, env={MARKER: str(node)}, stdin=subprocess.DEVNULL))
        wait_for(lambda: MARKER in processes[-1].environ())
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            process.kill()


def test_a_plain_call_trains_and_shows_its_tasks_and_scores_in_prefect(tmp_path, prefect_url):
    (tmp_path / "job.yaml").write_text("name: Plain.Call\ndata: {source: 'sklearn:digits'}\n")
    result = train(Job.load(tmp_path / "job.yaml"), overrides={"train.epochs": 2})
    assert type(result) is RunResult
    assert (result.status, result.device, list(result.stages)) == ("completed", "cpu", STAGES)
    assert result.metrics["accuracy"] > 0.85

    def listed(kind, **filters):
        return httpx.post(f"{prefect_url}/{kind}/filter", json=filters).json()

    artifacts = listed("artifacts", artifacts={"key": {"like_": "plain-call"}})
    by_name = {each["key"].removeprefix("plain-call-"): each["data"] for each in artifacts}
    assert f"| accuracy | {result.metrics['accuracy']:.4f} |" in by_name["scores"]
    assert f"| 0 | {result.confusion[0][0]} |" in by_name["confusion"]
    assert "| precision | recall |" in by_name["per-class"]
    wanted = {
        "event": {"name": ["prefect.task-run.Completed"]},
        "related": {"id": [f"prefect.flow-run.{artifacts[0]['flow_run_id']}"]},
    }

    def completed_tasks():
        events = listed("events", filter=wanted)["events"]
        return [each["resource"]["prefect.resource.name"].rpartition("-")[0] for each in events]

    wait_for(lambda: len(completed_tasks()) >= len(STAGES))
    assert sorted(completed_tasks()) == sorted(STAGES)


@pytest.mark.parametrize("stage", WORK)
def test_a_failure_in_any_stage_is_recorded_and_leaves_nothing(
    stage, job, stray, store, home, monkeypatch
):
    started = []

    def fail(*_, **__):
        started.append(stray())
        raise GpuflowError("planted")

    monkeypatch.setattr(WORK[stage], fail)
    with pytest.raises(GpuflowError, match="planted") as caught:
        train(job)
    record = load_record(store, caught.value.result.run_id)
    assert (record.status, record.error, record.torn_down) == ("failed", "planted", True)
    assert list(record.stages) == [*STAGES[: STAGES.index(stage) + 1], "teardown"]
    assert all(process.poll() is not None for process in started)
    assert not any((home / "nodes").iterdir())


@pytest.mark.parametrize("stage", WORK)
def test_every_stage_is_retried_after_a_transient_fault(stage, job, monkeypatch):
    def fail_once(*_, **__):
        planted.undo()
        raise TryAgain("transient")

    with monkeypatch.context() as planted:
        planted.setattr(WORK[stage], fail_once)
        assert train(job).metrics == {"score": 1}


@pytest.fixture
def relayed(monkeypatch):
    """The runners reach the store through this process, where a test can make it fail."""
    monkeypatch.setattr(FolderStore, "is_folder", False)


def test_a_bug_in_storing_checkpoints_is_not_swallowed(job, relayed, monkeypatch):
    create = FolderStore.create_from

    def fail_once(*_):
        # If it went on failing, teardown would spare the node that holds the save.
        monkeypatch.setattr(FolderStore, "create_from", create)
        raise ZeroDivisionError

    monkeypatch.setattr(FolderStore, "create_from", fail_once)
    with pytest.raises(ZeroDivisionError):
        train(job, {"train.command": 'echo 1 >"$GPUFLOW_CHECKPOINT_DIR/state"; sleep 600'})


@pytest.mark.parametrize("moment", ["checkpoints", "model"])
def test_an_outage_of_the_store_ends_no_training_and_loses_nothing(
    job, relayed, said, store, monkeypatch, moment
):
    refusals, create = [], FolderStore.create_from

    def create_later(self, path, key):
        # It lasts until the runner has tried twice, whatever that takes on this machine.
        if f"/{moment}/" in key and len(refusals) < 2:
            refusals.append(key)
            raise TryAgain("the store is away")
        return create(self, path, key)

    monkeypatch.setattr(FolderStore, "create_from", create_later)
    command = """
        [ "$GPUFLOW_NODE_RANK" = 0 ] || exit 0
        echo begun; echo saved | tee "$GPUFLOW_CHECKPOINT_DIR/state" >"$GPUFLOW_OUTPUT_DIR/model"
        until [ -e "$GPUFLOW_HOME"/store/runs/*/checkpoints/*/manifest.json ]; do sleep 0.2; done
    """
    result = train(job, {"train.command": command})
    assert store.read(f"runs/{result.run_id}/model/model") == b"saved\n"
    assert (len(refusals), said.count("begun"), said.has("the store is away")) == (2, 1, True)


def test_retries_are_bounded(job, monkeypatch):
    calls = []

    def fail(*_, **__):
        calls.append(1)
        raise TryAgain("always")

    monkeypatch.setattr(WORK["shard"], fail)
    with pytest.raises(GpuflowError, match="always"):
        train(job, {"limits.retries": 2})
    assert len(calls) == 3


def test_a_teardown_that_keeps_failing_is_exit_4_and_a_later_reap_finishes(job, store, monkeypatch):
    async def refuse(_):
        raise TryAgain("no answer")

    with monkeypatch.context() as planted, pytest.raises(MayBeRunning) as caught:
        planted.setattr(LocalMachine, "teardown", refuse)
        train(job)
    result = caught.value.result
    assert (caught.value.exit_code, result.status, result.torn_down) == (4, "completed", False)
    assert f"gpuflow down {result.run_id}" in str(caught.value)
    assert [(each.run_id, each.error) for each in reap(store)] == [(result.run_id, None)]
    record = load_record(store, result.run_id)
    assert (record.status, record.torn_down) == ("completed", True)


def test_teardown_needs_no_working_store(job, stray, home, monkeypatch):
    started = []

    def unreachable(*_, **__):
        raise OSError("the store is gone")

    def lose_store(*_, **__):
        started.append(stray())
        for method in ("read", "write", "create", "children"):
            monkeypatch.setattr(f"gpuflow.core.store.folder.FolderStore.{method}", unreachable)
        unreachable()

    monkeypatch.setattr(WORK["shard"], lose_store)
    with pytest.raises(OSError, match="store is gone"):
        train(job)
    assert started[0].poll() is not None
    assert not any((home / "nodes").iterdir())


def test_bad_input_starts_no_run(job, store):
    with pytest.raises(BadInput, match=r"train\.epoch: unknown key"):
        train(job, {"train.epoch": 1})
    with pytest.raises(BadInput, match="Prefect has no Secret block absent"):
        train(job, {"environment.secrets.TOKEN": "block:absent"})
    assert not run_ids(store)


def test_a_secret_can_come_from_a_prefect_block(job):
    from prefect.blocks.system import Secret

    Secret(value="from-a-block").save("token", overwrite=True)
    check = 'test "$TOKEN" = "from-a"-block'
    changes = {"environment.secrets.TOKEN": "block:token", "train.command": check}
    assert train(job, changes).status == "completed"


@pytest.mark.long
def test_a_private_index_gets_its_password_from_a_secret(job, tmp_path, said, monkeypatch):
    write_wheel(tmp_path / "index" / "in-house", "in_house", "1.0")
    (tmp_path / "requirements.txt").write_text("in_house")
    with web_server(tmp_path / "index", login="ci:hunter2-index") as url:
        variables = {"UV_DEFAULT_INDEX": f"corp={url}", "UV_INDEX_CORP_USERNAME": "ci"}
        changes = {
            "train.command": "python -c 'import in_house'",
            "environment.requirements": tmp_path / "requirements.txt",
            "environment.env": variables | {"UV_OFFLINE": "0"},
            "environment.secrets.UV_INDEX_CORP_PASSWORD": "env:PASSWORD",
        }
        monkeypatch.setenv("PASSWORD", "a-wrong-one")
        with pytest.raises(GpuflowError, match="could not be built"):
            train(job, changes)
        monkeypatch.setenv("PASSWORD", "hunter2-index")
        assert train(job, changes).status == "completed"
    assert not said.has("hunter2")


def test_a_rehearsal_stops_a_command_that_runs_on(job, said, monkeypatch):
    monkeypatch.setattr("gpuflow.infra.attempts.launch.REHEARSAL_SECONDS", 1)
    command = 'test "$GPUFLOW_REHEARSAL" = 1 && sleep 600'
    assert train(job, {"train.command": command}, rehearse=True).status == "completed"
    assert said.has("stopping the program")


@pytest.fixture
def kept(job, store):
    """A failed run whose nodes are still there, and the path of its record."""
    with pytest.raises(GpuflowError) as caught:
        train(job, {"train.command": "exit 1"}, keep="1s")
    run_id = caught.value.result.run_id
    wait_for(lambda: not has_live_owner(store, run_id))
    return run_id, Path(store.url(f"runs/{run_id}/record.json"))


def test_a_run_whose_stored_job_and_cluster_have_unknown_keys_is_reaped(kept, store, home, stray):
    run_id, path = kept
    record, left = json.loads(path.read_text()), stray()
    cluster = json.loads(store.read(f"clusters/{run_id}.json"))
    for document in (record["job"], record["job"]["target"], cluster, cluster["settings"]):
        document["from_a_later_release"] = True
    path.write_text(json.dumps(record | {"status": "running"}))
    store.write(f"clusters/{run_id}.json", json.dumps(cluster).encode())

    assert reap_flow(store.location) == [run_id]
    assert (left.poll() is not None, list((home / "nodes").iterdir())) == (True, [])
    assert (load_record(store, run_id).torn_down, store.children("clusters")) == (True, [])


@pytest.mark.parametrize("content", ["{", None])
def test_a_cluster_is_reaped_though_its_runs_record_is_damaged_or_gone(
    kept, gpuflow, home, content
):
    run_id, path = kept
    path.write_text(content) if content else path.unlink()
    reaping = gpuflow("reap", code=4 if content else 0)
    assert f"{path} is not valid JSON" in reaping.stderr if content else run_id in reaping.stdout
    assert not any((home / "nodes").iterdir())


def test_a_failure_after_a_run_is_reaped_is_reported(kept, store, monkeypatch):
    monkeypatch.setattr("gpuflow.tasks.reaping.get_client", lambda **_: 1 / 0)
    with pytest.raises(MayBeRunning, match=f"{kept[0]}: ZeroDivisionError"):
        reap_flow(store.location)


@pytest.mark.long
def test_a_talkative_script_is_logged_whole_and_shown_in_part(job, gpuflow):
    document = job.model_dump(mode="json") | {"target": {}}
    document["train"]["command"] = "seq -f 'line %g' 100000"
    run = gpuflow("run", gpuflow.job(document), "--json")
    skipped = re.findall(r"Skipped ([\d,]+) lines? of output", run.stderr)
    shown = run.stderr.count("] line ")
    assert skipped and shown + sum(int(each.replace(",", "")) for each in skipped) == 100_000
    logged = re.findall(r"\] line (\d+)", gpuflow("logs", run.json["run_id"]).stdout)
    assert logged == [str(number) for number in range(1, 100_001)]


def test_a_local_run_detaches_and_the_reaper_spares_and_then_finishes_it(job, store, tmp_path):
    waiting = f"until [ -e {tmp_path}/go ]; do sleep 0.1; done; {job.train.command}"
    result = train(job, {"train.command": waiting}, detach=True)
    assert (result.status, reap_flow(store.location)) == ("running", [])
    (tmp_path / "go").touch()
    wait_for(lambda: reap_flow(store.location) == [result.run_id])
    record = load_record(store, result.run_id)
    assert (record.status, record.version, record.metrics) == ("completed", 1, {"score": 1})
    assert record.torn_down and record.report


def test_reap_finishes_a_run_whose_model_only_the_nodes_hold(job, gpuflow, network):
    (host,) = network.add()
    waiting = f"until [ -e /shared/go ]; do sleep 0.1; done; {job.train.command}"
    document = {"target": network.target(), "environment": {"python": "python3"}}
    run = gpuflow.start("run", gpuflow.job(document | {"train": {"command": waiting}}))
    run.until(lambda: any("/shared/go" in line for line in host.processes()))
    run.process.kill()
    run.process.wait()
    (network.shared / "go").touch()
    wait_for(lambda: any('"ended"' in path.read_text() for path in host.ours.rglob("*.jsonl")))
    gpuflow("reap")
    result = gpuflow("show", gpuflow.only_run().name, "--json").json
    assert (result["status"], result["version"], result["metrics"]) == (
        "completed",
        1,
        {"score": 1},
    )
