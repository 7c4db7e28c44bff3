"""`gpuflow export` of the models that take tensors."""

import json

import numpy as np
import onnxruntime
import pytest
import torch

from gpuflow.cli.export import export
from gpuflow.core.errors import BadInput
from gpuflow.training.formats.model import ModelDescription
from gpuflow.training.formats.spec import input_shape
from gpuflow.training.trainer.inference import predictor_for
from gpuflow.training.trainer.models import build_model
from gpuflow.training.trainer.weights import save_weights

pytestmark = pytest.mark.slow

DICE = np.random.default_rng(0)
COLUMNS = [
    {"name": "age", "mean": 40.0, "std": 10.0, "flag_missing": True},
    {"name": "town", "categories": ["Oslo", "Rome"]},
]
TABLE = {"kind": "table", "columns": COLUMNS, "target": {"mean": 500.0, "std": 20.0}}
IMAGES = {"kind": "images", "shape": [3, 16, 16], "scale": 255, "mean": [0.5] * 3, "std": [0.2] * 3}
GREY = IMAGES | {"kind": "arrays", "source": {"shape": [1, 24, 24], "dtype": "uint8"}}
UNSTEADY = """
import torch
class Unsteady(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + 9 * torch.onnx.is_in_onnx_export()
def build(): return Unsteady(4, 1)
"""


def stored(folder, name, preprocessing, classes):
    sizes = {"input_shape": input_shape(preprocessing), "num_classes": len(classes) or 1}
    job = {"train": {"task": "classification" if classes else "regression"}}
    about = ModelDescription(
        "r", job, "1", {"name": name, "args": {}, **sizes}, classes, preprocessing
    )
    torch.manual_seed(0)
    save_weights(
        build_model(about.architecture, folder / "code").state_dict(), folder / "model.safetensors"
    )
    (folder / "gpuflow.json").write_bytes(about.dump())
    return about


@pytest.mark.parametrize(
    ("name", "preprocessing", "classes", "x"),
    [
        ("mlp", TABLE, [], np.array([[31, 1], [np.nan, -1]], np.float32)),
        ("cnn", IMAGES, ["cat", "dog"], DICE.integers(256, size=(1, 3, 16, 16), dtype=np.uint8)),
        ("mlp", GREY, ["a", "b", "c"], DICE.integers(256, size=(5, 1, 24, 24), dtype=np.uint8)),
    ],
)
def test_onnx_takes_the_raw_values_and_answers_as_predict(
    tmp_path, name, preprocessing, classes, x
):
    about = stored(tmp_path / "model", name, preprocessing, classes)
    export(str(tmp_path / "model"), tmp_path / "served", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "served/model.onnx")
    predicted = predictor_for(tmp_path / "model", about).predict(x)
    expected = np.array([each.get("probabilities", each["label"]) for each in predicted])
    assert session.run(None, {"input": x})[0] == pytest.approx(expected, abs=1e-3)
    described = json.loads((tmp_path / "served/preprocessing.json").read_text())
    assert (described["classes"], described["inputs"]["input"]["shape"][1:]) == (
        classes,
        [*x.shape[1:]],
    )


def test_an_export_that_answers_otherwise_is_refused_and_leaves_nothing(tmp_path):
    (tmp_path / "model/code").mkdir(parents=True)
    (tmp_path / "model/code/net.py").write_text(UNSTEADY)
    stored(tmp_path / "model", "net.py:build", TABLE, [])
    with pytest.raises(BadInput, match=r"Nothing was exported: .* differ from its own by 9"):
        export(str(tmp_path / "model"), tmp_path / "served", "onnx")
    assert not list((tmp_path / "served").iterdir())
    with pytest.raises(BadInput, match="--format merged is for hf: models"):
        export(str(tmp_path / "model"), tmp_path / "served", "merged")
