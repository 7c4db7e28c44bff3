import os
import signal
import subprocess
import sys

import pytest

from support.faults import FaultyJob, weights_of
from support.waiting import wait_for

pytestmark = pytest.mark.slow


def damage(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 0xFF
    path.write_bytes(content)


def paused_run(gpuflow, job):
    run = gpuflow.start("run", job.plan("pause").path, "--json")
    run.until(job.is_paused)
    run.until_said("Stored the checkpoint of step 28")
    return run


@pytest.mark.parametrize("strategy", [pytest.param("fsdp", marks=pytest.mark.chaos), "average"])
def test_a_killed_rank_is_retried_to_the_same_bits(gpuflow, undisturbed, strategy):
    job = FaultyJob(gpuflow, strategy).plan("pause", step=32).plan("kill")
    run = gpuflow.start("run", job.path, "--json")
    # A save is written beside the next steps, so the kill has to wait for it.
    run.until_said("Stored the checkpoint of step 28")
    job.go()
    run.ends()
    assert "node-1, rank 1 was killed by SIGKILL" in run.stderr
    assert "Continuing from the checkpoint of step 28" in run.stderr
    assert weights_of(run.json) == undisturbed(strategy)


@pytest.mark.chaos
def test_a_torn_checkpoint_and_damaged_shards_are_noticed(gpuflow, undisturbed):
    job = FaultyJob(gpuflow).plan("pause", step=23).plan("raise")
    first = gpuflow.start("run", job.path, "--json")
    first.until_said("Stored the checkpoint of step 21")
    job.go()
    run_id = first.ends(1).json["run_id"]
    assert "ValueError: a bug in the model" in first.json["error"]
    assert "Trying again" not in first.stderr
    assert not (gpuflow.home / "nodes" / run_id).exists()

    _, newest = sorted((gpuflow.only_run() / "checkpoints").iterdir())
    torn = newest / "0" / "rank-0.pt"
    torn.write_bytes(torn.read_bytes()[:1000])
    flipped, deleted, *_ = sorted((gpuflow.home / "store" / "shards").iterdir())
    damage(flipped)
    deleted.unlink()
    resumed = gpuflow("resume", run_id, "--json")
    assert f"{torn} is damaged" in resumed.stderr
    assert "Continuing from the checkpoint of step 21" in resumed.stderr
    assert "will be made again" in resumed.stderr
    assert weights_of(resumed.json) == undisturbed("ddp")


@pytest.mark.chaos
def test_a_shard_that_was_damaged_on_a_node_is_copied_again(gpuflow, undisturbed):
    job = FaultyJob(gpuflow)
    run = paused_run(gpuflow, job)
    damage(next(gpuflow.home.glob("nodes/*/node-1/shards/*")))
    of_node = (p for p in gpuflow.processes() if p.environ().get("GROUP_RANK") == "0")
    launcher = next(p for p in of_node if p.children())
    launcher.terminate()
    assert weights_of(run.ends().json) == undisturbed("ddp")
    assert ", 1 copied" in run.stderr


@pytest.mark.chaos
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_run_and_leaves_nothing(gpuflow, number):
    run = paused_run(gpuflow, FaultyJob(gpuflow))
    # To the whole group, as a terminal sends it, and again during teardown.
    os.killpg(run.process.pid, number)
    run.until_said("[teardown] started")
    os.killpg(run.process.pid, number)
    result = run.ends(1).json
    assert (result["status"], result["torn_down"]) == ("cancelled", True)
    assert "Traceback" not in run.stderr
    assert not gpuflow.processes()
    assert not any((gpuflow.home / "nodes").iterdir())


def test_after_sigkill_reap_ends_all_and_one_of_two_resumes_finishes(gpuflow, undisturbed):
    job = FaultyJob(gpuflow, "average")
    run = paused_run(gpuflow, job)
    run_id = gpuflow.only_run().name
    assert "no abandoned runs" in gpuflow("reap").stdout
    run.process.kill()
    run.process.wait()
    assert gpuflow.processes()
    assert "abandoned" in gpuflow("runs").stdout

    assert f"Ended {run_id}" in gpuflow("reap").stdout
    assert not gpuflow.processes()
    assert gpuflow("show", run_id, "--json").json["status"] == "failed"

    resumes = [gpuflow.start("resume", run_id, "--json") for _ in range(2)]
    winner, loser = sorted(resumes, key=lambda each: each.process.wait(300))
    assert "belongs to `gpuflow resume`" in loser.ends(2).stderr
    assert weights_of(winner.ends().json) == undisturbed("average")
    assert "nothing to resume" in gpuflow("resume", run_id, code=2).stderr


@pytest.mark.chaos
def test_a_resume_joins_training_that_outlived_its_owner(gpuflow, undisturbed):
    job = FaultyJob(gpuflow)
    paused_run(gpuflow, job).process.kill()
    resumed = gpuflow.start("resume", gpuflow.only_run().name, "--json")
    resumed.until_said("[train] started")
    job.go()
    assert weights_of(resumed.ends().json) == undisturbed("ddp")
    assert "carried on meanwhile" in resumed.stderr
    assert "Continuing from" not in resumed.stderr


# A `gpuflow` that dies once it has started the runners that store what dead ones have left.
DIES_IN_SALVAGE = """
import os
from gpuflow.cli.main import main
from gpuflow.infra.targets.machines.runners import Runners
Runners.follow = lambda *_: os._exit(9)
main()
"""


def test_a_resume_does_not_take_a_salvage_for_finished_training(gpuflow):
    (work := gpuflow.cwd / "work").mkdir()
    command = (
        f'[ -e {work}/go ] || {{ echo waits; sleep 600; }}; echo 7 >"$GPUFLOW_OUTPUT_DIR/w.bin"'
    )
    run = gpuflow.start("run", gpuflow.job({"train": {"command": command}}, "work/job.json"))
    run.until_said("] waits\n")
    run.process.kill()
    run.process.wait()
    for process in gpuflow.processes():
        process.kill()
    wait_for(lambda: not gpuflow.processes())
    # Or the resume would wait a minute for the next.
    for heartbeat in gpuflow.only_run().rglob("heartbeat*"):
        heartbeat.unlink()
    run_id = gpuflow.only_run().name
    argv = [sys.executable, "-c", DIES_IN_SALVAGE, "resume", run_id]
    assert subprocess.run(argv, env=gpuflow.env, cwd=gpuflow.cwd, check=False).returncode == 9
    (work / "go").touch()
    assert gpuflow("resume", run_id, "--json").json["version"] == 1


@pytest.mark.chaos
def test_down_displaces_a_live_owner_and_spares_a_run_beside_it(gpuflow, undisturbed):
    job = FaultyJob(gpuflow)
    doomed = paused_run(gpuflow, job)
    run_id = gpuflow.only_run().name
    following = gpuflow.start("logs", run_id, "-f")
    (job.faults / "paused").unlink()
    other = paused_run(gpuflow, job)

    assert "cancelled" in gpuflow("down", run_id).stdout
    assert "taken over by `gpuflow down`" in doomed.ends(1).stderr
    assert "Trying again" not in doomed.stderr
    assert "Stored the checkpoint of step 28" in following.ends().stdout
    job.go()
    assert weights_of(other.ends().json) == undisturbed("ddp")
    assert "Trying again" not in other.stderr
    assert gpuflow("show", run_id, "--json").json["status"] == "cancelled"


@pytest.mark.chaos
@pytest.mark.parametrize("beside", ["attach", "reap"])
def test_two_that_attach_in_the_same_moment_both_see_the_run_to_its_end(gpuflow, beside):
    (work := gpuflow.cwd / "work").mkdir()
    command = f'until [ -e {work}/go ]; do sleep 0.1; done; echo 7 >"$GPUFLOW_OUTPUT_DIR/w.bin"'
    job = gpuflow.job({"train": {"command": command}}, "work/job.json")
    run_id = gpuflow("run", job, "--detach", "--json").json["run_id"]
    both = [gpuflow.start("attach", run_id, "--json") for _ in range(2)]
    if beside == "attach":
        both[0].until(lambda: any("[train] started" in each.stderr for each in both))
    (work / "go").touch()
    if beside == "reap":
        gpuflow("reap")
    assert [each.ends().json["version"] for each in both] == [1, 1]


@pytest.mark.parametrize("command", ["reap", "runs", "clusters", "models"])
def test_a_mistyped_store_is_no_empty_one(gpuflow, bucket, command):
    for store in (gpuflow.cwd / "stoer", f"{bucket}/x", "s3://mistyped/x")[
        : 3 if command == "reap" else 1
    ]:
        assert "There is no store at" in gpuflow(command, "--store", store, code=2).stderr
