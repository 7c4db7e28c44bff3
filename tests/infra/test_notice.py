"""The user's program is told to save and stop."""

import json
import sys

import pytest

from gpuflow.training.runner.diagnosis import NodeJournal
from support.command import EXAMPLES
from support.nodes import write_files

# It saves only when it is told to, and then ends as if it were done.
STEPS = """
import json, os, signal, sys, time
from pathlib import Path
told = []
signal.signal(signal.SIGUSR1, lambda *_: told.append(1))
state, output = (Path(os.environ[f"GPUFLOW_{each}_DIR"]) for each in ("CHECKPOINT", "OUTPUT"))
def is_told():
    return told if sys.argv[1] == "signal" else Path(os.environ[sys.argv[1]]).exists()
if (state / "state.json").exists():
    (output / "metrics.json").write_text((state / "state.json").read_text())
    sys.exit()
step = 0
while not step or not is_told():
    step += 1
    print("step", step)
    time.sleep(0.2)
time.sleep(3)
if os.environ["GPUFLOW_NODE_RANK"] == "0":
    (state / "state.json").write_text(json.dumps({"step": step}))
    print("saved at", step)
(output / "model.bin").write_text("half trained")
"""
WAYS = {
    "file": {"command": "python3 steps.py GPUFLOW_STOP_FILE"},
    "signal": {"command": "python3 steps.py signal | tee log.txt", "stop_signal": "SIGUSR1"},
    "signal to a script": {"script": "steps.py", "args": "signal", "stop_signal": "SIGUSR1"},
}


def job_with(gpuflow, way, **sections):
    folder = write_files(gpuflow.cwd / "code", {"steps.py": STEPS})
    return gpuflow.job({"train": WAYS[way], **sections}, folder / "job.json")


def check_nothing_lost(run, result):
    saved_at = int(run.stderr.partition("saved at ")[2].split()[0])
    assert result["metrics"] == {"step": saved_at} and saved_at > 0


def test_a_program_that_ends_well_after_a_notice_has_not_finished_training():
    told, early = NodeJournal(), NodeJournal()
    events = [{"kind": "noticed"}, {"kind": "ended", "rank": None, "code": 0}]
    for journal, order in ((told, events), (early, events[::-1])):
        for event in order:
            journal.hear(event)
    assert (told.succeeded, told.has_ended_well, early.succeeded) == (False, True, True)


@pytest.mark.slow
def test_before_a_limit_its_save_is_stored_and_can_be_downloaded(gpuflow):
    job, lead = job_with(gpuflow, "file", target={"nodes": 2}), 3
    # The notice comes a minute before the limit, and not only a fifth of the run's time.
    program = f"from gpuflow.core.run import budget as b; b._RESERVE_SHARE = {60 / (60 + lead)}"
    gpuflow.program = [
        sys.executable,
        "-c",
        f"{program}; from gpuflow.cli.main import main; main()",
    ]
    run = gpuflow("run", job, f"--set=limits.max_duration={60 + lead}", "--json", code=1)
    assert "limits.max_duration" in run.json["error"] and run.json["model"] is None
    run_id = run.json["run_id"]
    assert "--checkpoint" in gpuflow("download", run_id, "model", code=2).stderr
    gpuflow("download", run_id, "saved", "--checkpoint")
    check_nothing_lost(run, {"metrics": json.loads((gpuflow.cwd / "saved/state.json").read_text())})
    check_nothing_lost(
        run, gpuflow("resume", run_id, "--set=limits.max_duration=1h", "--json").json
    )


@pytest.mark.slow
@pytest.mark.chaos
@pytest.mark.parametrize(
    ("kind", "way"), [("slurm", "signal to a script"), ("kubernetes", "signal")]
)
def test_a_schedulers_preemption_loses_no_step(gpuflow, request, kind, way):
    bed = request.getfixturevalue(kind)
    if kind == "slurm":
        sections = {"target": bed.target(nodes=2), "environment": {"python": sys.executable}}
    else:
        sections = bed.sections("notice", "/usr/bin/python3", nodes=2)
    job = job_with(gpuflow, way, **sections)
    run = gpuflow.start("run", job, "--json")
    run.until_said("step 3")
    if kind == "slurm":
        bed.login.run("sbatch -D / -o /dev/null -p urgent -N2 --exclusive --wrap 'sleep 3'")
    else:
        bed.kubectl("delete", bed.names("pods")[-1], "--wait=false")
    check_nothing_lost(run, run.ends().json)
    bed.require_empty()


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("example", ["huggingface", "lightning"])
def test_an_example_loses_no_finished_step_to_a_spot_notice(cloud, impatient, example):
    target = cloud.target("aws", nodes=2, spot=True)
    sections = {"target": target, "environment": {"python": sys.executable}}
    given = (f"--set={name}={json.dumps(each)}" for name, each in sections.items())
    run = impatient.start("run", EXAMPLES / example / "job.yaml", *given, "--json")
    run.until_said("Stored checkpoint 1")
    (cloud.instances()[1].host.state / "spot-notice").write_text('{"action": "terminate"}')
    assert run.process.wait(400) == 0, run.stderr
    stopped, resumed = (
        run.stderr.partition(words)[2].split()[0].rstrip(".")
        for words in ("Saving and stopping after step ", "Resuming after step ")
    )
    assert stopped == resumed and "is lost: the cloud is about to take it" in run.stderr
    assert (run.json["recoveries"], len(cloud.instances()), cloud.left) == (1, 3, [])
    assert max(run.json["metrics"].get(name, 0) for name in ("accuracy", "eval_accuracy")) > 0.9
