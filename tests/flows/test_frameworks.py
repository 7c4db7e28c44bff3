"""The examples of other frameworks."""

from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.command import EXAMPLES

pytestmark = pytest.mark.slow


def start(gpuflow, name, *settings):
    """With the tests' own packages, in place of an environment from a registry."""
    gpuflow.env["HF_HUB_OFFLINE"] = "1"
    settings = (f"--set={each}" for each in ("environment.requirements=", *settings))
    return gpuflow.start("run", EXAMPLES / name / "job.yaml", *settings, "--json")


def check_curve(result, name):
    steps, losses = zip(*result["curves"][name], strict=True)
    assert (len(result["nodes"]), list(steps)) == (2, sorted(set(steps)))
    assert losses[-1] < losses[0] / 2
    assert f'aria-label="{name} by step"' in Path(result["report"]).read_text()
    return steps


@pytest.mark.parametrize(
    ("name", "curve", "score", "first_steps"),
    [
        ("huggingface", "loss", "eval_accuracy", (10, 20)),
        ("lightning", "train_loss", "accuracy", (9, 19)),
    ],
)
@pytest.mark.long
def test_it_trains_on_two_nodes_resumes_after_a_kill_and_has_its_curve_and_scores(
    gpuflow, name, curve, score, first_steps
):
    """The script is held still once it has saved, or it would end before the save is stored."""
    run = start(gpuflow, name)
    pattern = "*/node-0/**/" + ("trainer_state.json" if name == "huggingface" else "last.ckpt")

    def second_rank():
        with suppress(psutil.Error):
            scripts = (p for p in gpuflow.processes() if "train.py" in "".join(p.cmdline()[1:2]))
            return next((each for each in scripts if each.environ()["RANK"] == "1"), None)

    victim = run.until(second_rank)
    run.until(lambda: any((gpuflow.home / "nodes").glob(pattern)))
    victim.suspend()
    run.until(lambda: any(gpuflow.only_run().glob("checkpoints/*/manifest.json")))
    victim.kill()
    result = run.ends().json
    resumed = run.stderr.partition("Restored checkpoint")[2]
    if name == "huggingface":
        assert ("'epoch': '0." in resumed, "missing keys" in resumed) == (False, False)
    assert ("'epoch': '10'" if name == "huggingface" else "Restored all states") in resumed
    assert check_curve(result, curve)[:2] == first_steps
    assert result["metrics"][score] > 0.9


@pytest.mark.long
def test_keras_trains_on_two_nodes_by_tf_config(gpuflow, tools):
    if not (python := tools / "keras/bin/python").exists():
        pytest.skip("needs TensorFlow, which `make keras` installs")
    run = start(gpuflow, "keras", f"environment.python={python}").ends()
    assert run.stderr.count("Training on 2 replicas") == 2
    assert check_curve(run.json, "train/epoch_loss") == tuple(range(10))
    assert run.json["metrics"]["accuracy"] > 0.9
