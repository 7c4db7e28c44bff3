"""What Kubernetes and Slurm are asked for, with neither at hand."""

import json
import shutil
import subprocess

import pytest

from gpuflow.core import BadInput
from gpuflow.infra.targets.plan import plan_for
from support.cloud.variants import AWS, job_on
from support.command import EXAMPLES, offline

PODS, SLURM = {"kind": "kubernetes"}, {"kind": "slurm"}


def planned(target, **sections):
    return plan_for(job_on(target, **{"store": "s3://bucket/ours"} | sections))


def test_the_examples_plan_with_no_cluster():
    plan = json.loads(offline("plan", EXAMPLES / "kubernetes.yaml", "--json").stdout)
    secret, job, service = plan["request"]["items"]
    assert (job["spec"]["completionMode"], job["spec"]["activeDeadlineSeconds"]) == (
        "Indexed",
        3600,
    )
    assert service["spec"]["clusterIP"] == "None"
    assert secret["metadata"]["ownerReferences"][0]["name"] == job["metadata"]["name"]
    printed = offline("plan", EXAMPLES / "slurm.yaml").stdout
    assert "\n#SBATCH --gres=gpu:1\n" in printed and "\n#SBATCH --time=30\n" in printed


def test_every_field_reaches_the_pod_and_the_patch_is_merged():
    patch = {
        "metadata": {"annotations": {"karpenter.sh/do-not-disrupt": None}},
        "spec": {
            "containers": [{"name": "main", "resources": {"limits": {"rdma/hca": 1}}}],
            "tolerations": [{"key": "b"}],
        },
    }
    fields = {"gpus": 8, "cpus": 4, "memory": "64Gi", "shared_memory": "8Gi", "pod": patch}
    fields |= {"node_selector": {"pool": 7}, "tolerations": [{"key": "a"}], "pull_secrets": "hub"}
    _, job, _ = planned(PODS | fields | {"service_account": "ml"}).targets[0].request["items"]
    metadata, pod = job["spec"]["template"].values()
    ((container,), limits) = pod["containers"], {"nvidia.com/gpu": 8, "memory": "64Gi"}
    assert container["resources"] == {
        "limits": limits | {"rdma/hca": 1},
        "requests": limits | {"cpu": 4, "ephemeral-storage": "20480Mi"},
    }
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}} in pod["volumes"]
    assert (pod["nodeSelector"], pod["tolerations"]) == (
        {"pool": "7"},
        [{"key": "a"}, {"key": "b"}],
    )
    assert (pod["serviceAccountName"], pod["imagePullSecrets"]) == ("ml", [{"name": "hub"}])
    assert list(metadata["annotations"]) == ["cluster-autoscaler.kubernetes.io/safe-to-evict"]
    assert job["spec"]["activeDeadlineSeconds"] == 24 * 3600


def test_every_field_reaches_the_batch_script_as_text():
    fields = {"partition": "a,b", "account": 42, "qos": "high", "gpus": 4, "gpu": "a100", "cpus": 8}
    fields |= {"memory": "64G", "time": "2d", "modules": "cuda/12.8", "scratch": "$(touch x) y"}
    options = ["--exclusive", "--comment=it's #1"]
    script = (
        planned(SLURM | fields | {"options": options}, limits={"max_duration": "3h"})
        .targets[0]
        .script
    )
    directives = [
        line.removeprefix("#SBATCH ") for line in script.splitlines() if "#SBATCH" in line
    ]
    assert {
        *(
            "--partition=a,b",
            "--account=42",
            "--qos=high",
            "--gres=gpu:a100:4",
            "--cpus-per-task=8",
        ),
        *("--mem=64G", "--time=180", "--signal=B:USR1@600", "--exclusive", '--comment="it\'s #1"'),
    } <= set(directives)
    assert "\nmodule load cuda/12.8 || exit\n" in script and "\nscratch='$(touch x) y'\n" in script
    if shutil.which("shellcheck"):
        assert (
            subprocess.run(["shellcheck", "-Swarning", "-"], input=script, text=True).returncode
            == 0
        )


def pod_of(fields, **sections):
    return planned(PODS | fields, **sections).targets[0].request["items"][1]["spec"]["template"]


def test_karpenter_may_evict_a_pod_from_a_spot_node_so_that_it_saves():
    spot = {"node_selector": {"karpenter.sh/capacity-type": "spot"}}
    kept = [
        "karpenter.sh/do-not-disrupt" in pod_of(f)["metadata"]["annotations"] for f in ({}, spot)
    ]
    assert kept == [True, False]


def test_the_default_image_has_a_compiler_if_the_job_compiles():
    pods = pod_of({}), pod_of({}, train={"compile": True})
    images = [pod["spec"]["containers"][0]["image"] for pod in pods]
    assert [image.rpartition("-")[2] for image in images] == ["runtime", "devel"]


def test_a_rented_fallback_brings_its_deadline():
    assert planned(SLURM).max_duration is None
    assert planned(SLURM, fallbacks=[AWS]).max_duration == 24 * 3600


@pytest.mark.parametrize(
    ("target", "sections", "cause"),
    [
        (PODS, {"store": None}, "in a bucket or on a volume claim"),
        (PODS | {"claim": "data"}, {}, "in a bucket or on a volume claim"),
        (PODS | {"store_secret": "keys"}, {"store": "gs://a/b"}, "for an s3:// store"),
        (PODS | {"memory": 64}, {}, "such as 512Mi or 64Gi"),
        (PODS | {"pod": {"containers": []}}, {}, "metadata"),
        (SLURM | {"time": 60}, {}, "should have its unit"),
        (SLURM | {"time": "2:00:00"}, {}, "should have its unit"),
        (SLURM | {"time": "30s"}, {}, "at least 2m"),
        (SLURM | {"partition": "a\n#SBATCH"}, {}, "one word"),
        (SLURM | {"options": "-N 2"}, {}, "as in --exclusive"),
        (SLURM | {"options": "--time=5"}, {}, r"Use target\.time"),
        (SLURM | {"gpu": "a100"}, {}, "Say in gpus"),
        (SLURM, {"environment": {"image": "a"}}, "apptainer"),
    ],
)
def test_what_could_not_work_is_refused(target, sections, cause):
    with pytest.raises(BadInput, match=cause):
        planned(target, **sections)
