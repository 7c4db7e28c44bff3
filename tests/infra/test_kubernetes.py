"""What is particular to Kubernetes, on a real one."""

import json
import sys
import time
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from gpuflow.core import BadInput, GpuflowError
from gpuflow.core.progress import listening
from gpuflow.core.store.bucket import BucketStore
from support.command import ROOT
from support.faults import slow_training
from support.servers import BIN, new_bucket, s3_server
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.chaos]


@pytest.fixture
def sections(kubernetes):
    yield lambda store=None, **fields: kubernetes.sections(store or uuid.uuid4().hex, **fields)
    kubernetes.require_empty()


@pytest.fixture
def bucket(kubernetes, monkeypatch):
    with s3_server(kubernetes.network.address) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield new_bucket()


def test_a_deleted_pod_saves_out_of_turn_and_the_next_job_goes_on_from_there(
    gpuflow, kubernetes, sections, bucket
):
    document = slow_training(gpuflow.cwd, epochs=15)
    own = sections(bucket, python=sys.executable, nodes=2)
    run = gpuflow.start("run", gpuflow.job(document | own), "--json")
    run.until_said(" samples/s")
    assert "Stored the checkpoint" not in run.stderr
    kubernetes.kubectl("delete", "pods", "-lbatch.kubernetes.io/job-completion-index=1")
    result = run.ends().json
    assert (result["recoveries"], result["metrics"]["accuracy"] > 0.9) == (1, True)
    assert "Continuing from the checkpoint of step" in run.stderr


def test_pods_that_cannot_reach_each_other_end_their_job_and_say_why(sections, run_on):
    no_names = {"spec": {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}}
    with pytest.raises(GpuflowError, match=r"(?s)did not connect.*cannot reach each other"):
        run_on(**sections(nodes=2, pod=no_names))


def test_a_bucket_may_be_reached_with_a_secret_of_the_users(kubernetes, sections, bucket, run_on):
    keys = (f"--from-literal={name}=a" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    kubernetes.kubectl("create", "secret", "generic", "s3-keys", *keys)
    command = """echo '{"score": 1}' >"$GPUFLOW_OUTPUT_DIR/metrics.json" """
    assert run_on(command=command, **sections(bucket, store_secret="s3-keys")).metrics == {
        "score": 1
    }


def test_a_grant_that_is_shorter_than_the_run_is_renewed(
    kubernetes, sections, bucket, run_on, monkeypatch
):
    grant, given = BucketStore.grant, []

    def short_grant(*arguments):
        given.append(replace(grant(*arguments), expires_at=time.time() + 4))
        return given[-1]

    monkeypatch.setattr(BucketStore, "grant", short_grant)
    monkeypatch.setattr("gpuflow.infra.targets.schedulers.kubernetes.driver._RENEW_SECONDS", 1)
    command = """
        first=$(cat /gpuflow/job/grant.json)
        while [ "$(cat /gpuflow/job/grant.json)" = "$first" ]; do sleep 0.2; done
    """
    assert run_on(command=command, **sections(bucket), limits={"stall": 60}).recoveries == 0
    assert len(given) > 2


def test_with_no_controller_the_deadline_ends_the_pods_and_the_job_takes_the_rest_along(
    gpuflow, kubernetes, sections, document
):
    # The runner is held still, or it would end the job in good time.
    command = "echo holding; sleep 4; kill -STOP $PPID; sleep 600"
    own = sections(
        pod={"spec": {"shareProcessNamespace": True, "terminationGracePeriodSeconds": 1}}
    )
    run = gpuflow.start(
        "run", gpuflow.job(document(command=command, **own, limits={"max_duration": 30}))
    )
    run.until_said("] holding")
    run.process.kill()
    (job,) = (name for name in kubernetes.left() if name.startswith("job"))
    wait_for(lambda: "DeadlineExceeded" in kubernetes.kubectl("get", job, "-ojson"))
    assert json.loads(kubernetes.kubectl("get", job, "-ojson"))["spec"]["ttlSecondsAfterFinished"]
    kubernetes.kubectl("patch", job, '--patch={"spec": {"ttlSecondsAfterFinished": 0}}')
    wait_for(lambda: not kubernetes.left())
    gpuflow("reap", "--store", own["store"])


@pytest.mark.parametrize("is_bucket", [False, True])
def test_a_suspended_job_is_no_stall_and_goes_on_from_its_checkpoint(
    gpuflow, kubernetes, sections, document, request, is_bucket
):
    command = """
        cd "$GPUFLOW_CHECKPOINT_DIR"; [ ! -e state ] || exit 0
        echo 1 >state; while echo alive; do sleep 1; done
    """
    own = sections(request.getfixturevalue("bucket") if is_bucket else None, queue="team")
    run = gpuflow.start(
        "run", gpuflow.job(document(command=command, **own, limits={"stall": 4})), "--json"
    )

    def suspend(value):
        own = kubernetes.kubectl("get", "jobs", "-oname", "-lkueue.x-k8s.io/queue-name=team")
        kubernetes.kubectl(
            "patch", own.strip(), f"--patch={json.dumps({'spec': {'suspend': value}})}"
        )

    run.until_said("it is suspended")
    time.sleep(5)
    suspend(False)
    run.until_said("Stored checkpoint 1")
    suspend(True)
    run.until(lambda: run.stderr.count("it is suspended") >= 2 or "Recovering" in run.stderr)
    run.until(lambda: run.stderr.count("Submitted the job") == 1 + is_bucket)
    wait_for(lambda: not kubernetes.names("pods"))
    suspend(False)
    assert run.ends().json["recoveries"] == is_bucket


def test_a_job_that_somebody_deletes_is_not_made_again(gpuflow, kubernetes, sections, document):
    run = gpuflow.start(
        "run", gpuflow.job(document(command="echo here; sleep 600", **sections())), "--json"
    )
    run.until_said("] here")
    kubernetes.kubectl("delete", *(name for name in kubernetes.left() if name.startswith("job")))
    assert "was deleted outside gpuflow" in run.ends(1).json["error"]


def test_a_private_image_takes_its_login_from_the_secrets(
    kubernetes, sections, run_on, monkeypatch
):
    own = sections()
    own["environment"]["image"] = f"{kubernetes.registry}/private"
    with pytest.raises(GpuflowError, match=r"(?s)ErrImagePull.*target\.pull_secrets"):
        run_on(**own)
    monkeypatch.setenv("PASSWORD", "planted-password")
    own["environment"]["env"] = {"GPUFLOW_REGISTRY_USER": "ann"}
    own["environment"]["secrets"] = {"GPUFLOW_REGISTRY_PASSWORD": "env:PASSWORD"}
    assert run_on(**own).status == "completed"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"image": "absent"}, r"(?s)not found.*environment\.image"),
        ({"service_account": "nobody"}, r"(?s)nobody.*target\.service_account"),
        ({"claim": "absent"}, r"(?s)absent.*target\.claim"),
        ({"claim_path": "elsewhere"}, r"target\.claim_path"),
        ({"node_selector": {"pool": "gpu"}}, r"(?s)didn't match.*node_selector"),
    ],
)
def test_what_waiting_cannot_cure_fails_soon(
    kubernetes, sections, run_on, monkeypatch, fields, cause
):
    monkeypatch.setattr("gpuflow.infra.targets.schedulers.kubernetes.driver.PATIENCE_SECONDS", 2)
    own = sections(**({} if "image" in fields else fields))
    own["environment"]["image"] = f"{kubernetes.registry}/{fields.get('image', 'public')}"
    with pytest.raises(GpuflowError, match=cause) as end:
        run_on(**own)
    assert end.value.result.recoveries == 0


