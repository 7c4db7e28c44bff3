"""A script that is killed goes on from the best save that it can use."""

import json
import textwrap
from pathlib import Path

import pytest

from gpuflow.core import GpuflowError
from gpuflow.core.job.schema import job_from
from gpuflow.core.report.page import render
from gpuflow.core.run.record import load_record
from gpuflow.flows import train
from gpuflow.flows.training import resume

pytestmark = pytest.mark.slow

HELPERS = """
import json, os, pathlib, signal, sys, time
saves, output = (pathlib.Path(os.environ[f"GPUFLOW_{n}_DIR"]) for n in ("CHECKPOINT", "OUTPUT"))
outside, node = pathlib.Path(os.environ["OUTSIDE"]), os.environ["GPUFLOW_NODE_RANK"]
with (outside / f"starts-{node}").open("a") as file:
    start = file.tell()
    file.write("x")

def until_stored(number):
    while not list(outside.glob(f"home/store/runs/*/checkpoints/{number:06d}/manifest.json")):
        time.sleep(0.05)

def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def run(in_process, tmp_path):
    def run(script, nodes=1, **train_fields):
        (tmp_path / "work").mkdir()
        (tmp_path / "work/t.py").write_text(HELPERS + textwrap.dedent(script))
        document = {
            "name": "test",
            "target": {"nodes": nodes},
            "train": {"command": ["python", "t.py"], **train_fields},
            "environment": {"env": {"OUTSIDE": str(tmp_path)}},
        }
        return train(job_from(document, folder=tmp_path / "work"))

    return run


def stored_numbers(result):
    manifests = Path(result.model).parent.glob("checkpoints/*/manifest.json")
    return sorted(int(each.parent.name) for each in manifests)


HALF_SAVES = """
    folders = sorted(saves.glob("checkpoint-*"))
    first = json.loads((folders[-1] / "trainer_state.json").read_text()) if folders else 0
    assert not folders or (folders[-1] / "model.bin").read_text() == "weights"
    time.sleep(0.5)
    for step in range(first + 1, 5):
        (folder := saves / f"checkpoint-{step}").mkdir()
        (folder / "model.bin").write_text("weights")
        (folder / "trainer_state.json").write_text("{}" if (start, step) == (0, 2) else str(step))
        if (start, step, TORN) == (0, 1, 1):
            (folder / "trainer_state.json").unlink()
        until_stored(step + TORN * bool(start) - first)
        if (start, step) == (0, TORN):
            die()
    (output / "metrics.json").write_text(json.dumps({"first": first}))
"""


@pytest.mark.parametrize("torn", [1, 2])
def test_a_save_that_cannot_be_resumed_from_gives_way_and_is_kept(run, said, torn):
    result = run(HALF_SAVES.replace("TORN", str(torn)))
    assert (result.metrics, result.restarts) == ({"first": torn - 1}, 2)
    assert said.has(f"Training could not go on from checkpoint {torn}, which stays in the store")
    assert said.has("training starts afresh") is (torn == 1)
    assert stored_numbers(result) == [torn, 4, 5]


def test_a_fault_that_is_not_the_saves_leaves_them_for_the_resume(run, tmp_path, said):
    script = """
        (saves / "args.json").write_text(str(start))
        if start == 0:
            (saves / "w.pt").write_text("trained for days")
            until_stored(1)
            die()
        time.sleep(1)
        assert (outside / "mended").exists(), "the tracking server is down"
        (output / "w.bin").write_text((saves / "w.pt").read_text())
    """
    with pytest.raises(GpuflowError, match="tracking server is down") as failure:
        run(script)
    (tmp_path / "mended").touch()
    assert (
        Path(resume(failure.value.result.run_id).model, "w.bin").read_text() == "trained for days"
    )


def test_the_newest_file_is_still_the_newest_and_the_restart_is_counted(run, store):
    script = """
        if start == 0:
            for step in (8, 9, 10):
                (saves / f"step-{step}.pkl").write_text(str(step))
                time.sleep(0.02)
            until_stored(1)
            die()
        (output / "w.bin").write_text(max(saves.iterdir(), key=os.path.getmtime).read_text())
    """
    result = run(script)
    assert (Path(result.model, "w.bin").read_text(), result.restarts) == ("10", 1)
    assert "<dt>Restarts</dt><dd>1</dd>" in render(load_record(store, result.run_id))


WITH_A_FLAG = """
    first = int((saves / "ckpt.pt").read_text()) if "--init_from=resume" in sys.argv else 0
    if start == 0:
        (saves / "ckpt.pt").write_text("400")
        until_stored(1)
        die()
    time.sleep(0.5)
    for number in (2, 3, 4):
        (saves / "ckpt.pt").write_text(str(first + 100 * number))
        until_stored(number)
    (output / "metrics.json").write_text(json.dumps({"first": first}))
"""


@pytest.mark.parametrize("flags", [[], ["--init_from=resume"]])
def test_resume_args_are_added_and_a_start_over_is_named(run, said, flags):
    result = run(WITH_A_FLAG, resume_args=flags)
    assert result.metrics == {"first": 400 if flags else 0}
    assert said.has("Restored checkpoint 1 for the program") and not said.has("Continuing")
    assert said.has("The program has started over") is not bool(flags)
    assert stored_numbers(result) == ([3, 4] if flags else [1, 3, 4])


def test_a_copy_that_we_restored_on_another_node_is_no_part_of_the_model(run):
    script = """
        if node == "0":
            (saves / "ckpt.pt").write_text(f"start {start}")
            until_stored(start + 1)
            if start == 0:
                die()
    """
    model = Path(run(script, nodes=2).model)
    assert {str(each.relative_to(model)): each.read_text() for each in model.rglob("*.pt")} == {
        "checkpoint/ckpt.pt": "start 1"
    }
    assert json.loads((model / "gpuflow.json").read_text())["not_finite"] == []


def test_a_save_in_the_output_folder_reaches_every_node_of_the_next_attempt(run, said):
    script = """
        if start == 0 and node == "0":
            while not (other := outside / "starts-1").exists() or not other.read_text():
                time.sleep(0.05)
            (output / "last.pt").write_text("epoch 3")
            die()
        time.sleep(60 * (start == 0))
        assert (output / "last.pt").read_text().startswith("epoch")
        if node == "0":
            (output / "last.pt").write_text("epoch 9")
    """
    model = Path(run(script, nodes=2).model)
    assert said.has("Restored the output folder's save 1")
    assert [each.read_text() for each in model.rglob("*.pt")] == ["epoch 9"]
