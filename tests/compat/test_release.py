"""What release 210f0af stored and deployed still works. record_release.py wrote the archive."""

import json
import tarfile
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.command import EXAMPLES, Command

RECORDED_IN = "/tmp/gpuflow-release"


@pytest.fixture
def old(tmp_path):
    """The release's project, moved into this test's folder."""
    with tarfile.open(Path(__file__).with_name("210f0af.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for file in (tmp_path / "facts.json", *tmp_path.glob("store/runs/*/record.json")):
        file.write_text(file.read_text().replace(RECORDED_IN, str(tmp_path)))
    facts = json.loads((tmp_path / "facts.json").read_text())
    return SimpleNamespace(**facts, store=tmp_path / "store")


def holds(new, released):
    """JSON may gain keys, and nothing else about it may change."""
    if isinstance(released, dict):
        return all(key in new and holds(new[key], value) for key, value in released.items())
    if isinstance(released, list):
        return len(new) == len(released) and all(map(holds, new, released))
    return new == released


def test_runs_models_and_logs_are_shown_as_the_release_showed_them(old, home, tmp_path):
    where = "--store", old.store
    with Command(home, tmp_path) as gpuflow:
        listed = gpuflow("runs", *where, "--json").json["runs"]
        assert [each["status"] for each in listed] == ["running", "cancelled", "completed"]
        assert holds(listed[1:], [old.cancelled, old.finished])
        assert holds(gpuflow("show", old.finished["run_id"], *where, "--json").json, old.finished)
        assert holds(gpuflow("models", "pumps", *where, "--json").json, old.models)
        assert "[teardown] done" in gpuflow("logs", old.finished["run_id"], *where).stdout
        # The release's default. Today's has a driver, and a larger disk for it.
        image = "--set", "target.image=ubuntu-24.04"
        plan = gpuflow("plan", EXAMPLES / "aws.yaml", *image, "--json").json
    # The docs leave a resource's contents, and the words, free to change.
    free = {"resources", "deadline", "notes"}
    assert holds(plan, {key: old.plan[key] for key in old.plan.keys() - free})
    assert free <= plan.keys()


@pytest.mark.slow
def test_the_champion_predicts_the_same_and_an_unchanged_job_is_skipped(old, gpuflow):
    predicted = gpuflow("predict", "pumps", "pumps/test.csv", "--store", old.store).stdout
    rows, released = (
        [row.rpartition(",") for row in each.split()[1:]] for each in (predicted, old.predictions)
    )
    assert [row[0] for row in rows] == [row[0] for row in released]
    confidences = [float(row[2]) for row in released]
    assert [float(row[2]) for row in rows] == pytest.approx(confidences, abs=1e-4)

    shards = sorted((old.store / "shards").iterdir())
    again = gpuflow("run", "pumps.json", "--skip-unchanged", "--json").json
    assert (again["status"], again["same_as"]) == ("skipped", old.finished["run_id"])
    assert sorted((old.store / "shards").iterdir()) == shards


@pytest.mark.slow
def test_a_cancelled_run_resumes_from_its_checkpoint(old, gpuflow):
    run = gpuflow("resume", old.cancelled["run_id"], "--store", old.store, "--json")
    assert "Continuing from the checkpoint of step" in run.stderr
    assert (run.json["status"], run.json["version"]) == ("completed", 1)
    assert run.json["metrics"]["accuracy"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("extra", [{}, pytest.param({"later": 1}, marks=pytest.mark.chaos)])
def test_an_unfinished_cloud_run_is_reaped_and_keeps_its_checkpoint(old, cloud, impatient, extra):
    run_id = old.instance_tags["gpuflow-run"]
    path = old.store / "runs" / run_id / "record.json"
    record = json.loads(path.read_text())
    record["job"]["target"] |= extra
    # Its addresses were those of a test network that is gone.
    record["placement"]["site"]["nodes"]["main-0"]["root"] = ""
    path.write_text(json.dumps(record))
    cloud.plant("aws", old.instance_tags)

    assert f"Ended {run_id}" in impatient("reap", "--store", old.store).stdout
    shown = impatient("show", run_id, "--store", old.store, "--json").json
    assert (shown["status"], shown["torn_down"], cloud.left) == ("failed", True, [])
    assert [file.read_text() for file in path.parent.rglob("state")] == ["1\n"]


@pytest.mark.slow
def test_its_deployment_runs_the_code_that_it_packed(old, gpuflow, api):
    flow = api.post("flows/", name="distributed-training")
    fields = old.deployments["distributed-training/deployed"] | {"name": uuid.uuid4().hex}
    # The bundle knows the code by the path that it was packed from.
    fields["parameters"]["job"]["train"]["workdir"] = f"{RECORDED_IN}/code"
    api.post("deployments/", flow_id=flow["id"], **fields)
    flow_run = api.start(f"distributed-training/{fields['name']}")

    gpuflow.prefect("flow-run", "execute", flow_run).ends()
    (version,) = gpuflow("models", "deployed", "--store", old.store, "--json").json["versions"]
    assert (api.state(flow_run), version["metrics"]) == ("Completed", {"score": 7})


@pytest.mark.slow
def test_its_deployments_entry_points_take_their_parameters(old):
    from prefect.flows import load_flow_from_entrypoint

    for name, fields in old.deployments.items():
        flow = load_flow_from_entrypoint(fields["entrypoint"])
        assert flow.name == name.partition("/")[0]
        assert flow.validate_parameters(fields["parameters"]).keys() >= fields["parameters"].keys()
