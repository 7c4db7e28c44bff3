"""A stored language model in `predict` and MLflow, and a model's folder in a deployment."""

import csv
import io
import shutil

import pandas as pd
import pytest
from typer.testing import CliRunner

from gpuflow.cli.main import app
from gpuflow.cli.prediction import predict
from gpuflow.core.errors import BadInput
from gpuflow.core.job.schema import job_from
from gpuflow.core.store import open_store
from gpuflow.data.bundle import CodeBundle, store_bundle
from gpuflow.data.hf_models import find_base_model, stored_base_model
from gpuflow.infra.tracking.program import _add_flavour
from support.language import tickets, write_rows
from support.retraining import retrain

pytestmark = pytest.mark.slow

ROWS = tickets(3, seed=5)
PROMPTS = [row["messages"][0]["content"] for row in ROWS]


@pytest.fixture(scope="module")
def model(tmp_path_factory, base):
    folder, train = tmp_path_factory.mktemp("tuned"), {"lr": 0.01, "epochs": 8, "lora": False}
    rows = write_rows(folder / "rows.jsonl", tickets(120))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUFLOW_HOME", str(folder))
        return retrain(open_store(None), rows, train=train, model={"name": f"hf:{base}"}).model


def test_prompts_in_any_layout_get_the_same_answers(model, tmp_path):
    write_rows(tmp_path / "answered.jsonl", ROWS)
    write_rows(tmp_path / "bare.jsonl", PROMPTS)
    write_rows(tmp_path / "alpaca.jsonl", [{"instruction": each} for each in PROMPTS])
    pd.DataFrame({"prompt": PROMPTS}).to_csv(tmp_path / "table.csv", index=False)
    (tmp_path / "lines.txt").write_text("\n\n".join(PROMPTS))
    first, *others = (
        [(each["answer"], each["finished"]) for each in predict(model, file)]
        for file in tmp_path.glob("*.*")
    )
    assert others == [first] * 4
    assert [(text.count("\n"), has_ended) for text, has_ended in first] == [(2, True)] * 3

    printed = CliRunner().invoke(app, ["predict", model, str(tmp_path / "bare.jsonl")]).stdout
    assert [row["answer"] for row in csv.DictReader(io.StringIO(printed))] == [a for a, _ in first]
    cut = predict(model, tmp_path / "bare.jsonl", max_tokens=2)
    assert {(each["answer"], each["finished"]) for each in cut} == {("team:", False)}


@pytest.mark.parametrize(
    ("row", "options", "problem"),
    [
        ({"foo": 1}, {}, "a.jsonl, line 2: it should have messages"),
        ({"prompt": "~" * 300}, {}, r"line 2: it has 3\d\d tokens, and the model takes 256"),
        ({"prompt": "<|im_end|>"}, {}, "line 2: its text holds"),
        ({"prompt": "a"}, {"keep": "id"}, "line 2: it has no id"),
        ({"prompt": "a"}, {"probabilities": True}, "has no classes"),
    ],
)
def test_a_bad_prompt_is_named(model, tmp_path, row, options, problem):
    with pytest.raises(BadInput, match=problem):
        predict(model, write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "id": 1}, row]), **options)


def test_mlflow_answers_as_predict(model, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.syspath_prepend(tmp_path)
    _add_flavour(shutil.copytree(model, tmp_path / "model"))
    found = mlflow.pyfunc.load_model(tmp_path / "model").predict(pd.DataFrame({"prompt": PROMPTS}))
    expected = predict(model, write_rows(tmp_path / "a.jsonl", PROMPTS))
    assert list(found["answer"]) == [each["answer"] for each in expected]
    assert "peft" in (tmp_path / "model/requirements.txt").read_text()


def test_a_deployed_model_outlives_its_folder(store, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "mine")
    job = job_from(
        {"name": "x", "data": {"source": "rows.jsonl"}, "model": {"name": f"hf:{folder}"}}
    )
    before = find_base_model(job)
    known, bundle = (before.name, before.size, before.tokenizer_version), store_bundle(job, store)
    shutil.rmtree(folder)
    after = stored_base_model(job, store, CodeBundle.load(store, bundle).files[str(folder)])
    assert (after.name, after.size, after.tokenizer_version) == known
