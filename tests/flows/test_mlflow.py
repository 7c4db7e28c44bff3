"""Against a real tracking server."""

import json
import signal
import subprocess
import sys
import sysconfig

import httpx
import numpy as np
import pytest

from support.data import write_images
from support.faults import FaultyJob
from support.servers import mlflow_server

pytestmark = pytest.mark.slow

PREDICT = """
import importlib.util, pathlib, sys
import mlflow, numpy, pandas
assert not importlib.util.find_spec("gpuflow")
mlflow.set_tracking_uri(sys.argv[1])
model, path = mlflow.pyfunc.load_model(f"runs:/{sys.argv[2]}/model"), pathlib.Path(sys.argv[3])
assert model.metadata.get_output_schema().input_names() == ["label", "confidence"]
if path.is_dir():
    given = pandas.DataFrame({"image": [each.read_bytes() for each in sorted(path.iterdir())]})
else:
    given = (pandas.read_csv if path.suffix == ".csv" else numpy.load)(path)
print(model.predict(given).to_json(orient="values"))
"""


@pytest.fixture(scope="module")
def tracking(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as url:
        yield url


def table(folder):
    rows = [
        f"{n % 7 or ''},{n / 8},{('TRUE', 'FALSE')[n % 2]},{('é', ' b', '')[n % 3]},{n % 2 * n % 3}"
        for n in range(200)
    ]
    (folder / "rows.csv").write_text("\n".join(["whole,part,flag,word,class", *rows]))
    return {"data": {"source": "rows.csv", "label": "class"}}, folder / "rows.csv"


def images(folder):
    write_images(folder / "pictures", ["cat", "dog"], range(20))
    return {"data": {"source": "pictures"}, "model": {"name": "cnn"}}, folder / "pictures/cat"


def arrays(folder):
    x = np.random.default_rng(0).normal(size=(200, 5)).astype(np.float32)
    np.savez(folder / "all.npz", x=x, y=(x[:, 0] > 0).astype(int))
    np.save(folder / "new.npy", x)
    (folder / "code").mkdir()
    (folder / "code/net.py").write_text("import torch\ndef build(): return torch.nn.Linear(5, 2)")
    model = {"name": f"{folder}/code/net.py:build"}
    return {"data": {"source": "all.npz"}, "model": model}, folder / "new.npy"


@pytest.mark.long
@pytest.mark.parametrize("make", [table, images, arrays])
def test_mlflow_loads_the_model_with_no_gpuflow_and_predicts_as_we_do(
    gpuflow, tracking, tmp_path, make
):
    sections, inputs = make(tmp_path)
    job = gpuflow.job(
        {**sections, "train": {"epochs": 2}, "mlflow": tracking, "gate": {"baseline": False}}
    )
    run = gpuflow("run", job, "--json")
    assert "Logged to MLflow" in run.stderr
    ours = gpuflow("predict", "test", inputs, "--json").json["predictions"]
    # Without site, the libraries are there and the editable install is not.
    argv = ["env", f"PYTHONPATH={sysconfig.get_path('purelib')}", sys.executable, "-S", "-c"]
    argv += [PREDICT, tracking, run.json["mlflow_run_id"], inputs]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    labels, confidences = zip(*json.loads(done.stdout), strict=True)
    assert list(labels) == [each["label"] for each in ours]
    assert list(confidences) == pytest.approx([each["confidence"] for each in ours], abs=1e-6)
    assert len(set(confidences)) > 10


@pytest.mark.long
def test_the_curve_shows_while_it_trains_and_a_resume_goes_on_in_the_same_run(gpuflow, tracking):
    def ask(path, **query):
        return httpx.get(f"{tracking}/api/2.0/mlflow/{path}", params=query).json()

    def runs():
        experiment = ask("experiments/get-by-name", experiment_name="live").get("experiment")
        query = {"experiment_ids": [experiment["experiment_id"]] if experiment else []}
        return httpx.post(f"{tracking}/api/2.0/mlflow/runs/search", json=query).json().get("runs")

    job = FaultyJob(gpuflow, name="live", mlflow=tracking).plan("pause")
    run = gpuflow.start("run", job.path)
    (live,) = run.until(lambda: (found := runs()) and found[0]["data"].get("metrics") and found)
    assert (live["info"]["status"], live["data"]["metrics"][0]["key"]) == ("RUNNING", "train_loss")
    run.process.send_signal(signal.SIGINT)
    run.ends(1)
    assert [each["info"]["status"] for each in runs()] == ["KILLED"]

    job.go()
    result = gpuflow("resume", gpuflow.only_run().name, "--json").json
    (ended,) = runs()
    assert (ended["info"]["run_id"], ended["info"]["status"]) == (
        result["mlflow_run_id"],
        "FINISHED",
    )
    curve = ask(
        "metrics/get-history",
        run_id=result["mlflow_run_id"],
        metric_key="train_loss",
        max_results=999,
    )
    assert max(each["step"] for each in curve["metrics"]) == 69


def test_a_scripts_own_curves_arrive_whatever_their_names(gpuflow, tracking):
    (gpuflow.cwd / "work").mkdir()
    line = """echo '{"step": %d, "loss": %d, "mAP@50 (all)": 1}' >>"$GPUFLOW_METRICS_FILE";"""
    train = {"command": f"{line % (1, 9)} sleep 3; {line % (2, 4)}", "workdir": "work"}
    result = gpuflow("run", gpuflow.job({"train": train, "mlflow": tracking}), "--json").json
    assert result["curves"] == {"loss": [[1, 9], [2, 4]], "mAP@50 (all)": [[1, 1], [2, 1]]}
    url, run = f"{tracking}/api/2.0/mlflow", {"run_id": result["mlflow_run_id"]}
    names = [
        m["key"] for m in httpx.get(f"{url}/runs/get", params=run).json()["run"]["data"]["metrics"]
    ]
    assert {"loss", "mAP_50 _all_"} <= set(names)
    query = run | {"metric_key": "loss", "max_results": 9}
    points = httpx.get(f"{url}/metrics/get-history", params=query).json()["metrics"]
    assert sorted((each["step"], each["value"]) for each in points) == [(1, 9), (2, 4)]


@pytest.mark.parametrize(
    ("command", "status"),
    [("down", "KILLED"), pytest.param("reap", "FAILED", marks=pytest.mark.long)],
)
def test_a_run_that_is_ended_from_outside_is_ended_in_mlflow(gpuflow, tracking, command, status):
    def statuses():
        where = f"{tracking}/api/2.0/mlflow"
        named = httpx.get(f"{where}/experiments/get-by-name", params={"experiment_name": command})
        ids = [named.json()["experiment"]["experiment_id"]] if named.is_success else []
        runs = httpx.post(f"{where}/runs/search", json={"experiment_ids": ids}).json()
        return [each["info"]["status"] for each in runs.get("runs", ())]

    (gpuflow.cwd / "work").mkdir()
    job = {"train": {"command": "sleep 600"}, "mlflow": {"uri": tracking, "experiment": command}}
    run = gpuflow.start("run", gpuflow.job(job, "work/job.json"))
    run.until(lambda: statuses() == ["RUNNING"] and "[train] started" in run.stderr)
    run.process.kill()
    run.process.wait()
    gpuflow(command, *[gpuflow.only_run().name] * (command == "down"))
    assert statuses() == [status]
