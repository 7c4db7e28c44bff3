"""The champion, where the data and the code have changed since it was trained."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from gpuflow.training.formats.model import DESCRIPTION, ModelDescription
from gpuflow.training.tasks.classification import Classification
from gpuflow.training.trainer.models import mlp
from gpuflow.training.trainer.preprocess import BatchPreprocessor
from gpuflow.training.trainer.tensor_recipe import _as_champion_reads, start_from_champion
from gpuflow.training.trainer.weights import save_weights
from support.ranks import Bench

MODEL = "from layers import net\n\ndef build(num_classes):\n    return net(num_classes)\n"
LAYERS = "from torch.nn import *\n\ndef net(n):\n    return Sequential(Flatten(), {})\n"


def crown(bench, outcome, model):
    folder = shutil.copytree(outcome.attempt / "output", bench.folder / "champion")
    preprocessing = bench.preprocessing | {"source": {"shape": [1, 28, 28], "dtype": "uint8"}}
    about = ModelDescription("old", {}, "0", bench.architecture(model), [], preprocessing)
    return folder, replace(about, classes=bench.dataset.classes)


def scores_of(bench, folder, about, model="mlp"):
    (folder / DESCRIPTION).write_bytes(about.dump())
    extra = {"champion_dir": str(folder), "scores_champion": True}
    outcome = bench.train(2, model, max_steps=1, spec=extra)
    assert outcome.weights
    return json.loads((outcome.attempt / "output/report.json").read_text())["champion"]


@pytest.mark.slow
def test_it_is_scored_with_its_own_code_and_class_names_or_says_why_not(tmp_path):
    bench, code, model = Bench(tmp_path), tmp_path / "code", "model.py:build"
    code.mkdir()
    (code / "model.py").write_text(MODEL)
    (code / "layers.py").write_text(LAYERS.format("Linear(784, n)"))
    first = bench.train(1, model)
    folder, about = crown(bench, first, model)
    (code / "layers.py").write_text(LAYERS.format("Linear(784, 5), Linear(5, n)"))
    assert Classification().class_scores(
        scores_of(bench, folder, about, model)
    ) == Classification().class_scores(first.report)

    renamed = scores_of(bench, folder, replace(about, classes=["gone", *about.classes[1:]]))
    assert renamed["classes"] == [*about.classes, "gone"]
    right, actual, predicted = renamed["counts"]
    assert (right[0], actual[0], predicted[0], predicted[10]) == (0, 10, 0, 0)

    (folder / "code/layers.py").write_text("import a_package_that_has_gone")
    assert "a_package_that_has_gone" in scores_of(bench, folder, about)["problem"]


def test_a_warm_start_takes_each_known_class_by_its_name(tmp_path):
    old, new = mlp([4], 2, [3]), mlp([4], 3, [3])
    save_weights(old.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / DESCRIPTION).write_bytes(ModelDescription("old", {}, "", {}, ["b", "c"]).dump())
    fresh = new[-1].weight[0].clone()
    assert "Started from" in start_from_champion(new, tmp_path, "classification", ["a", "b", "c"])
    assert torch.equal(new[1].weight, old[1].weight)
    assert torch.equal(new[-1].weight, torch.cat([fresh[None], old[-1].weight]))
    wider = mlp([5], 2, [3])
    assert "do not fit" in start_from_champion(wider, tmp_path, "classification", ["b", "c"])
    assert "another train.task" in start_from_champion(new, tmp_path, "regression", [])


def test_it_reads_a_table_by_its_own_columns(tmp_path):
    age = {"name": "age", "mean": 1, "std": 2, "flag_missing": False}
    town = {"name": "town", "categories": ["b"]}
    now = [town | {"categories": ["a", "b"]}, age | {"name": "new"}, age | {"mean": 9}]
    dataset = replace(Bench(tmp_path).dataset, kind="table", features={"columns": now})
    dataset, preprocessing = _as_champion_reads(dataset, {"kind": "table", "columns": [age, town]})
    assert dataset.features["columns"][0] == town
    encode = BatchPreprocessor(preprocessing, torch.device("cpu"))
    assert encode(torch.tensor([[0.0, 99, 5]])).tolist() == [[2, 1]]
    with pytest.raises(Exception, match="its column size is gone"):
        _as_champion_reads(dataset, {"kind": "table", "columns": [age | {"name": "size"}]})
