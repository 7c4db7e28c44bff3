import pytest

from gpuflow.core import BadInput
from gpuflow.core.registry.gate import pass_through_gate, status_after
from gpuflow.core.registry.unchanged import earlier_run
from gpuflow.core.registry.versions import Versions
from gpuflow.core.report.words import failed_checks, in_full
from gpuflow.core.result import ClassScores
from gpuflow.core.run.record import DataSummary
from gpuflow.training.formats.shards import Dataset, Shard
from support.runs import made_up_record, made_up_run

SIX = dict.fromkeys("abcdef", 100)
SCRIPT = {"train": {"command": "true"}}


def judged(store, sections=None, files=(), **fields):
    run = made_up_run(store, sections, **fields)
    for name in files:
        store.write(run.key(f"model/{name}"), b"x")
    run.record.verdict = verdict = pass_through_gate(run, None)
    run.conclude(status_after(run, verdict))
    run.save()
    run.lease.release()
    return run.record


def trained(store, classes, gate=None, recalls=None):
    scores = [(name, *(recalls or {}).get(name, (1, 25))) for name in classes]
    per_class = [ClassScores(name=n, precision=r, recall=r, f1=r, samples=s) for n, r, s in scores]
    samples = {"train": sum(classes.values()), "test": sum(classes.values()) // 4}
    data = DataSummary(source="data", samples=samples, classes=classes)
    return judged(store, {"gate": gate}, data=data, per_class=per_class, metrics={"f1": 1})


@pytest.mark.parametrize(
    ("classes", "gate", "failure"),
    [
        (dict.fromkeys("abcde", 100), None, "the champion knows f,"),
        (SIX | {"f": 0}, None, "the champion knows f,"),
        (dict.fromkeys("abcdeF", 100), None, "the champion knows f,"),
        (dict.fromkeys("abcde", 100), {"allow_lost_classes": True}, None),
        (SIX | {"g": 100}, None, None),
        (dict.fromkeys(SIX, 70), None, None),
        (dict.fromkeys(SIX, 68), None, "has 510 samples, and the champion's had 750"),
        (dict.fromkeys(SIX, 68), {"max_shrink": 0.4}, None),
        (SIX | {"f": 3}, None, "f (from 100 to 3)"),
        (dict.fromkeys(SIX, 1), {"max_shrink": 1}, None),
    ],
)
def test_data_that_has_lost_a_class_or_shrunk_is_rejected(store, classes, gate, failure):
    trained(store, SIX)
    record = trained(store, classes, gate)
    assert [failure in text for text in failed_checks(record)] == [True] * bool(failure)
    assert Versions(store, "test").champion().version == (1 if failure else 2)


def test_a_champion_of_the_first_release_is_known_by_its_manifest(store):
    old = judged(store, metrics={"f1": 1})
    dataset = Dataset("images", "data", "", [*SIX], [Shard("a", 1, 600, 0)], [])
    store.write(f"runs/{old.run_id}/data.json", dataset.dump())
    assert len(failed_checks(trained(store, dict.fromkeys("abc", 100)))) == 2


def test_a_scripts_data_is_judged_by_its_size(store):
    def run(files, size):
        data = DataSummary(source="data", samples={"train": files}, bytes=size)
        return judged(store, SCRIPT, ["model.pt"], data=data).status

    assert [run(50, 1000), run(1, 900), run(1, 100)] == ["completed", "completed", "rejected"]


@pytest.mark.parametrize(
    ("floors", "failure"),
    [
        (None, None),
        ({"recall": 0.5}, "it is less for new (0)"),
        ({"recall": {"a": 0.9}}, None),
        ({"f1": {"new": 0.1}}, "the f1 of new is 0"),
    ],
)
def test_a_class_with_one_sample_is_named_and_a_floor_can_reject_it(store, floors, failure):
    record = trained(store, SIX | {"new": 4}, {"per_class": floors}, {"new": (0, 1)})
    assert (
        "too few samples are held out to trust the scores of new (1 sample, recall 0)"
        in in_full(record)
    )
    assert [failure in text for text in failed_checks(record)] == [True] * bool(failure)
    assert not trained(store, SIX | {"new": 4}).verdict.warnings


@pytest.mark.parametrize(
    "files",
    [[], ["train.log"], ["lightning_logs/version_0/hparams.yaml", "a.tfevents.1", "loss.png"]],
)
@pytest.mark.parametrize("metrics", [{}, {"f1": 1}])
def test_a_run_with_no_weights_completes_and_the_champion_stays(store, files, metrics):
    judged(store, SCRIPT, ["model.txt"])
    record = judged(store, SCRIPT, files, metrics=metrics)
    assert (record.status, record.version, len(Versions(store, "test").all())) == (
        "completed",
        None,
        1,
    )
    assert in_full(record).startswith("No model: nothing can become the champion. Version 1 stays")


def test_a_job_that_has_only_ever_had_scores_is_still_judged_by_them(store):
    gated = SCRIPT | {"gate": {"compare": "f1"}}
    records = [judged(store, gated, ["metrics.json"], metrics={"f1": f1}) for f1 in (0.5, 0.6, 0.4)]
    assert [each.status for each in records] == ["completed", "completed", "rejected"]
    assert "holds scores, and no weights" in in_full(records[0])
    assert judged(store, gated).status == "rejected"


def test_a_run_with_no_model_is_not_repeated_either(store):
    record = judged(store, SCRIPT, fingerprint="abc")
    assert [earlier_run(store, "test", each) for each in ("abc", "abd")] == [record.run_id, None]


def test_an_error_is_better_when_it_is_lower():
    regression = {"train": {"task": "regression"}}
    record = made_up_record(regression | {"gate": {"compare": "rmse", "max": {"mae": 40}}})
    assert record.job["gate"]["compare"]["better"] == "lower"
    with pytest.raises(BadInput, match="reports mae, rmse, r2, and no f1"):
        made_up_record(regression | {"gate": {"compare": "f1"}})
