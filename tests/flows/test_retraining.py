"""One job, run again and again."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpuflow.core import BadInput, GpuflowError, Job
from gpuflow.core.errors import MayBeRunning
from gpuflow.core.registry.versions import Versions
from gpuflow.core.run.record import load_record
from gpuflow.flows import train
from gpuflow.flows.reaper import reap
from gpuflow.infra.targets.machines.local.target import LocalMachine
from gpuflow.tasks import evaluate
from support.servers import free_port
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]

SECRET = "planted-hunter2"
READ_MLFLOW = """
import json, sys, mlflow
client, run_id = mlflow.MlflowClient(sys.argv[1]), sys.argv[2]
run = client.get_run(run_id)
curve = [(each.step, each.value) for each in client.get_metric_history(run_id, "train_loss")]
files = client.download_artifacts(run_id, "", ".")
print(json.dumps([run.info.status, run.data.params, run.data.metrics, sorted(curve), files]))
"""


def add_samples(path, classes, seed):
    dice = np.random.default_rng(seed)
    y = dice.integers(0, len(classes), 400)
    x = (np.eye(8)[y] * 6 + dice.normal(size=(400, 8))).astype(np.float32)
    np.savez(path, x=x, y=np.array(classes)[y])


@pytest.fixture
def script_job(tmp_path):
    def job(name, command, **sections):
        (tmp_path / "code").mkdir(exist_ok=True)
        return Job(name=name, train={"command": command, "workdir": tmp_path / "code"}, **sections)

    return job


@pytest.mark.long
def test_promoted_skipped_promoted_rejected_and_rolled_back(
    gpuflow, api, store, notified, said, tmp_path, monkeypatch
):
    gpuflow.env["TOKEN"] = SECRET
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "data").mkdir()
    add_samples(data / "week-1.npz", ["cat", "dog"], seed=1)
    block, messages = notified
    path = gpuflow.job(
        {
            "name": "story",
            "data": {"source": data},
            "train": {"epochs": 3, "batch_size": 16, "warm_start": True},
            "environment": {"secrets": {"TOKEN": "env:TOKEN"}},
            "gate": {"min": {"accuracy": 0.3}, "compare": "f1"},
            "retention": {"runs": 1},
            "notify": block,
        }
    )
    tracking = f"sqlite:///{tmp_path}/mlflow.db"

    first = train(path, {"mlflow": tracking}, skip_unchanged=True)
    assert (first.status, first.version, first.verdict.passed) == ("completed", 1, True)

    same = train(path, skip_unchanged=True)
    assert (same.status, same.same_as, same.version) == ("skipped", first.run_id, None)
    assert (list(same.stages), same.nodes, same.torn_down) == (["prepare"], [], True)

    add_samples(data / "week-2.npz", ["cat", "dog", "<script>"], seed=2)
    more = train(path, skip_unchanged=True)
    assert (more.status, more.version, more.verdict.champion) == ("completed", 2, 1)
    assert said.has(f"Started from the champion's weights, of the run {first.run_id}")
    # On its own data the champion was flawless. On this run's it misses a whole class.
    assert more.verdict.champion_metrics["f1"] < 0.7 < more.metrics["f1"] <= first.metrics["f1"]
    assert not store.sizes(f"runs/{first.run_id}/checkpoints")

    bad_rate = "--set", "train.lr=1e-9", "--set", "train.warm_start=false"
    bad = gpuflow("run", path, *bad_rate, "--json", code=3).json
    assert (bad["status"], bad["version"], bad["torn_down"]) == ("rejected", 3, True)
    listed = gpuflow("models", "story", "--json").json
    assert [each["standing"] for each in listed["versions"]] == ["rejected", "champion", "former"]
    assert Path(bad["model"], "model.safetensors").exists()
    assert "Version 2 stays champion" in Path(bad["report"]).read_text()
    assert store.sizes(f"runs/{more.run_id}/checkpoints")

    assert "in place of version 2" in gpuflow("promote", "story@1").stdout
    answers = gpuflow("predict", "story", data / "week-2.npz", "--json").json["predictions"]
    assert {each["label"] for each in answers} == {"cat", "dog"}

    run_ids = first.run_id, same.run_id, more.run_id, bad["run_id"]
    in_prefect = [api.all_about(load_record(store, each).flow_run_id) for each in run_ids]
    states = [each["run"]["state_name"] for each in in_prefect]
    assert states == ["Completed", "Skipped", "Completed", "Rejected"]
    shown = {each["key"]: each["data"] for each in in_prefect[2]["artifacts"]}
    assert shown["story-progress"] == 100
    assert "champion, version 1" in shown["story-summary"]
    assert "&lt;script&gt;" in shown["story-per-class"]
    assert "<script>" not in Path(more.report).read_text()
    wait_for(lambda: len(api.events("story")) == 4)
    told = [(each["event"], each["payload"]["version"]) for each in api.events("story")]
    promoted, rejected = "gpuflow.model.promoted", "gpuflow.model.rejected"
    assert told == [(promoted, 1), (promoted, 2), (rejected, 3), (promoted, 1)]
    assert [each["subject"].split()[-1] for each in messages] == ["promoted"] * 2 + ["rejected"]
    assert "as high as the champion's" in messages[2]["body"]

    (copies := tmp_path / "copies").mkdir()
    argv = [sys.executable, "-c", READ_MLFLOW, tracking, first.mlflow_run_id]
    read = subprocess.run(argv, cwd=copies, capture_output=True, check=True).stdout
    status, parameters, metrics, curve, files = json.loads(read)
    assert (status, parameters["train.epochs"]) == ("FINISHED", "3")
    assert first.metrics.items() <= metrics.items()
    assert [*map(tuple, curve)] == load_record(store, first.run_id).history.losses != []
    weights = Path(first.model, "model.safetensors").read_bytes()
    assert (copies / files / "model/model.safetensors").read_bytes() == weights

    stored = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    stored.append(json.dumps([in_prefect, api.events("story"), messages]).encode())
    assert not any(b"planted-" in content for content in stored)


@pytest.mark.long
def test_a_champion_that_is_promoted_during_training_is_scored_too(
    store, said, tmp_path, monkeypatch
):
    add_samples(tmp_path / "old.npz", ["cat", "dog"], seed=1)
    add_samples(tmp_path / "new.npz", ["cat", "dog", "emu"], seed=2)
    job = Job(name="race", data={"source": tmp_path / "old.npz"}, gate={"compare": "f1"})
    assert train(job, {"gate.max.f1": 0}).status == "rejected"

    def promote_meanwhile(_):
        assert Versions(store, "race").promote(1, None, "hand")

    monkeypatch.setattr(evaluate, "attach_scores", promote_meanwhile)
    verdict = train(job, {"data.source": tmp_path / "new.npz"}).verdict
    assert said.has("Scoring the new champion, version 1, on the nodes")
    assert (verdict.passed, verdict.champion, verdict.same_data) == (True, 1, True)
    assert 0.5 < verdict.champion_metrics["accuracy"] < 0.8


def test_a_script_is_given_the_champion_and_is_never_skipped_without_data(script_job):
    command = """
        runs=$(cat "$GPUFLOW_CHAMPION_DIR/runs" || echo 0)
        cd "$GPUFLOW_OUTPUT_DIR" && echo $((runs + 1)) >runs
        echo "{\\"runs\\": $(cat runs)}" >metrics.json
    """
    job, warm = (
        script_job("warm", command, gate={"compare": {"metric": "runs", "better": "higher"}}),
        {"train.warm_start": True},
    )
    results = [train(job, warm, skip_unchanged=True) for _ in range(2)]
    assert [each.metrics["runs"] for each in results] == [1, 2]
    assert "that its own run recorded" in Path(results[1].report).read_text()


@pytest.mark.long
def test_an_outage_of_mlflow_or_of_the_webhook_fails_nothing_and_shows_no_secret(
    script_job, said, notified, monkeypatch
):
    def refuse(*_):
        raise ConnectionError(f"https://hooks/{SECRET}")

    monkeypatch.setenv("TRACKING", f"http://me:{SECRET}@127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(
        "prefect.blocks.notifications.CustomWebhookNotificationBlock.notify", refuse
    )
    result = train(
        script_job("outage", "echo 1 > model.pt", mlflow="env:TRACKING", notify=notified[0])
    )
    assert (result.status, result.version, result.mlflow_run_id) == ("completed", 1, None)
    assert said.has("could not be logged to MLflow, and is unharmed: MlflowException")
    assert said.has("could not be notified: ConnectionError")
    assert not said.has(SECRET)


def test_failures_and_doubtful_teardowns_are_told(script_job, notified, api, store, monkeypatch):
    async def refuse(_):
        raise GpuflowError("deletes are refused")

    block, messages = notified
    job = script_job("trouble", "exit 7", notify=block)
    with pytest.raises(BadInput, match="Prefect has no block slack-webhook/absent"):
        train(script_job("typo", "true", notify="slack-webhook/absent"))
    with pytest.raises(BadInput):
        train(job, {"data.source": "/no/such/data"})
    with monkeypatch.context() as planted:
        planted.setattr(LocalMachine, "teardown", refuse)
        with pytest.raises(MayBeRunning) as end:
            train(job)
        with pytest.raises(MayBeRunning):
            reap(store.location)
    with pytest.raises(MayBeRunning, match="another store"):
        reap(store.location, "another-id")
    assert reap(store.location) == [end.value.result.run_id]
    told = [each["subject"].removeprefix("gpuflow: trouble ") for each in messages]
    assert told == ["failed", "may still be billing", "failed", "may still be billing"]
    assert "/no/such/data does not exist" in messages[0]["body"]
    assert "gpuflow down" in messages[1]["body"]
    assert "exit 7" in Path(end.value.result.report).read_text()
    wait_for(lambda: len(api.events("trouble")) == 4)
    assert api.events("trouble")[1]["event"] == "gpuflow.run.may-still-be-billing"
