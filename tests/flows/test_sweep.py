"""`gpuflow sweep`, `compare` and `download`."""

import json
import re
import signal
from pathlib import Path

import pytest

from support.waiting import wait_for

pytestmark = pytest.mark.slow

TRIAL = """
import json, os, pathlib, sys, time
rate, output = float(sys.argv[1]), pathlib.Path(os.environ["GPUFLOW_OUTPUT_DIR"])
with open(os.environ["GPUFLOW_METRICS_FILE"], "a") as file:
    for step in range(30):
        print(json.dumps({"step": step, "loss": abs(1 - rate) ** step}), file=file)
print("under way", flush=True)
time.sleep(float(os.environ.get("PAUSE", 0)))
assert rate < 2, "it has <diverged>"
(output / "weights").write_text(sys.argv[1])
(output / "metrics.json").write_text(json.dumps({"error": abs(1 - rate)}))
"""
LOWEST_ERROR = "--metric", "error", "--better", "lower"


@pytest.fixture
def job(gpuflow):
    (gpuflow.cwd / "work").mkdir()
    (gpuflow.cwd / "work/trial.py").write_text(TRIAL)

    def write(target=None, **sections):
        train = {"command": "python3 trial.py $RATE", "workdir": "work"}
        environment = {"python": "/usr/bin/python3", "env": {"RATE": 0.5}}
        document = {"target": target or {}, "train": train, "environment": environment}
        return gpuflow.job(document | sections)

    yield write
    wait_for(lambda: not gpuflow.processes(), 30)


def rates(*values):
    return "--grid", f"environment.env.RATE={list(values)}"


@pytest.mark.parametrize("kind", ["local", pytest.param("aws", marks=pytest.mark.long)])
def test_four_trials_share_two_clusters_one_crashes_and_only_the_best_is_promoted(
    gpuflow, job, api, request, kind
):
    cloud = (
        kind != "local"
        and request.getfixturevalue("impatient")
        and request.getfixturevalue("cloud")
    )
    path = job(cloud and cloud.target(kind), limits={"max_cost": 10})
    grid = rates(0.1, 3, 0.9, 0.5)
    sweep = gpuflow("sweep", path, *grid, *LOWEST_ERROR, "--parallel", 2, "--json").json
    runs = sweep["runs"]
    assert [each["status"] for each in runs] == ["completed", "failed", "completed", "completed"]
    assert (sweep["best"], [each["version"] for each in runs]) == (
        runs[2]["run_id"],
        [None, None, 1, None],
    )
    assert len({each["cluster"] or each["run_id"] for each in runs}) <= 2
    assert gpuflow("clusters", "--json").json == {"clusters": []}
    assert list(gpuflow.home.glob("nodes/*")) == []
    if cloud:
        assert (len(cloud.instances()) <= 2, cloud.left) == (True, [])
        assert sweep["cost"] > sum(each["cost"] for each in runs) > 0
    models = gpuflow("models", "test", "--json").json
    assert (models["champion"], [v["run_id"] for v in models["versions"]]) == (1, [sweep["best"]])

    page = Path(sweep["report"]).read_text()
    (plot,) = re.findall(r'(?s)aria-label="loss by step".*?</section>', page)
    assert len(set(re.findall(r'<polyline[^>]* stroke="(#\w+)"', plot))) == 4
    assert "it has &lt;diverged&gt;" in page

    compared = gpuflow("compare", runs[0]["run_id"], sweep["best"], "--json").json["runs"]
    assert [(each["settings"], each["metrics"]) for each in compared] == [
        ({"environment.env.RATE": rate}, {"error": pytest.approx(error)})
        for rate, error in (("0.1", 0.9), ("0.9", 0.1))
    ]
    table = gpuflow("compare", *(each["run_id"] for each in runs)).stdout
    assert re.search(r"environment.env.RATE +0.1 +3 +0.9 +0.5", table)


@pytest.mark.long
def test_ctrl_c_ends_all_trials_and_promotes_none(gpuflow, job):
    grid = "--grid", "environment.env.PAUSE=[0, 600, 601, 602]"
    sweep = gpuflow.start("sweep", job(), *grid, *LOWEST_ERROR, "--parallel", 2, "--json")
    sweep.until(lambda: sweep.stderr.count("under way") == 3)
    sweep.process.send_signal(signal.SIGINT)
    result = sweep.ends(1).json
    assert [each["status"] for each in result["runs"]] == ["completed", "cancelled", "cancelled"]
    assert (result["best"], result["not_started"]) == (None, [{"environment.env.PAUSE": 602}])
    assert gpuflow("clusters", "--json").json == {"clusters": []}
    assert not (gpuflow.home / "store/models").exists()


