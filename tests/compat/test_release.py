"""What each release stored and deployed still works. record_release.py wrote the archives."""

import json
import tarfile
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.command import EXAMPLES, Command

RECORDED_IN = "/tmp/gpuflow-release"


@pytest.fixture(params=["210f0af", "5dafc19"])
def old(request, tmp_path):
    """The release's project, moved into this test's folder."""
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for file in (tmp_path / "facts.json", *tmp_path.glob("store/runs/*/record.json")):
        file.write_text(file.read_text().replace(RECORDED_IN, str(tmp_path)))
    facts = json.loads((tmp_path / "facts.json").read_text())
    return SimpleNamespace(**facts, store=tmp_path / "store", release=request.param)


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
        listed = [each for each in listed if each["name"] not in ("saving", "swept")]
        assert [each["status"] for each in listed] == ["running", "cancelled", "completed"]
        assert holds(listed[1:], [old.cancelled, old.finished])
        assert holds(gpuflow("show", old.finished["run_id"], *where, "--json").json, old.finished)
        assert holds(gpuflow("models", "pumps", *where, "--json").json, old.models)
        assert "[teardown] done" in gpuflow("logs", old.finished["run_id"], *where).stdout
        # The first release's default. Today's has a driver, and a larger disk for it.
        image = ("--set", "target.image=ubuntu-24.04") if old.release == "210f0af" else ()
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
@pytest.mark.parametrize("extra", [{}, pytest.param({"later": 1}, marks=pytest.mark.long)])
def test_an_unfinished_cloud_run_is_reaped_and_keeps_its_checkpoint(old, cloud, impatient, extra):
    run_id = old.instance_tags["gpuflow-run"]
    path = old.store / "runs" / run_id / "record.json"
    record = json.loads(path.read_text())
    record["job"]["target"] |= extra
    # Its addresses were those of a test network that is gone.
    if old.release == "210f0af":
        record["placement"]["site"]["nodes"]["main-0"]["root"] = ""
    else:
        cluster = json.loads((own := old.store / f"clusters/{run_id}.json").read_text())
        cluster["state"]["site"]["nodes"]["main-0"]["root"] = ""
        own.write_text(json.dumps(cluster))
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


@pytest.mark.slow
def test_its_champion_is_scored_beside_a_new_model(old, gpuflow):
    weak = "--set", "gate.compare=true", "--set", "train.lr=1e-9"
    verdict = gpuflow("run", "pumps.json", *weak, "--json", code=3).json["verdict"]
    assert "that both have answered" in json.dumps(verdict["checks"])
    assert verdict["champion_metrics"]["f1"] == old.finished["metrics"]["f1"]


@pytest.mark.slow
@pytest.mark.parametrize("old", ["5dafc19"], indirect=True)
def test_a_sweep_a_pin_and_a_checkpoint_that_reuses_files_open_whole(old, gpuflow):
    where = "--store", old.store, "--json"
    assert holds(gpuflow("models", "swept", *where).json, old.swept_models)
    assert holds(
        gpuflow("show", old.sweep["best"], *where).json["metrics"],
        old.swept_models["versions"][0]["metrics"],
    )
    model = gpuflow("resume", old.saving["run_id"], *where).json["model"]
    found = Path(model, "found.bin").read_text().split()
    assert found == ["base", "step-10.bin", "step-9.bin", "step-8.bin"]
