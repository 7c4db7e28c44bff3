"""The built-in trainer's kinds of job, from the command to a prediction."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import datasets, linear_model, metrics

from gpuflow.training.formats.shards import Dataset
from gpuflow.training.trainer.samples import Samples
from support.command import ROOT
from support.data import write_images

pytestmark = pytest.mark.slow


def rows_of(gpuflow, result, split):
    store = gpuflow.home / "store"
    dataset = Dataset.load((store / "runs" / result["run_id"] / "data.json").read_bytes())
    count = dataset.samples(split)
    return Samples(dataset, split, 0, count, store / "shards").arrays(np.arange(count))


@pytest.mark.parametrize("others", [[], pytest.param(["xlsx", "parquet"], marks=pytest.mark.long)])
def test_a_regression_is_as_good_as_ridge_and_predicts_in_the_labels_units(gpuflow, others):
    frame = datasets.load_diabetes(as_frame=True, scaled=False).frame
    frame.to_csv(gpuflow.cwd / "d.csv", index=False)
    frame.to_excel(gpuflow.cwd / "d.xlsx", index=False)
    frame.to_parquet(gpuflow.cwd / "d.parquet")
    job = {"data": {"source": "d.csv", "label": "target"}, "train": {"task": "regression"}}
    job = gpuflow.job(job | {"gate": {"compare": "rmse"}})
    result = gpuflow("run", job, "--json").json
    (x, y), (held_x, held_y) = (rows_of(gpuflow, result, split) for split in ("train", "test"))
    ridge = linear_model.Ridge().fit(x, y).score(held_x, held_y)
    print(result["metrics"], ridge)
    assert abs(result["metrics"]["r2"] - ridge) < 0.05
    pd.DataFrame(held_x, columns=sorted(frame)[:-1]).to_csv(gpuflow.cwd / "new.csv", index=False)
    answers = gpuflow("predict", "test", "new.csv", "--json").json["predictions"]
    error = metrics.mean_absolute_error(held_y, [each["label"] for each in answers])
    assert error == pytest.approx(result["metrics"]["mae"], rel=1e-5)
    assert Path(result["report"]).read_text().count('r="2.5"') == len(held_y)
    for suffix in others:
        again = gpuflow("run", job, "--set", f"data.source=d.{suffix}", "--json").json
        assert again["metrics"] == result["metrics"] == again["verdict"]["champion_metrics"]


@pytest.mark.long
def test_a_model_that_has_lost_a_class_is_rejected_and_the_report_shows_why(gpuflow):
    write_images(gpuflow.cwd / "data", ["ant", "bee", "cow"], range(60))
    gate = {"compare": "f1", "max_shrink": 1, "baseline": False}
    job = gpuflow.job({"data": {"source": "data"}, "gate": gate})
    gpuflow("run", job)
    (gpuflow.cwd / "data/cow").rename(gpuflow.cwd / "cow")
    result = gpuflow("run", job, "--set", "train.epochs=2", "--json", code=3).json
    assert "the champion knows cow" in result["verdict"]["checks"][0]["text"]
    page = Path(result["report"]).read_text()
    assert all(text in page for text in ("Classes lost:</b> cow", "train.epochs", "image/jpeg"))
    assert not Path(result["model"], "examples.json").exists()


@pytest.mark.long
def test_a_timm_model_is_fine_tuned_and_predicts_as_in_plain_torch(gpuflow, tools):
    if not (tools / "huggingface").exists():
        pytest.skip("needs published weights, which `make weights` fetches")
    # Parts of scikit-learn's two photographs.
    (gpuflow.cwd / "photos").mkdir()
    dice, rows = np.random.default_rng(0), ["file,label"]
    for number in range(300):
        name = ["china", "flower"][number % 2]
        top, left = dice.integers(0, 300), dice.integers(0, 480)
        part = datasets.load_sample_image(f"{name}.jpg")[top : top + 120, left : left + 160]
        Image.fromarray(part).save(gpuflow.cwd / f"photos/{number}.jpg")
        rows.append(f"{number}.jpg,{name}")
    (gpuflow.cwd / "labels.csv").write_text("\n".join(rows))
    job = {
        "target": {"nodes": 2},
        "data": {"source": "photos", "labels": "labels.csv", "image": {"size": 64}},
        "model": {"name": "timm:resnet18.a1_in1k", "pretrained": True},
        "train": {
            "epochs": 30,
            "batch_size": 16,
            "early_stop": {"metric": "accuracy", "patience": 2},
        },
    }
    gpuflow.env["HF_HUB_CACHE"] = str(tools / "huggingface")
    run = gpuflow("run", gpuflow.job(job), "--json")
    result, curve = run.json, [value for _, value in run.json["curves"]["val_accuracy"]]
    print(run.stderr)
    assert len(curve) == result["best_epoch"] + 2 < 30 and curve[result["best_epoch"] - 1] == max(
        curve
    )
    assert result["metrics"]["accuracy"] > 0.9
    # The store has the weights now.
    gpuflow.env["HF_HUB_CACHE"] = str(gpuflow.cwd / "empty")
    gpuflow("run", gpuflow.job(job), "--rehearse")
    gpuflow("download", "test", "model")
    (gpuflow.cwd / "photo.jpg").write_bytes((gpuflow.cwd / "photos/7.jpg").read_bytes())
    (answer,) = gpuflow("predict", "test", "photo.jpg", "--json").json["predictions"]
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)
    (code,) = (each for each in blocks if "import timm" in each)
    said = subprocess.check_output([sys.executable, "-c", code], cwd=gpuflow.cwd, text=True)
    label, confidence = said.split()
    assert (label, float(confidence)) == (
        answer["label"],
        pytest.approx(answer["confidence"], abs=1e-5),
    )