@pytest.mark.long
def test_the_built_in_trainers_trials_share_their_shards_and_the_gate_may_reject_the_best(gpuflow):
    job = gpuflow.job({"data": {"source": "sklearn:digits"}, "gate": {"min": {"f1": 1}}})
    sweep = gpuflow("sweep", job, "--grid", "train.lr=[1e-5, 0.1]", "--metric", "f1", code=3)
    assert re.search(r"status +completed +rejected", sweep.stdout)
    assert "Trial 2 (train.lr=0.1) is the best" in sweep.stdout
    assert len({run["data_version"] for run in gpuflow("runs", "--json").json["runs"]}) == 1


@pytest.mark.long
def test_max_cost_holds_for_all_trials_together(impatient, cloud, job):
    impatient.env["WAITS"] = '{"gpuflow.core.run.budget.SHORTEST_RENTAL_SECONDS": 45}'
    # A cent a second.
    path = job(cloud.target("aws", price=36), limits={"max_cost": 1.2})
    grid = "--set", "environment.env.PAUSE=10", *rates(*(each / 20 for each in range(1, 13)))
    sweep = impatient("sweep", path, *grid, *LOWEST_ERROR, "--json").json
    assert sweep["best"] and sweep["not_started"]
    assert (0.5 < sweep["cost"] <= 1.2, cloud.left) == (True, [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--grid", "train.lr=0.1"], "give a list of values"),
        (["--grid", "train.epoch=[1]"], "Did you mean train.epochs"),
        (["--grid", "train.lr=[0.1, -1]"], "train.lr"),
        (["--grid", "train.lr=[1]", "--grid", "train.lr=[2]"], "given twice"),
        (["--grid", "name=[a, b]"], "all trials share name"),
        ([f"--grid=train.{name}={list(range(1, 33))}" for name in ("seed", "epochs")], "1,024"),
        (["--grid", "train.lr=[1]", "--metric", "acuracy"], "Did you mean accuracy"),
        (["--grid", "train.lr=[1]", "--better", "less"], "higher or lower"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_trial(gpuflow, arguments, cause):
    job = gpuflow.job({"data": {"source": "sklearn:digits"}})
    refusal = gpuflow("sweep", job, "--metric", "f1", *arguments, "--json", code=2)
    assert cause in json.loads(refusal.stdout)["error"]
    assert not (gpuflow.home / "store/runs").exists()


@pytest.mark.long
def test_download_copies_a_model_out_of_a_bucket_and_overwrites_nothing(gpuflow, job, bucket):
    result = gpuflow("run", job(store=bucket), "--json").json
    for number, model in enumerate(["test", result["run_id"], result["model"]]):
        gpuflow("download", model, folder := gpuflow.cwd / f"new/{number}", "--store", bucket)
        names = {each.name for each in folder.iterdir()}
        assert names == {"gpuflow.json", "metrics.json", "weights"}
        assert (folder / "weights").read_text() == "0.5"
    refusal = gpuflow("download", "test", "work", "--store", bucket, code=2)
    assert "is no empty folder" in refusal.stderr


@pytest.mark.long
def test_a_sweep_that_was_killed_is_finished_from_its_finished_trials(gpuflow, job):
    grid = "--grid", "train.args=[[0.5], [0.9], [slow]]"
    command = "sh -c '[ $0 != slow ] || { echo hanging; sleep 600; }; python3 trial.py $0'"
    path = job(train={"command": command, "workdir": "work"})
    assert "--better higher" in gpuflow("sweep", path, *grid, "--metric", "wobble", code=2).stderr
    sweep = gpuflow.start("sweep", path, *grid, "--metric", "error")
    sweep.until_said("hanging")
    sweep_id, first = re.search(r"The sweep is (\S+)(?s:.*?)\) is (\S+)", sweep.stderr).groups()
    assert "is still running" in gpuflow("resume", sweep_id, code=2).stderr
    sweep.process.kill()
    sweep.process.wait()

    result = gpuflow("resume", first, "--json").json
    assert [each["status"] for each in result["runs"]] == ["completed", "completed", "failed"]
    assert (result["best"], result["runs"][1]["version"]) == (result["runs"][1]["run_id"], 1)
    assert "test@2 is the champion" in gpuflow("promote", first).stdout
