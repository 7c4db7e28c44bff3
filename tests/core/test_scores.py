import numpy as np
import pytest
from sklearn import metrics

from gpuflow.core import GpuflowError
from gpuflow.core.run.scores import parse_metrics, score
from gpuflow.training.tasks.classification import Classification


@pytest.mark.parametrize("seed", range(5))
def test_scores_match_scikit_learns_on_the_samples_themselves(seed):
    dice = np.random.default_rng(seed)
    # Class 4 is never predicted, 5 is never true, and 6 does not occur.
    true, predicted = dice.integers(0, 5, 200), dice.choice([0, 1, 2, 3, 5], 200)
    confusion = metrics.confusion_matrix(true, predicted, labels=range(7))
    overall, per_class = score(Classification(), {"confusion": confusion.tolist()}, list("abcdefg"))
    assert overall["accuracy"] == pytest.approx(metrics.accuracy_score(true, predicted))
    for name in ("precision", "recall", "f1"):
        measure = getattr(metrics, f"{name}_score")
        macro = measure(true, predicted, average="macro", zero_division=0)
        each = measure(true, predicted, average=None, labels=range(7), zero_division=0)
        assert overall[name] == pytest.approx(macro, abs=1e-9)
        assert [getattr(scores, name) for scores in per_class] == pytest.approx(each)
    assert [scores.samples for scores in per_class] == confusion.sum(axis=1).tolist()


@pytest.mark.parametrize("text", ["", "[1]", '{"a": "b"}'])
def test_unusable_metrics_are_refused(text):
    with pytest.raises(GpuflowError, match=r"metrics\.json"):
        parse_metrics(text.encode(), "metrics.json")


@pytest.mark.parametrize(
    ("text", "metrics", "named"),
    [
        ('[{"test_acc": 0.9}]', {"test_acc": 0.9}, None),
        ('[{"a/0": 1}, {"a/1": 2}]', {"a/0": 1, "a/1": 2}, None),
        ('[{"loss": 3}, {"loss": 2}]', {"loss": 2}, "the last is taken"),
        ('{"auc": "0.93", "acc": "85%", "f1": [0.5]}', {"auc": 0.93, "acc": 0.85, "f1": 0.5}, None),
        ('{"f1": 1, "auc": "n/a", "ok": true}', {"f1": 1}, "no number for auc, ok"),
    ],
)
def test_scores_are_read_as_programs_write_them_or_else_named(said, text, metrics, named):
    assert parse_metrics(text.encode(), "metrics.json") == metrics
    assert [named in line for line in said] == [True] * bool(named)
