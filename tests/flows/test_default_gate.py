"""The gate with no settings, on models that the built-in trainer has really trained."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from gpuflow.cli.prediction import predict
from gpuflow.core import BadInput
from gpuflow.core.registry.versions import Versions
from gpuflow.core.report.page import render
from gpuflow.core.report.words import failed_checks, in_full, scores_line
from support.retraining import churn_rows, retrain, write_rows

pytestmark = pytest.mark.slow

DIGITS = "sklearn:digits"


def champion(store):
    found = Versions(store, "test").champion()
    return found and found.version


def test_a_model_that_has_learnt_nothing_does_not_replace_a_good_one(store):
    retrain(store, DIGITS)
    bad = retrain(store, DIGITS, train={"lr": 1e-9})
    worse, guessing = failed_checks(bad)
    assert (bad.status, champion(store)) == ("rejected", 1)
    assert "must be as high as the champion's 0.9" in worse
    assert "held-out samples that both have answered" in worse
    assert "no better than always saying" in guessing

    opted_out = {"compare": False, "baseline": False}
    retrain(store, DIGITS, train={"lr": 1e-9}, gate=opted_out)
    assert champion(store) == 3
    assert not Path(bad.model, "answers.json").exists()


def ten_points_below(accuracy, seed):
    """Turns right answers wrong, until the model is just 10 points less accurate than that."""

    def spoil(model):
        held_out = json.loads((model / "answers.json").read_text())
        labels, answers = (np.array(held_out[key], int) for key in ("labels", "answers"))
        right = np.random.default_rng(seed).permutation(np.flatnonzero(labels == answers))
        rows = right[int((accuracy - 0.1) * len(labels) + 1e-9) :]
        answers[rows] = (labels[rows] + 1) % (labels.max() + 1)
        (model / "answers.json").write_text(json.dumps(held_out | {"answers": answers.tolist()}))
        report = json.loads((model / "report.json").read_text())
        report["confusion"] = metrics.confusion_matrix(labels, answers).tolist()
        (model / "report.json").write_text(json.dumps(report))

    return spoil


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seeds", [2, pytest.param(20, marks=pytest.mark.long)])
@pytest.mark.parametrize("data", ["digits", "table"])
def test_an_equally_good_retrain_passes_and_one_ten_points_worse_does_not(
    store, tmp_path, data, seeds
):
    source = DIGITS if data == "digits" else write_rows(tmp_path / "t.csv", churn_rows(500))
    equal, worse = [], []
    for seed in range(seeds):
        name = {"name": f"job-{seed}"}
        first = retrain(store, source, train={"seed": seed}, **name)
        spoil = ten_points_below(first.metrics["accuracy"], seed)
        worse.append(retrain(store, source, train={"seed": 100 + seed}, spoil=spoil, **name).status)
        equal.append(retrain(store, source, train={"seed": 200 + seed}, **name).status)
    print(f"{data}: {equal.count('rejected')} of {seeds} equally good retrains were rejected")
    assert equal.count("rejected") <= 1
    assert worse == ["rejected"] * seeds


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_model_of_noise_is_no_first_champion(store, tmp_path, task):
    dice = np.random.default_rng(0)
    labels = dice.choice(["x", "y"], 1000, p=[0.9, 0.1])
    labels = labels if task == "classification" else dice.normal(size=1000).round(4)
    rows = [{"a": dice.normal(), "b": dice.normal(), "label": label} for label in labels]
    record = retrain(store, write_rows(tmp_path / "t.csv", rows), train={"task": task})
    trivial = "x" if task == "classification" else "the mean"
    assert (record.status, champion(store)) == ("rejected", None)
    assert f"it is no better than always saying {trivial}" in failed_checks(record)[0]


def test_a_worse_regression_is_rejected_and_an_equal_one_is_not(store, tmp_path):
    dice = np.random.default_rng(0)
    rows = [{"a": a, "label": 3 * a + dice.normal()} for a in dice.normal(size=500)]
    table, task = write_rows(tmp_path / "t.csv", rows), {"task": "regression"}
    changes = {}, {"lr": 1e-4}, {"seed": 1}
    first, weak, equal = (retrain(store, table, train=task | each) for each in changes)
    assert [first.status, weak.status, equal.status] == ["completed", "rejected", "completed"]
    assert "must be as low as the champion's" in failed_checks(weak)[0]


@pytest.mark.parametrize("cents_from", [0, 1000])
def test_a_column_in_another_unit_holds_the_model(store, tmp_path, cents_from):
    gate, rows = {"compare": "f1"}, churn_rows(1200, cents_from=cents_from)
    retrain(store, write_rows(tmp_path / "t.csv", churn_rows(1200)[:1000]), gate=gate)
    record = retrain(store, write_rows(tmp_path / "t.csv", rows), gate=gate)
    assert (record.status, record.verdict.held, champion(store)) == ("completed", "drift", 1)
    assert in_full(record).startswith("Held: test@2 waits for a person")
    assert "the column monthly_spend has changed its scale" in record.verdict.doubts[0]
    has_collapsed = any("the champion's f1 has gone from" in each for each in record.verdict.doubts)
    assert has_collapsed or cents_from
    assert [each.name for each in record.columns if each.has_drifted] == ["monthly_spend"]
    assert record.columns[0].champions in render(record)

    allowed = {"allow_drift": True, "compare": False, "baseline": False}
    assert retrain(store, tmp_path / "t.csv", gate=allowed).verdict.held is None
    assert champion(store) == 3


def test_a_champion_that_collapses_holds_the_model_though_no_column_has_changed(store, tmp_path):
    retrain(store, write_rows(tmp_path / "t.csv", rows := churn_rows(1000)))
    swapped = [row | {"label": "left" if row["label"] == "stayed" else "stayed"} for row in rows]
    record = retrain(store, write_rows(tmp_path / "t.csv", swapped), gate={"max_shrink": 1})
    assert (record.verdict.held, len(record.verdict.doubts), champion(store)) == ("drift", 1, 1)


def test_with_another_column_the_champions_recorded_score_counts(store, tmp_path):
    table = write_rows(tmp_path / "t.csv", churn_rows(1000))
    retrain(store, table)
    record = retrain(store, table, {"drop": "plan"})
    assert (champion(store), record.verdict.same_data) == (2, False)
    assert "two scores on different samples" in in_full(record)


def test_a_rare_class_has_its_own_scores_and_a_threshold(store, tmp_path):
    rows = churn_rows(4000)
    rows = [row for at, row in enumerate(rows) if row["label"] == "stayed" or at % 4 == 0]
    rows = [{"customer_id": f"00{at}", **row} for at, row in enumerate(rows)]
    write_rows(tmp_path / "t/train.csv", rows[:2400])
    test = write_rows(tmp_path / "t/test.csv", rows[2400:])
    record = retrain(store, tmp_path / "t", {"drop": "customer_id"}, ranks=3)
    assert "macro recall" in scores_line(record) and "For left alone" in scores_line(record)

    answers = predict("test", test, probabilities=True, threshold=0.1, keep="customer_id")
    chances = [each["probabilities"]["left"] for each in answers]
    has_left = [row["label"] == "left" for row in rows[2400:]]
    assert record.metrics["auc"] == pytest.approx(
        metrics.roc_auc_score(has_left, chances), abs=1e-4
    )
    precision = metrics.average_precision_score(has_left, chances)
    assert record.metrics["average_precision"] == pytest.approx(precision, abs=1e-4)
    assert [each["label"] == "left" for each in answers] == [each >= 0.1 for each in chances]
    assert [each["customer_id"] for each in answers] == [row["customer_id"] for row in rows[2400:]]
    with pytest.raises(BadInput, match="from 0 to 1"):
        predict("test", test, threshold=10)

    with pytest.warns(UserWarning, match=r"column monthly_spend: .* far larger"):
        predict("test", write_rows(tmp_path / "cents.csv", churn_rows(50, cents_from=0)))


def test_the_ranking_of_many_classes_is_scikit_learns(store, tmp_path):
    dice = np.random.default_rng(0)
    # Whole numbers, so that many samples tie.
    rows = [{"a": n % 3 + dice.integers(3), "label": "pqr"[n % 3]} for n in range(600)]
    write_rows(tmp_path / "t/train.csv", rows[:400])
    test = write_rows(tmp_path / "t/test.csv", rows[400:])
    record = retrain(store, tmp_path / "t", ranks=2)
    chances = [
        [*each["probabilities"].values()] for each in predict("test", test, probabilities=True)
    ]
    truth, chances = np.eye(3)[np.arange(400, 600) % 3], np.round(chances, 4)
    expected = (
        metrics.roc_auc_score(truth, chances),
        metrics.average_precision_score(truth, chances),
    )
    assert (record.metrics["auc"], record.metrics["average_precision"]) == pytest.approx(expected)


def test_a_model_reads_its_rows_alike_in_any_format_and_ignores_what_never_varied(store, tmp_path):
    import pandas

    dice = np.random.default_rng(0)
    frame = pandas.DataFrame({"member": dice.random(400) < 0.5, "size": dice.normal(size=400)})
    frame["day"] = pandas.Timestamp("2024-03-01") + pandas.to_timedelta(np.arange(400) % 90, "D")
    frame = frame.assign(site="north", rate=1.5, note=None)
    frame["label"] = np.where(frame["member"] ^ (frame["size"] > 1), "a", "b")
    frame.to_csv(table := tmp_path / "t.csv", index=False)
    model = retrain(store, table).model

    def answers(path):
        return [(each["label"], each["confidence"]) for each in predict(model, path)]

    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    frame.assign(member=frame["member"].astype(int)).to_csv(tmp_path / "numbers.csv")
    frame.assign(day=frame["day"] + pandas.Timedelta("12h")).to_csv(tmp_path / "noon.csv")
    frame.assign(site="south", rate=900, note=7).to_csv(tmp_path / "moved.csv")
    for name in ("t.parquet", "t.xlsx", "numbers.csv", "noon.csv"):
        assert answers(tmp_path / name) == answers(table), name
    with pytest.warns(UserWarning, match="never saw 'south'"):
        assert answers(tmp_path / "moved.csv") == answers(table)
