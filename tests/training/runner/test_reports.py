"""What a node writes to the store about itself, and the fence that stops a given-up attempt."""

import itertools

import pytest

from gpuflow.infra.attempts.launch import launch_for
from gpuflow.infra.targets.access import hand_over
from gpuflow.training.formats.events import json_line
from gpuflow.training.formats.reports import Heartbeat, ReportReader, ReportWriter
from gpuflow.training.runner.diagnosis import Failure
from gpuflow.training.runner.fence import FencedStorage

ATTEMPT = "runs/a/jobs/1"


def note(at, text=""):
    return json_line({"kind": "note", "time": at, "text": text})


def times(reader):
    return [event["time"] for event in reader.read_events()]


def test_ten_hours_of_progress_leave_few_files_and_every_event_is_read_once(store, monkeypatch):
    monkeypatch.setattr(store, "_durable", False)
    writer, reader, read = ReportWriter(store, ATTEMPT, "n"), ReportReader(store, ATTEMPT, "n"), []
    for first in range(0, 18_000, 50):
        writer.append(b"".join(note(first + at, "x" * 100) for at in range(50)))
        writer.store(Heartbeat(first))
        read += times(reader)
    assert read == list(range(18_000))
    assert len(store.sizes("runs")) <= 12


def test_a_page_that_is_seen_half_written_loses_nothing(store):
    writer, reader, read = ReportWriter(store, ATTEMPT, "n"), ReportReader(store, ATTEMPT, "n"), []
    writer.append(page := note(0) + note(1) + note(2))
    writer.store(Heartbeat(0, has_ended=True))
    (key,) = (f"runs/{name}" for name in store.sizes("runs") if "heartbeat" not in name)
    for length in (60, 0, 10, len(page)):
        store.write(key, page[:length])
        read += times(reader)
        assert reader.has_ended == (length == len(page))
    assert read == [0, 1, 2]


def test_a_node_that_is_started_again_appends_to_its_journal(store):
    first, second = (ReportWriter(store, ATTEMPT, "n") for _ in range(2))
    assert not first.continue_stored()
    first.append(note(1) + note(2)[:9])
    first.store(Heartbeat(0))
    assert second.continue_stored()
    second.append(note(3))
    second.store(Heartbeat(1))
    assert times(ReportReader(store, ATTEMPT, "n")) == [1, 3]


def test_an_attempt_that_was_given_up_writes_no_more(store):
    from support.runs import made_up_run

    run = made_up_run(store)
    first, second = (launch_for(run, number, "check", {"a": 0}) for number in (1, 2))
    hand_over(store, first, run.lease.confirm)
    fenced = FencedStorage(store, first.keys, itertools.count().__next__)
    fenced.write(key := "runs/other", b"kept")
    hand_over(store, second, run.lease.confirm)
    for change in (lambda: fenced.write(key, b"stale"), lambda: fenced.delete(key)):
        with pytest.raises(Failure, match="A later attempt"):
            change()
    assert fenced.read(key) == b"kept"
    run.lease.release()


@pytest.mark.parametrize("is_complete", [False, True])
@pytest.mark.parametrize("is_on_oci", [False, True])
def test_an_unfinished_model_is_left_to_nodes_that_can_delete_it(store, is_on_oci, is_complete):
    from support.runs import made_up_run

    run = made_up_run(store)
    launch = launch_for(run, 1, "check", {"a": 0})
    names = ["gpuflow.json", "weights"] if is_complete else ["weights"]
    for name in names:
        store.write(f"{launch.keys.model}/{name}", b"x")
    if is_on_oci:
        store.location = "oci://bucket@namespace/store"
    hand_over(store, launch, run.lease.confirm)
    assert store.children(launch.keys.model) == ([] if is_on_oci and not is_complete else names)
    run.lease.release()
