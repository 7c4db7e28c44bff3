"""What Kubernetes and Slurm both do, on real ones."""

import json
import signal
import sys
import uuid
from pathlib import Path

import pytest

from gpuflow.core.errors import TryAgain
from support.command import EXAMPLES
from support.terminal import check_forwarding, resize_interrupt_and_exit
from support.waiting import wait_for

pytestmark = pytest.mark.slow

SAVES = """
    cd "$GPUFLOW_CHECKPOINT_DIR"
    if [ -e state ]; then echo '{"resumed": 1}' >"$GPUFLOW_OUTPUT_DIR/metrics.json"; exit; fi
    echo 1 >state; echo '{"step": 1, "loss": 2}' >>"$GPUFLOW_METRICS_FILE"; echo saved; sleep 600
"""


class Queue:
    """Another team's job is there throughout."""

    def __init__(self, kind, bed):
        self.kind, self.bed = kind, bed
        if kind == "slurm":
            self._theirs = bed.login.run("sbatch --parsable --hold -D / --wrap true").strip()
        else:
            self._theirs = f"theirs-{uuid.uuid4().hex}"
            bed.kubectl("create", "secret", "generic", self._theirs)
            pod = {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}
            bed.create(
                "Job", self._theirs, "batch/v1", spec={"suspend": True, "template": {"spec": pod}}
            )

    def sections(self, python="/usr/bin/python3", **fields):
        if self.kind == "kubernetes":
            return self.bed.sections(uuid.uuid4().hex, python, nodes=2, **fields)
        store = str(self.bed.network.folder / uuid.uuid4().hex)
        return {
            "target": self.bed.target(nodes=2, **fields),
            "environment": {"python": python},
            "store": store,
        }

    def check_left(self):
        self.bed.require_empty()
        if self.kind == "slurm":
            assert self._theirs in [each[0] for each in self.bed.jobs()]
        else:
            assert {f"job.batch/{self._theirs}", f"secret/{self._theirs}"} <= {*self.bed.names()}


@pytest.fixture(params=["kubernetes", "slurm"])
def queue(request):
    yield (made := Queue(request.param, request.getfixturevalue(request.param)))
    made.check_left()


def settings(sections):
    return [f"--set={name}={json.dumps(value)}" for name, value in sections.items()]


@pytest.mark.long
@pytest.mark.parametrize("queue", ["slurm"], indirect=True)
def test_mnist_scores_at_least_0_975_on_two_nodes(gpuflow, queue, mnist):
    sections = queue.sections(sys.executable) | {"data.source": str(mnist)}
    result = gpuflow("run", EXAMPLES / "mnist.yaml", *settings(sections), "--json").json
    assert min(result["metrics"].values()) >= 0.975
    assert len({node["address"] for node in result["nodes"]}) == 2


@pytest.mark.long
def test_a_users_script_trains_on_two_nodes(gpuflow, queue):
    run = gpuflow(
        "run", EXAMPLES / "script/job.yaml", *settings(queue.sections(sys.executable)), "--json"
    )
    assert run.json["metrics"]["accuracy"] > 0.9
    assert Path(run.json["model"], "model.pt").is_file()
    assert len({node["address"] for node in run.json["nodes"]}) == 2


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("queue", "end"),
    [("kubernetes", "reap"), ("slurm", "ctrl-c"), ("slurm", "down")],
    indirect=["queue"],
)
def test_however_it_ends_nothing_of_ours_is_left_and_a_resume_goes_on(
    gpuflow, queue, document, end
):
    sections = queue.sections()
    store = "--store", sections["store"]
    run = gpuflow.start("run", gpuflow.job(document(command=SAVES, **sections)))
    run.until_said("Stored checkpoint 1")
    (run_id,) = (each["run_id"] for each in gpuflow("runs", "--json", *store).json["runs"])
    if end == "down":
        gpuflow("down", run_id, *store)
    else:
        run.process.send_signal(signal.SIGINT if end == "ctrl-c" else signal.SIGKILL)
    run.process.wait()
    if end == "reap":
        assert queue.bed.left()
        gpuflow("reap", *store)
    queue.check_left()
    assert gpuflow("resume", run_id, "--json", *store).json["metrics"] == {"resumed": 1}


