"""What is made of the answers of Kubernetes and Slurm that the test beds cannot be made to give."""

import asyncio
import json
import os
import subprocess
from types import SimpleNamespace

import pytest

from gpuflow.core.errors import GpuflowError, NoCapacity, SignInLapsed, TryAgain
from gpuflow.infra.remote.commands import BUILD_ENV
from gpuflow.infra.targets.schedulers.kubernetes import api, kueue
from gpuflow.infra.targets.schedulers.kubernetes import state as pods
from gpuflow.infra.targets.schedulers.slurm import state as slurm
from gpuflow.infra.targets.schedulers.slurm.driver import SlurmDriver
from gpuflow.infra.targets.schedulers.slurm.login import Listed
from gpuflow.infra.targets.schedulers.slurm.script import planned
from support.cloud.variants import job_on

NOWHERE = (
    "0/2 nodes are available: {}. preemption: 0/2 nodes are available: 2 Preemption is not helpful"
)


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """A namespace whose server gives the answers in its `answers`, and notes each token."""
    from kubernetes import client

    def sign_in(token):
        entry = {"name": "a", "cluster": {"server": "http://127.0.0.1:9"}, "user": {"token": token}}
        context = {"name": "a", "context": {"cluster": "a", "user": "a"}}
        config = {
            "current-context": "a",
            "contexts": [context],
            "clusters": [entry],
            "users": [entry],
        }
        (tmp_path / "config").write_text(json.dumps(config))

    def answer(self, method, url, headers, *_, **__):
        made.tokens.append(headers.get("authorization"))
        status, body = made.answers.pop(0)
        return SimpleNamespace(status=status, read=json.dumps(body).encode)

    monkeypatch.setattr(client.ApiClient, "call_api", answer)
    sign_in("old")
    made = api.Namespace(
        {"kubeconfig": str(tmp_path / "config"), "context": None, "namespace": "a"}
    )
    made.answers, made.tokens, made.sign_in = [], [], sign_in
    return made


def test_a_create_that_collides_with_the_quota_is_sent_again(namespace):
    namespace.answers = [(409, {"reason": "Conflict"}), (409, {"reason": "AlreadyExists"})]
    namespace.ensure({"kind": "Service"})
    assert namespace.answers == []


def test_a_lapsed_sign_in_is_waited_for_and_its_renewal_taken_up(namespace):
    namespace.answers = [(401, {"message": "Unauthorized"}), (200, {})]
    with pytest.raises(SignInLapsed, match="Sign in to the cluster again"):
        namespace.get("jobs", "a")
    namespace.sign_in("new")
    namespace.get("jobs", "a")
    assert namespace.tokens == ["Bearer old", "Bearer new"]


def test_kueue_is_asked_for_its_queues_and_its_reasons(namespace):
    version = 200, {"preferredVersion": {"version": "v1beta2"}}
    namespace.answers = [version, (200, {"items": [{"metadata": {"name": "team"}}]})]
    with pytest.raises(GpuflowError, match=r"no queue taem\. It has team"):
        kueue.check_queue(namespace, "taem")
    refused = {"type": "QuotaReserved", "status": "False", "message": "LocalQueue a doesn't exist"}
    namespace.answers = [version, (200, {"items": [{"status": {"conditions": [refused]}}]})]
    reason = kueue.why_suspended(namespace, {"metadata": {"uid": "1"}})
    assert "Correct target.queue" in str(pods.hopeless(reason, [], False, False))


def test_a_node_that_is_drained_is_no_sign_that_none_could_ever_fit():
    causes = "2 Insufficient nvidia.com/gpu", "2 node(s) were unschedulable"
    errors = [pods.hopeless(NOWHERE.format(cause), [], True, False) for cause in causes]
    assert [type(each) for each in errors] == [NoCapacity, type(None)]


