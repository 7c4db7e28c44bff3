"""Runs, promotions, pins and retention, in any order and at once."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest

from gpuflow.cli.models import models, promote
from gpuflow.cli.predict import predict
from gpuflow.core.registry.gate import pass_through_gate, status_after
from gpuflow.core.registry.retention import apply_retention
from gpuflow.core.registry.versions import Versions
from gpuflow.core.report.words import headline
from support.runs import made_up_run, write_model


@pytest.fixture(autouse=True)
def no_events(monkeypatch):
    monkeypatch.setattr("gpuflow.cli.models._emit_promoted", lambda *_: None)


def finish_run(store, f1, name="test", is_empty=False, **gate):
    """Its model answers with its run's id."""
    sections = {"name": name, "gate": {"min": {"f1": 0.2}, **gate}}
    sections |= {"train": {"command": "true"}} if is_empty else {}
    run = made_up_run(store, sections, metrics={} if is_empty else {"f1": f1}, torn_down=True)
    store.write(run.key("checkpoints/1/rank-0.pt"), b"x")
    if not is_empty:
        write_model(Path(store.url(run.key("model"))), [run.id, "other"])
    run.record.verdict = verdict = pass_through_gate(run, None)
    run.conclude(status_after(run, verdict))
    run.save()
    run.lease.release()
    return run.record


def printed(capsys, command, *arguments):
    capsys.readouterr()
    command(*arguments, as_json=True)
    return json.loads(capsys.readouterr().out)


def test_a_model_can_wait_for_approval(store, capsys):
    record = finish_run(store, 0.9, approve=True)
    assert (record.status, Versions(store, "test").champion()) == ("completed", None)
    assert headline(record).startswith("Held: test@1 has passed, but it awaits approval")
    assert printed(capsys, models, "test")["versions"][0]["standing"] == "held"
    promote("test@1", why="Checked the mistakes")
    assert not capsys.readouterr().err
    (entry,) = printed(capsys, models, "test")["promotions"]
    assert (entry["by"], entry["why"]) == ("hand", "Checked the mistakes") and "@" in entry["who"]


def test_a_pin_keeps_a_rollback_until_the_next_promote(store, capsys):
    finish_run(store, 0.9), finish_run(store, 0.9)
    promote("test@1", pin=True)
    assert "but version 1 is pinned" in headline(finish_run(store, 1))
    promote("test@1")
    assert headline(finish_run(store, 1)).startswith("Promoted: test@4")
    capsys.readouterr()
    models("test")
    history = capsys.readouterr().out.split("\n\n")[1].splitlines()[1:]
    reasons = ["f1 is 1, and must be at least 0.2", "unpinned", "a rollback from 2", "0.9", "0.9"]
    assert all(why in line for why, line in zip(reasons, history, strict=True))
    assert history[2].startswith("to 1, pinned")


def test_promoting_a_rejected_version_warns(store, capsys):
    finish_run(store, 0.1)
    promote("test@1")
    assert "the gate has rejected test@1\n  f1 is 0.1, and must be" in capsys.readouterr().err


def test_with_no_name_all_jobs_are_listed(store, capsys):
    assert printed(capsys, models) == {"models": []}
    finish_run(store, 0.9, "b"), finish_run(store, 0.1, "b"), finish_run(store, 0.1, "a")
    listed = [(e["name"], e["champion"], e["versions"]) for e in printed(capsys, models)["models"]]
    assert listed == [("a", None, 1), ("b", 1, 2)]
    models()
    assert "b@1" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(6))
def test_the_champion_always_predicts_and_the_history_is_whole(store, tmp_path, capsys, seed):
    dice, versions = random.Random(seed), Versions(store, "test")
    (table := tmp_path / "new.csv").write_text("x\n1\n")
    records, history = [finish_run(store, 0.5)], []

    def run(**options):
        records.append(finish_run(store, **options))

    def draw():
        known = f"test@{dice.randint(1, versions.newest_number())}"
        steps = [
            *[partial(run, f1=dice.random(), compare="f1")] * 3,
            partial(run, f1=dice.random(), approve=dice.random() < 0.5),
            partial(run, f1=0, is_empty=True),
            *[partial(promote, known, pin=dice.random() < 0.3)] * 2,
            partial(apply_retention, store, "test", dice.randint(1, 2)),
        ]
        return dice.choice(steps)

    with ThreadPoolExecutor(4) as pool:
        for _ in range(12):
            for step in [pool.submit(each) for each in [draw() for _ in range(dice.randint(1, 4))]]:
                step.result()
            (answer,) = printed(capsys, predict, "test", [str(table)])["predictions"]
            assert answer["label"] == (champion := versions.champion()).run_id
            made = {each.version: each for each in records if each.version}
            assert {v.version: v.run_id for v in versions.all()} == {
                n: r.run_id for n, r in made.items()
            }
            assert sorted(made) == [*range(1, sum(bool(each.metrics) for each in records) + 1)]
            before, history = history, versions.promotions()
            assert history[: len(before)] == before
            assert [each.number for each in history] == [*range(1, len(history) + 1)]
            assert printed(capsys, models, "test")["champion"] == champion.version
            for last, entry in pairwise(history):
                verdict = made[entry.version].verdict
                assert entry.who and entry.why
                assert entry.by == "hand" or (
                    verdict.passed and not verdict.held and not last.pinned
                )
                assert entry.by == "hand" or verdict.champion in (last.version, None)
            promoted = {each.version for each in history}
            for number, record in made.items():
                assert number in promoted or record.verdict.held or not record.verdict.passed
                versions.require_model(versions.get(number))
