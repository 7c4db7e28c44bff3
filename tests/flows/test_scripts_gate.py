"""What keeps a script's bad model from the champion's place, and its secrets out of the model."""

import json
import textwrap
from pathlib import Path

import pytest

from gpuflow.core import GpuflowError
from gpuflow.core.job.schema import job_from
from gpuflow.core.registry.versions import Versions
from gpuflow.core.report.words import failed_checks
from gpuflow.flows import train

pytestmark = pytest.mark.slow

SAVE = 'echo 1 >"$GPUFLOW_OUTPUT_DIR/w.bin"'


@pytest.fixture
def run(in_process, tmp_path):
    (work := tmp_path / "work").mkdir()

    def run(command, files=None, **sections):
        for name, text in (files or {}).items():
            (work / name).parent.mkdir(exist_ok=True)
            (work / name).write_text(textwrap.dedent(text))
        document = {"name": "test", "train": {"command": command}, **sections}
        return train(job_from(document, folder=work))

    return run


def reporting(scores):
    return f"{SAVE}; echo '{json.dumps(scores)}' >$GPUFLOW_OUTPUT_DIR/metrics.json"


def champion(store):
    return Versions(store, "test").champion().version


def test_the_main_score_is_compared_and_a_model_with_none_is_held(run, store):
    run(reporting([{"eval_loss": 0.3}]))
    worse = run(reporting({"eval_loss": "9.0"}))
    assert failed_checks(worse) == [
        "eval_loss is 9, and must be as low as the champion's 0.3, within 0.015, the margin unless "
        "gate.compare sets one"
    ]
    assert run(SAVE).verdict.held == "incomparable"
    assert failed_checks(run(reporting({"eval_loss": float("nan")}))) == ["eval_loss is nan"]
    assert champion(store) == 1


@pytest.mark.parametrize("rest", ["\necho finished", " | tee train.log", "; true"])
def test_a_command_fails_if_any_part_of_it_does(run, store, rest):
    with pytest.raises(GpuflowError, match=r"(?s)exit 3.*ends at its first command that fails"):
        run(f"sh train.sh{rest}", {"train.sh": 'echo 1 >"$GPUFLOW_CHECKPOINT_DIR/w.pt"; exit 3'})
    assert not Versions.exist(store, "test")


def test_weights_and_a_loss_that_are_nan_are_rejected(run):
    script = """
        import numpy, os
        numpy.savez(os.environ["GPUFLOW_OUTPUT_DIR"] + "/model.npz", w=numpy.full(9, numpy.nan))
        print('{"loss": 1}\\n{"loss": NaN}', file=open(os.environ["GPUFLOW_METRICS_FILE"], "a"))
    """
    assert failed_checks(run("python t.py", {"t.py": script})) == [
        "model.npz holds weights that are NaN or infinite",
        "the last loss that was logged is NaN or infinite",
    ]


EVALUATE = """
    import json, os, pathlib
    output, data = (pathlib.Path(os.environ[f"GPUFLOW_{n}_DIR"]) for n in ("OUTPUT", "DATA"))
    error = abs(float((output / "w.bin").read_text()) - float((data / "truth").read_text()))
    (output / "metrics.json").write_text(json.dumps({"mae": error}))
"""


def test_the_champion_is_evaluated_again_on_new_data(run, store):
    def guessing(guess, truth):
        command = f'test -z "$GPUFLOW_CHAMPION_DIR"; echo {guess} >$GPUFLOW_OUTPUT_DIR/w.bin'
        files = {"score.py": EVALUATE, "data/truth": truth}
        return run(command, files, data={"source": "data"}, evaluate={"script": "score.py"})

    guessing(10, "20")
    # Better than the champion has recorded, and worse than it is today.
    second = guessing(17, "12")
    assert (second.status, second.verdict.champion_metrics) == ("rejected", {"mae": 2})
    assert second.verdict.same_data
    assert {each.name for each in Path(second.model).iterdir()} == {
        *("w.bin", "metrics.json", "gpuflow.json")
    }
    assert (guessing(90, "90").verdict.held, champion(store)) == ("drift", 1)


def test_a_models_folder_holds_no_secret_path_or_unused_setting(
    run, home, tmp_path, monkeypatch, said
):
    monkeypatch.setenv("PLANTED", secret := "hunter2-planted-secret")
    script = """
        cd "$GPUFLOW_OUTPUT_DIR"; echo 1 >w.bin; echo "token: $TOKEN" >hparams.yaml
        echo "{\\"acc_$TOKEN\\": 0.5, \\"url\\": \\"$TOKEN\\"}" >metrics.json
        echo "{\\"loss/$TOKEN\\": 1}" >>"$GPUFLOW_METRICS_FILE"
    """
    environment = {"secrets": {"TOKEN": "env:PLANTED"}, "env": {"TEAM": "in-house-name"}}
    result = run("sh t.sh", {"t.sh": script}, environment=environment)
    assert (result.metrics, [*result.curves]) == ({"acc_***": 0.5}, ["loss/***"])
    stored = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    assert not said.has(secret) and not any(secret.encode() in each for each in stored)

    text = Path(result.model, "gpuflow.json").read_text()
    about = json.loads(text)
    assert about["job"]["train"]["command"] == "sh t.sh" and "torch" in about["packages"]
    settings = json.dumps(about["job"])
    assert not [word for word in ("mlp", "sgd", "epochs", "in-house-name") if word in settings]
    assert str(tmp_path) not in text


def test_a_file_that_was_left_out_is_named_with_the_remedy(gpuflow):
    (gpuflow.cwd / "work/data").mkdir(parents=True)
    (gpuflow.cwd / "work/data/train.bin").touch()
    (gpuflow.cwd / "work/.gitignore").write_text("*.bin")
    job = gpuflow.job(
        {"train": {"command": "python -c \"open('data/train.bin')\""}}, "work/job.json"
    )
    said = gpuflow("run", job, code=1).stderr
    assert "data/train.bin was not sent to the nodes, as git ignores it" in said
    assert "!data/train.bin to .gpuflowignore" in said and "gpuflow resume" not in said
