import numpy as np
import pytest
from sklearn import metrics

from gpuflow.core import GpuflowError
from gpuflow.core.run.scores import parse_metrics, score


@pytest.mark.parametrize("seed", range(5))
def test_scores_match_scikit_learns_on_the_samples_themselves(seed):
    dice = np.random.default_rng(seed)
    # Class 4 is never predicted, 5 is never true, and 6 does not occur.
    true, predicted = dice.integers(0, 5, 200), dice.choice([0, 1, 2, 3, 5], 200)
    confusion = metrics.confusion_matrix(true, predicted, labels=range(7))
    overall, per_class = score({"confusion": confusion.tolist()}, list("abcdefg"))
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


def test_a_score_that_is_no_finite_number_is_named_and_fails_only_a_gate_that_needs_it(said):
    from gpuflow.core.job.retraining import Gate
    from gpuflow.core.registry.checks import bound_checks

    text = '{"f1": 0.9, "n": 3, "auc": NaN, "val": {"loss": -Infinity}, "huge": 1%s}' % ("0" * 400)
    metrics = parse_metrics(text.encode(), "metrics.json")
    assert metrics == {"f1": 0.9, "n": 3}
    assert all(map(said.has, ("nan for auc", "-inf for val.loss", "inf for huge")))
    checks = bound_checks(Gate(min={"f1": 0.5, "auc": 0.5}), metrics)
    assert [check.passed for check in checks] == [True, False]
