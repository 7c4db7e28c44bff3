"""Curves from the files that the libraries themselves write."""

import json

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from gpuflow.training.formats.curves import MOST_CURVES, MOST_POINTS, continued, thinned
from gpuflow.training.formats.events import JournalTail
from gpuflow.training.runner.curves import METRICS_FILE, CurveWatcher


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def watch(tmp_path, work):
    """Starts to watch. Its result gives the points that are new, and keeps what was said."""

    def start():
        watcher, journal = CurveWatcher(tmp_path, [work]), JournalTail(tmp_path)

        def look():
            watcher.look()
            events = journal.new_events()
            look.notes += [each["text"] for each in events if each["kind"] == "note"]
            return next((each["curves"] for each in events if each["kind"] == "curves"), {})

        look.notes = []
        return look

    return start


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


def test_tensorboards_scalars_are_read_as_they_come_and_all_else_is_passed_over(watch, work):
    look = watch()
    with SummaryWriter(work / "runs/today") as writer:
        writer.add_scalar("loss", 0.4, 0)
        writer.add_image("picture", torch.rand(3, 900, 900), 1)
        writer.add_histogram("weights", torch.rand(9), 1)
        writer.add_text("words", "some", 1)
        writer.add_scalar("loss", 0.25, 2**40, new_style=True)
        writer.flush()
        assert look() == {"loss": [[0, 0.4], [2**40, 0.25]]}
        writer.add_scalar("größe/x", -1 / 3, 7, new_style=True, double_precision=True)
    assert (look(), look(), look.notes) == ({"größe/x": [[7, -1 / 3]]}, {}, [])


def test_a_record_that_is_half_written_waits_for_its_rest(watch, work, tmp_path):
    with SummaryWriter(tmp_path / "whole") as writer:
        for step in range(3):
            writer.add_scalar("loss", step, step)
    (whole,), look, points = (tmp_path / "whole").iterdir(), watch(), []
    for byte in whole.read_bytes():
        append(work / whole.name, bytes([byte]))
        points += look().get("loss", [])
    assert (points, look.notes) == ([[0, 0], [1, 1], [2, 2]], [])


def test_keras_folders_keep_the_same_tag_apart(watch, work):
    look = watch()
    for value, part in enumerate(("train", "validation", "workertemp_1/test")):
        with SummaryWriter(work / "logs" / part) as writer:
            writer.add_scalar("epoch_loss", value, 0)
    assert look() == {"train/epoch_loss": [[0, 0]], "validation/epoch_loss": [[0, 1]]}


def test_each_of_the_trainers_saves_adds_only_its_new_steps(watch, work):
    look, history = watch(), [{"loss": 2.0, "epoch": 0.5, "step": 10}]

    def save(step, text=None):
        (folder := work / f"checkpoint-{step}").mkdir(exist_ok=True)
        (folder / "trainer_state.json").write_text(text or json.dumps({"log_history": history}))
        return look()

    assert save(10) == {"loss": [[10, 2]]}
    history += [{"loss": 1.0, "step": 20}, {"eval_loss": 1.5, "step": 20}]
    history += [{"train_runtime": 3.0, "train_loss": 1.5, "step": 20}]
    assert save(20, '{"log_history": [') == {}
    assert (save(20), look.notes) == ({"loss": [[20, 1]], "eval_loss": [[20, 1.5]]}, [])


def test_lightnings_table_may_be_written_anew_with_more_columns(watch, work):
    look, table = watch(), work / "metrics.csv"
    table.write_text("epoch,step,train_loss\r\n0,9,2.5\r\n0,19,1")
    assert look() == {"train_loss": [[9, 2.5]]}
    table.write_text("accuracy,epoch,step,train_loss\r\n,0,9,2.5\r\n,0,19,1.5\r\n0.5,0,22,\r\n")
    assert look() == {"train_loss": [[19, 1.5]], "accuracy": [[22, 0.5]]}


def test_what_came_with_the_code_or_from_an_earlier_attempt_is_no_curve(watch, work):
    (work / "metrics.csv").write_text("step,loss\n500,9\n")
    (work / "trainer_state.json").write_text('{"log_history": [{"step": 900, "loss": 9}]}')
    look = watch()
    append(work / "metrics.csv", b"1,2\n")
    assert look() == {"loss": [[1, 2]]}


def test_lines_that_cannot_be_used_are_named_once_and_cost_no_other(watch, tmp_path):
    look = watch()
    lines = [
        b'{"step": 1, "loss": 3, "phase": "train", "best": true}',
        *(b"loss 2", b"[1]", b'{"step": "x", "loss": 1}', b"\xff", b""),
        *(b'{"step": 2, "loss": NaN}', b'{"step": 3, "loss": NaN}'),
        *(b'{"loss": 0.5}', b'{"step": 10.0, "loss": 0.25}\r', b'{"step": 11, "lo'),
    ]
    append(tmp_path / METRICS_FILE, b"\n".join(lines))
    assert look() == {"loss": [[1, 3], [2, 0.5], [10, 0.25]]}
    assert [note.split(" is ")[0] for note in look.notes] == [
        "A line of $GPUFLOW_METRICS_FILE",
        "loss",
    ]


def test_the_number_of_curves_is_bounded_and_the_log_says_so(watch, tmp_path):
    look, row = watch(), {f"layer{number}": 1 for number in range(MOST_CURVES + 9)}
    append(tmp_path / METRICS_FILE, json.dumps(row).encode() + b"\n")
    assert list(look()) == list(row)[:MOST_CURVES]
    assert look.notes == [f"Only 50 curves are kept. layer{MOST_CURVES} is the first left out"]


def test_a_long_curve_stays_small_keeps_its_shape_and_ends_at_its_last_point():
    points, grown = [(step, step / 10) for step in range(100_000)], []
    for start in range(0, len(points), 77):
        grown = continued(grown, points[start : start + 77])
    for curve in (thinned(points), grown):
        assert MOST_POINTS / 5 < len(curve) <= MOST_POINTS
        assert (curve[0][0] < 1000, curve[-1]) == (True, points[-1])
        assert all(abs(step / 10 - value) < 100 for step, value in curve)


def test_steps_that_are_taken_again_replace_the_old_ones():
    assert continued([(1, 5), (2, 4), (3, 3)], [(2, 1)]) == [(1, 5), (2, 1)]