@pytest.mark.long
def test_a_detached_run_has_a_shell_its_secrets_and_curves_and_is_finished_later(
    gpuflow, queue, document
):
    command = """
        echo '{"step": 1, "loss": 2}' >>"$GPUFLOW_METRICS_FILE"; echo "has $TOKEN, ${#TOKEN} long"
        test -z "$OTHER" && touch ready && until [ -e go ]; do sleep 0.2; done
    """
    sections = queue.sections()
    sections["environment"]["secrets"] = {"TOKEN": "env:OWN"}
    gpuflow.env |= {"OWN": "planted-token", "OTHER": "not for the job"}
    store, job = ("--store", sections["store"]), gpuflow.job(document(command=command, **sections))
    assert "planted" not in gpuflow("plan", job).stdout
    assert all(each["status"] == "ok" for each in gpuflow("check", job, "--json").json["checks"])
    run_id = gpuflow("run", job, "--detach", "--json").json["run_id"]
    gpuflow("reap", *store)
    wait_for(
        lambda: not gpuflow.start("exec", run_id, *store, "--", "test -e ready").process.wait()
    )
    said = gpuflow("exec", run_id, *store, "--", 'echo "rank $GPUFLOW_NODE_RANK"; exit 3', code=1)
    assert "rank 0" in said.stdout and "rank 1" in said.stdout

    with gpuflow.on_terminal("shell", run_id, "1", *store, size=(31, 97)) as shell:
        shell.expect(r"[$#] ")
        shell.sendline('echo "$(stty size), $(ls ready), $GPUFLOW_NODE_RANK"')
        shell.expect_exact("31 97, ready, 1")
        resize_interrupt_and_exit(shell)
    check_forwarding(gpuflow, run_id, *store)

    gpuflow("exec", run_id, *store, "--", "(sleep 2; touch go) >/dev/null 2>&1 & sleep 2.1 || true")
    result = gpuflow("attach", run_id, "--json", *store).json
    assert (result["status"], result["curves"]) == ("completed", {"loss": [[1, 2]]})
    assert "has ***, 13 long" in gpuflow("logs", run_id, *store).stdout


@pytest.mark.chaos
def test_a_submit_whose_reply_is_lost_makes_one_job(queue, run_on, monkeypatch, said):
    from gpuflow.infra.targets.schedulers.kubernetes.api import Namespace
    from gpuflow.infra.targets.schedulers.slurm.login import Login

    ensure, ask, before = Namespace.ensure, Login.ask, queue.bed.submitted()

    def losing_ensure(self, made):
        ensure(self, made)
        if made["kind"] == "Job":
            raise TryAgain("The reply was lost")

    async def losing_ask(self, *argv, **options):
        answer = await ask(self, *argv, **options)
        if "--parsable" in argv:
            raise TryAgain("The reply was lost")
        return answer

    monkeypatch.setattr(Namespace, "ensure", losing_ensure)
    monkeypatch.setattr(Login, "ask", losing_ask)
    assert run_on(**queue.sections()).status == "completed"
    assert (said.has("The reply was lost"), len(queue.bed.submitted() - before)) == (True, 1)


@pytest.mark.chaos
def test_out_of_memory_fails_at_once_with_the_remedy(gpuflow, queue, document):
    memory = "300M" if queue.kind == "slurm" else "300Mi"
    command = """python3 -c 'import time; held = b"x" * 900_000_000; time.sleep(600)'"""
    job = gpuflow.job(document(command=command, **queue.sections(memory=memory)))
    result = gpuflow("run", job, "--json", code=1).json
    assert ("Raise target.memory" in result["error"], result["recoveries"]) == (True, 0)


@pytest.mark.long
def test_a_python_that_is_not_there_is_named(gpuflow, queue, document):
    job = gpuflow.job(document(**queue.sections("/no/python")))
    result = gpuflow("run", job, "--json", code=1).json
    assert "/no/python" in result["error"] and "environment.python" in result["error"]
    assert result["recoveries"] == 0


@pytest.mark.chaos
def test_each_is_the_others_fallback_when_it_has_no_room(
    kubernetes, slurm, run_on, said, monkeypatch
):
    monkeypatch.setattr("gpuflow.infra.targets.schedulers.kubernetes.driver.PATIENCE_SECONDS", 2)
    sections, on_slurm = kubernetes.sections(uuid.uuid4().hex, "/usr/bin/python3"), slurm.target()
    on_pods = sections.pop("target")
    # Slurm takes no image, so the pods get theirs by the patch.
    on_pods["pod"]["spec"]["containers"][0]["image"] = sections["environment"].pop("image")

    assert run_on(on_pods | {"gpus": 8}, fallbacks=[on_slurm], **sections).target == "slurm"
    assert said.has("No node could ever take") and said.has("Insufficient nvidia.com/gpu")
    held = on_slurm | {"options": ["--begin=now+1hour"], "create_timeout": 3}
    assert (
        run_on(held, fallbacks=[on_slurm | {"gpus": 8}, on_pods], **sections).target == "kubernetes"
    )
    assert said.has("The job is pending: BeginTime") and said.has("(target.create_timeout)")
    assert said.has("Lower target.nodes, gpus")
    assert (kubernetes.left(), slurm.left()) == ([], [])
