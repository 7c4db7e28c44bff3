import pytest

from gpuflow.core.job.schema import job_from
from gpuflow.core.registry.unchanged import fingerprint


def of(overrides=None, folder="/a", data="1", weights=None, code=b"code"):
    document = {"name": "a", "data": {"source": f"{folder}/data"}}
    document["train"] = {"script": f"{folder}/train.py"}
    return fingerprint(job_from(document, overrides), data, weights, [code])


@pytest.mark.parametrize(
    "change",
    [
        {"data": "2"},
        {"code": b"new"},
        {"weights": "key"},
        {"overrides": {"train.args": "--lr 1"}},
        {"overrides": {"target.nodes": 2}},
        {"overrides": {"gate.min.auc": 0.5}},
    ],
)
def test_data_code_and_settings_count(change):
    assert of(**change) != of()


def test_the_checkout_the_limits_and_who_is_told_do_not():
    quiet = {"limits.retries": 9, "schedule": "0 0 * * *", "notify": "a/b", "retention.runs": 1}
    assert of(quiet, folder="/b") == of()


def test_data_that_gpuflow_does_not_see_has_none():
    assert of(data=None) is None
