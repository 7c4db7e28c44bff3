"""What is particular to Slurm, on a real one."""

import sys

import pytest

from gpuflow.core import BadInput, GpuflowError
from support.faults import slow_training
from support.slurm import SLURMS_PORTS
from support.waiting import wait_for
from support.wheels import write_wheel

pytestmark = [pytest.mark.slow, pytest.mark.chaos]
RESUMED = "Continuing from the checkpoint of step"


@pytest.fixture(autouse=True)
def nothing_is_left(slurm):
    yield
    slurm.require_empty()


@pytest.mark.parametrize("cause", ["preemption", "time limit"])
def test_it_saves_out_of_turn_and_is_queued_again_with_no_controller(gpuflow, slurm, cause):
    target, before = (
        slurm.target(nodes=2, time="2m" if cause == "time limit" else "1h"),
        slurm.submitted(),
    )
    sections = {"target": target, "environment": {"python": sys.executable}}
    run = gpuflow.start("run", gpuflow.job(slow_training(gpuflow.cwd, 10**6) | sections))
    run.until_said(" samples/s")
    run.process.kill()
    if cause == "preemption":
        slurm.login.run("sbatch -D / -o /dev/null -p urgent -N2 --exclusive --wrap 'sleep 3'")

    def journals():
        return "".join(
            page.read_text() for page in slurm.shared.glob("*/slurm/stores/**/nodes/*/*/0*")
        )

    wait_for(lambda: RESUMED in journals(), 240)
    assert len(slurm.submitted() - before) == 1
    attached = gpuflow.start("attach", gpuflow.only_run().name)
    attached.until_said(RESUMED)
    gpuflow("down", gpuflow.only_run().name)
    attached.process.wait()
    assert list(gpuflow.only_run().glob("checkpoints/*/manifest.json"))


def test_a_script_outlasts_its_time_limit_unless_it_never_saves(gpuflow, slurm, document):
    saves = 'cd "$GPUFLOW_CHECKPOINT_DIR"; [ -e state ] || { echo 1 >state; sleep 600; }'
    jobs = [document(slurm.target(time="2m"), command) for command in (saves, "sleep 600")]
    saving, futile = (
        gpuflow.start("run", gpuflow.job(job, f"{at}.json"), "--json")
        for at, job in enumerate(jobs)
    )
    assert (saving.ends().json["recoveries"], futile.ends(1).json["recoveries"]) == (0, 0)
    assert "Raise target.time" in futile.json["error"]


def test_the_environment_is_built_on_the_login_node_and_modules_are_loaded(slurm, run_on, tmp_path):
    # The compute nodes cannot see these.
    write_wheel(slurm.shared / "wheels", "extra", "1.0")
    slurm.login.run("cp -r /shared/wheels .")
    for host in slurm.nodes:
        module = "/usr/share/modules/modulefiles/site"
        slurm.as_root(f"printf '#%%Module\\nsetenv SITE loaded\\n' >{module}", host)
    (tmp_path / "work/requirements.txt").write_text("extra")
    offline = {"UV_OFFLINE": "1", "UV_FIND_LINKS": "/home/user/wheels"}
    environment = {"requirements": str(tmp_path / "work/requirements.txt"), "env": offline}
    command = 'python -c "import extra" && test "$SITE" = loaded && ! sudo -n true'
    result = run_on(slurm.target(nodes=2, modules="site"), command, environment=environment)
    assert result.status == "completed"
    with pytest.raises(GpuflowError, match=r"(?s)absent.*target\.modules"):
        run_on(slurm.target(modules="absent"))


def test_on_a_login_node_the_store_is_used_as_it_is_and_no_variable_is_handed_on(
    gpuflow, slurm, document
):
    gpuflow.env |= slurm.environment | {"OWN": "credentials", "SBATCH_PARTITION": "absent"}
    sections = slurm.as_login_node(nodes=2) | {"environment": {}}
    run = gpuflow("run", gpuflow.job(document(command='test -z "$OWN"', **sections)))
    assert "Sent the code" not in run.stderr and f"Python is {sys.executable}" in run.stderr


def test_a_job_uses_the_gpus_that_slurm_has_given_it(slurm, run_on):
    other = slurm.login.run(
        "sbatch --parsable -D / -o /dev/null -N2 --gres=gpu:1 --wrap 'sleep 600'"
    )
    wait_for(lambda: slurm.jobs("running"))
    command = 'test "$CUDA_VISIBLE_DEVICES" = "GPU-$(uname -n)-1"'
    result = run_on(slurm.target(nodes=2, gpus=1, gpu="l4"), command)
    slurm.login.run(f"scancel {other}")
    assert (result.device, [len(node.gpus) for node in result.nodes]) == ("cuda", [1, 1])


def test_nodes_that_cannot_reach_each_other_end_their_job_and_say_why(slurm, run_on):
    first, second = slurm.nodes
    first.admit_only(second.address, SLURMS_PORTS)
    try:
        with pytest.raises(GpuflowError, match=r"(?s)did not connect.*cannot reach each other"):
            run_on(slurm.target(nodes=2))
    finally:
        first.reconnect()


def test_a_job_that_somebody_cancels_is_not_made_again(gpuflow, slurm, document):
    before = slurm.submitted()
    run = gpuflow.start(
        "run", gpuflow.job(document(slurm.target(), "echo here; sleep 600")), "--json"
    )
    run.until_said("] here")
    slurm.as_root(f"scancel {' '.join(slurm.submitted() - before)}")
    assert "was cancelled outside gpuflow" in run.ends(1).json["error"]
    assert len(slurm.submitted() - before) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"partition": "absent"}, r"(?s)invalid partition.*target\.partition"),
        ({"gpus": 8}, r"(?s)node configuration is not available.*target\.nodes, gpus"),
        ({"nodes": 3}, r"target\.nodes"),
        ({"memory": "1T"}, "(?s)not available.*memory"),
        ({"options": "--no-such-thing"}, "no-such-thing"),
    ],
)
def test_what_slurm_could_never_run_is_refused_with_no_job(slurm, run_on, fields, cause):
    before = slurm.submitted()
    with pytest.raises(BadInput, match=cause):
        run_on(slurm.target(**fields))
    assert slurm.submitted() == before


def test_a_job_that_would_be_queued_for_ever_is_ended(slurm, run_on):
    with pytest.raises(GpuflowError, match=r"will never start.*Partition.*target\.time"):
        run_on(slurm.target(time="2h"))