def test_a_busy_cluster_is_waited_for_and_the_reason_is_shown(
    kubernetes, sections, run_on, monkeypatch, said
):
    monkeypatch.setattr("gpuflow.infra.targets.schedulers.kubernetes.driver.PATIENCE_SECONDS", 0)
    cores = json.loads(kubernetes.kubectl("get", "node/node", "-ojson"))["status"]["allocatable"][
        "cpu"
    ]
    hog = {
        "name": "a",
        "image": f"{kubernetes.registry}/public",
        "resources": {"requests": {"cpu": cores}},
    }
    kubernetes.create("Pod", "hog", spec={"containers": [hog], "terminationGracePeriodSeconds": 1})
    # Deleted by force while it starts, a pod can leave the runtime stuck and the node not ready.
    kubernetes.kubectl("wait", "pod/hog", "--for=condition=Ready", "--timeout=120s")

    def make_room(update):
        if "Insufficient cpu" in getattr(update, "text", ""):
            kubernetes.kubectl("delete", "pod/hog", "--ignore-not-found")

    with listening(make_room):
        assert run_on(**sections(cpus=1)).status == "completed"
    assert said.has("waiting: Unschedulable: 0/1 nodes are available: 1 Insufficient cpu")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"namespace": "default"}, "you may not create jobs"),
        ({"context": "absent"}, r"target\.context"),
        ({"pod": {"spec": {"hostNetwrok": True}}}, "unknown field.*hostNetwrok"),
    ],
)
def test_what_the_cluster_refuses_creates_nothing(sections, run_on, fields, cause):
    with pytest.raises(BadInput, match=cause):
        run_on(**sections(**fields))


def test_another_clusters_word_does_not_count_as_gone(gpuflow, kubernetes, sections, document):
    own = sections()
    run_id = gpuflow(
        "run", gpuflow.job(document(command="sleep 600", **own)), "--detach", "--json"
    ).json["run_id"]
    record = Path(own["store"], "clusters", f"{run_id}.json")
    known = record.read_text()
    record.write_text(known.replace(":6443", ":1").replace('"number": 1', '"number": 2', 1))
    assert (
        "but the kubeconfig leads to"
        in gpuflow("down", run_id, "--store", own["store"], code=4).stderr
    )
    record.write_text(known)
    gpuflow("down", run_id, "--store", own["store"])


def test_in_a_pod_its_service_account_is_used(kubernetes, sections):
    own = sections()
    own["target"].pop("kubeconfig")
    job = {"name": "inner", "data": {"source": "sklearn:digits"}, **own, "store": "/tmp/store"}
    pod = own["target"]["pod"]["spec"]
    (container,) = pod["containers"]
    line = f"echo '{json.dumps(job)}' >job.json && {BIN}/gpuflow check job.json"
    # With no kube-proxy, the API's own Service does not work.
    address = {"KUBERNETES_SERVICE_HOST": kubernetes.address, "KUBERNETES_SERVICE_PORT": "6443"}
    container = container | {"image": own["environment"]["image"], "command": ["sh", "-c", line]}
    container["env"] = [{"name": name, "value": value} for name, value in address.items()]
    container["volumeMounts"] = [
        *container["volumeMounts"],
        {"name": "source", "mountPath": str(ROOT)},
    ]
    volumes = [*pod["volumes"], {"name": "source", "hostPath": {"path": str(ROOT)}}]
    spec = {"containers": [container], "volumes": volumes, "serviceAccountName": "ann"}
    kubernetes.create("Pod", "inner", spec=spec | {"restartPolicy": "Never"})
    wait_for(lambda: "terminated" in kubernetes.kubectl("get", "pod/inner", "-ojsonpath={..state}"))
    said = kubernetes.kubectl("logs", "inner")
    kubernetes.kubectl("delete", "pod/inner")
    assert "You may run jobs in the namespace ml" in said
