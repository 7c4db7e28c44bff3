import pytest

from gpuflow.cli.models import find_version
from gpuflow.cli.predict import predict
from gpuflow.core import BadInput
from gpuflow.core.registry.gate import pass_through_gate
from support.runs import made_up_run


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("tset@1", "No job named tset has a model.*Did you mean test"),
        ("../runs@1", "No job named"),
        ("test@2", "test has no version 2"),
        ("test@latest", "a version is a number"),
        ("test", "test has no champion"),
        ("test@1", "The model of test@1 is gone"),
    ],
)
def test_a_reference_that_leads_to_no_model_is_refused(store, reference, cause):
    run = made_up_run(store, {"gate": {"min": {"f1": 1}}}, metrics={"f1": 0})
    pass_through_gate(run, None)
    run.lease.release()
    with pytest.raises(BadInput, match=cause):
        find_version(store, reference)


def test_predict_names_the_argument_that_is_no_model(store):
    with pytest.raises(BadInput, match=r"^MODEL: absent is neither a folder nor a job or run"):
        predict("absent", ["input.csv"])
