"""The gate and the report, for language models that have really been trained."""

import html
import json
from pathlib import Path

import pytest

from gpuflow.core.report.page import render
from gpuflow.core.report.words import failed_checks
from support.language import tickets, tiny_model, tiny_tokenizer, write_rows
from support.retraining import retrain

pytestmark = pytest.mark.slow

ROWS = tickets(120)


@pytest.fixture
def tune(store, base, tmp_path):
    def tune(model=base, rows=ROWS, gate=None, **train):
        name = f"{len(json.dumps(rows))}.jsonl"
        source = (
            tmp_path / name if (tmp_path / name).exists() else write_rows(tmp_path / name, rows)
        )
        train = {"lr": 0.01, "epochs": 8, "lora": False} | train
        return retrain(store, source, train=train, model={"name": f"hf:{model}"}, gate=gate)

    return tune


def totals(record):
    return json.loads(Path(record.model, "report.json").read_text())


@pytest.mark.models
def test_models_whose_tokenizers_differ_are_compared_on_the_same_text(tune, tmp_path):
    first = tune(lora=True, epochs=12)
    assert first.verdict.passed and Path(first.model, "base/model.safetensors").exists()
    # It spells words out, so its loss per token is lower although it knows the text less well.
    letters = tiny_model(tmp_path / "letters", tokenizer=tiny_tokenizer(size=256))
    second = tune(letters, epochs=2)
    assert second.metrics["loss"] < first.metrics["loss"]
    champion, tokens = second.verdict.champion_metrics, totals(second)["tokens"]
    assert champion["loss"] == pytest.approx(totals(first)["loss_sum"] / tokens)
    assert "token_accuracy" not in champion and second.verdict.same_data
    assert any("as low as the champion's" in text for text in failed_checks(second))

    assert [each.champion for each in second.exchanges] == [each.own for each in first.exchanges]
    page, shown = html.unescape(render(second)), second.exchanges[0]
    assert "<th>Untuned base</th><th>Champion</th><th>This run</th>" in page
    assert all(each.answer in page for each in (shown.own, shown.base, shown.champion))
    assert shown.prompt not in Path(second.model, "report.json").read_text()


def test_a_model_that_does_not_end_its_answers_is_rejected_though_its_loss_is_good(tune):
    rows = [{"prompt": f"<b>Order {at}", "completion": "team " * 20 + "team"} for at in range(60)]
    record = tune(rows=rows, epochs=1)
    assert record.metrics["loss"] < record.base_metrics["loss"] / 3
    fault = "the model does not end its answers: finished is 0, and must be at least 0.5"
    assert failed_checks(record) == [fault]
    assert "<b>Order" not in render(record) and "did not end" in render(record)


def test_a_first_model_that_is_no_better_than_its_base_is_rejected(tune):
    record = tune(rows=ROWS[:40], lr=1e-12, epochs=1, gate={"min": {"finished": 0}})
    (failure,) = failed_checks(record)
    assert failure.startswith("it is no better than the untuned base")


@pytest.mark.models
def test_an_equal_retrain_passes_and_one_on_broken_answers_is_held(tune):
    tune()
    assert tune(seed=1).verdict.passed
    broken = [{"prompt": row["messages"][0]["content"], "completion": "null"} for row in ROWS]
    verdict = tune(rows=broken, epochs=2).verdict
    assert verdict.held == "drift" and "may be broken" in verdict.doubts[0]


@pytest.mark.models
def test_a_champion_with_another_base_that_cannot_read_the_rows_is_not_replaced(tune, tmp_path):
    plain = tiny_model(tmp_path / "plain", tokenizer=tiny_tokenizer(None))
    texts = [{"text": row["messages"][0]["content"]} for row in ROWS]
    first = tune(plain, texts, epochs=1)
    assert first.verdict.passed and "finished" not in first.metrics
    verdict = tune().verdict
    assert verdict.held == "incomparable" and "it has no chat template" in verdict.warnings[-1]
