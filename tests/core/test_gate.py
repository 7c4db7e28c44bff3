from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuflow.core.registry.comparison import ChampionScores
from gpuflow.core.registry.gate import pass_through_gate
from gpuflow.core.registry.judging import CannotScore
from gpuflow.core.registry.versions import Versions
from gpuflow.core.report.words import basis, failed_checks
from support.runs import made_up_run

SCRIPT = {"train": {"command": "true"}}
BY_F1 = {"gate": {"compare": "f1"}}


def never(champion):
    raise AssertionError(f"Version {champion.version} was scored again")


def judged(store, metrics, sections=None, data="1", scorer=never):
    run = made_up_run(store, sections, metrics=metrics, data_version=data)
    run.record.verdict = pass_through_gate(run, scorer)
    run.lease.release()
    return run.record


def champion(store):
    return Versions(store, "test").champion().version


@pytest.mark.parametrize(
    ("gate", "failure"),
    [
        ({}, "auc is 0.8, and must be as high as the champion's 0.9, within 0.02"),
        ({"compare": False}, None),
        ({"compare": "loss"}, "as low as the champion's 0.1"),
        ({"min": {"auc": 0.8}, "max": {"loss": 0.3}}, None),
        ({"min": {"auc": 0.81}}, "auc is 0.8, and must be at least 0.81"),
        ({"max": {"loss": 0.29}}, "loss is 0.3, and must be at most 0.29"),
        ({"max": {"absent": 1}}, "absent was not reported"),
        ({"compare": "auc"}, "as high as the champion's 0.9"),
        ({"compare": {"metric": "auc", "tolerance": 0.1}}, None),
        ({"compare": {"metric": "loss", "better": "lower"}}, "as low as the champion's 0.1"),
        ({"compare": {"metric": "loss", "better": "lower", "tolerance": 0.2}}, None),
        ({"compare": {"metric": "new", "better": "higher"}}, "the champion has no new"),
        ({"compare": "bleu"}, "bleu was not reported"),
    ],
)
def test_a_scripts_model_is_judged_by_recorded_metrics(store, gate, failure):
    judged(store, {"auc": 0.9, "loss": 0.1}, SCRIPT)
    gate = {"compare": False} | gate if gate else gate
    record = judged(store, {"auc": 0.8, "loss": 0.3, "new": 1}, {**SCRIPT, "gate": gate}, data="2")
    assert (record.version, champion(store)) == (2, 1 if failure else 2)
    assert [failure in text for text in failed_checks(record)] == [True] * bool(failure)
    assert "that its own run recorded" in basis(record.verdict)


def test_the_champion_is_scored_again_only_on_other_data(store):
    judged(store, {"f1": 0.9})
    assert not judged(store, {"f1": 0.8}, BY_F1).verdict.passed
    verdict = judged(store, {"f1": 0.8}, BY_F1, "2", lambda _: ChampionScores({"f1": 0.7})).verdict
    assert (verdict.passed, verdict.champion_metrics, verdict.same_data) == (
        True,
        {"f1": 0.7},
        True,
    )


def test_a_champion_that_cannot_be_scored_stays(store):
    def unfit(_):
        raise CannotScore("its column age is gone")

    judged(store, {"f1": 0.1})
    assert "column age is gone" in failed_checks(judged(store, {"f1": 1}, BY_F1, "2", unfit))[0]
    assert champion(store) == 1


@pytest.mark.parametrize(("before", "meanwhile"), [(0.7, 0.9), (0.9, 0.7)])
def test_a_model_is_judged_again_if_the_champion_changes_meanwhile(any_store, before, meanwhile):
    def scorer(version):
        if version.version == 1:
            judged(any_store, {"f1": 0})
        return ChampionScores({"f1": before if version.version == 1 else meanwhile})

    judged(any_store, {"f1": 0})
    verdict = judged(any_store, {"f1": 0.8}, BY_F1, "2", scorer).verdict
    assert (verdict.champion, verdict.passed) == (3, meanwhile < 0.8)
    assert champion(any_store) == (2 if verdict.passed else 3)


def test_of_many_runs_at_once_each_gets_a_version_and_the_best_is_champion(store):
    with ThreadPoolExecutor(8) as pool:
        records = list(pool.map(lambda n: judged(store, {"f1": n / 8}, BY_F1), range(8)))
    assert sorted(record.version for record in records) == [*range(1, 9)]
    assert champion(store) == records[-1].version


def test_a_repeat_makes_no_second_version_and_does_not_undo_a_roll_back(store):
    judged(store, {"f1": 0.1})
    run, versions = (
        made_up_run(store, metrics={"f1": 0.5}, data_version="1"),
        Versions(store, "test"),
    )
    first = pass_through_gate(run, never)
    assert versions.promote(1, versions.last_promotion(), "hand")
    assert pass_through_gate(run, never) == first
    assert (len(versions.all()), champion(store)) == (2, 1)
    run.lease.release()