def test_a_pull_that_is_under_way_outweighs_the_one_that_failed():
    events = [
        {"reason": "Failed", "lastTimestamp": "1"},
        {"reason": "Pulling", "lastTimestamp": "2"},
    ]
    assert pods.hopeless("ImagePullBackOff", events, True, False) is None
    assert isinstance(pods.hopeless("ImagePullBackOff", events[:1], True, False), TryAgain)


def test_a_job_has_not_failed_while_a_pod_may_still_be_saving():
    failed = {"type": "Failed", "status": "True", "reason": "DeadlineExceeded"}
    job = {"status": {"conditions": [failed]}}
    assert pods.ended(job, [{"status": {"phase": "Running"}}], set()) is None
    assert pods.ended(job, [], set()).phase == "failed"


@pytest.mark.parametrize(
    ("reason", "has_other_partitions", "phase", "words"),
    [
        ("InvalidAccount", False, "waiting", "InvalidAccount"),
        ("launch failed requeued held", False, "failed", "TryAgain"),
        ("JobHeldAdmin", False, "waiting", "scontrol release 7"),
        ("PartitionTimeLimit", True, "waiting", "PartitionTimeLimit"),
        ("PartitionTimeLimit", False, "failed", "Lower target.time"),
    ],
)
def test_slurms_reasons_for_waiting(reason, has_other_partitions, phase, words):
    status = slurm.live(Listed("7", "a", "PENDING", reason), has_other_partitions)
    assert (status.phase, words in repr(status)) == (phase, True)


def test_slurm_gets_a_cuda_12_torch_unless_its_gpus_need_13():
    def backend(gpu):
        config = job_on({"kind": "slurm", "gpus": 1, "gpu": gpu}).target
        return asyncio.run(SlurmDriver.torch_backend(None, config))

    assert [backend(gpu) for gpu in ("v100", "h100", "b200")] == ["cu126", "cu126", None]


def test_modules_load_where_the_profile_defines_them_only_outside_a_job(tmp_path):
    (profile := tmp_path / "profile").write_text(
        '[ -n "$SLURM_NODELIST" ] || module() { echo "$@" on "$SLURM_NODELIST"; exit; }'
    )
    job = job_on({"kind": "slurm", "modules": "cuda"})
    script = planned(job, job.target, 3600).replace("/etc/profile", str(profile))
    start = script[: script.index("module load")] + "module load cuda"
    done = subprocess.run(["bash", "-c", start], env={"SLURM_NODELIST": "n1"}, capture_output=True)
    assert done.stdout == b"load cuda on n1\n"


@pytest.mark.parametrize(
    ("moment", "marks"), [("None", {"stop-0"}), ("2027", {"stop-0", "preempted-0"})]
)
def test_a_preemption_that_comes_as_the_time_limits_signal_is_told_from_it(tmp_path, moment, marks):
    job = job_on({"kind": "slurm"})
    script = planned(job, job.target, 3600)
    traps = script[script.index("start=") : script.index("first=")]
    line = f'folder=.; scontrol() {{ echo "PreemptTime={moment}"; }}\n{traps}\nkill -USR1 $$'
    (folder := tmp_path / "attempt").mkdir()
    subprocess.run(["bash", "-c", line], cwd=folder, check=True)
    assert {path.name for path in folder.iterdir()} == marks


def test_a_shared_environment_rests_on_a_python_of_uvs_own(tmp_path):
    (uv := tmp_path / "uv").write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/calls')
    uv.chmod(0o755)
    given = {"UV": uv, "ENV": tmp_path / "env", "BASE_PYTHON": ">=3.10", "REQUIREMENTS": ""}
    variables = {
        f"GPUFLOW_{name}": str(value) for name, value in (given | {"IS_SHARED": 1}).items()
    }
    subprocess.run(["sh", BUILD_ENV, "torch"], env=os.environ | variables, check=True)
    assert (tmp_path / "calls").read_text().splitlines()[0].endswith("venv --managed-python")
