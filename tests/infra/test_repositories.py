"""A repository with three inputs, a build step and a module, on each kind of target."""

import re
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.data import write_images
from support.hosts import L4
from support.hub import hub_server
from support.repository import SCORES, write_repository
from support.servers import s3_server
from support.waiting import wait_for

pytestmark = pytest.mark.slow
SETUP = "python setup.py --quiet build_ext --inplace"


@contextmanager
def job_on(gpuflow, network, environment=None, **sections):
    with s3_server(network.address) as endpoint, hub_server(network.address) as hub:
        gpuflow.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        environment = {"python": sys.executable, "setup": SETUP, **(environment or {})}
        own = write_repository(gpuflow.cwd, endpoint, hub)
        yield gpuflow.job(own | sections | {"environment": environment})


def check(run):
    assert run.json["metrics"] == SCORES
    assert run.stderr.count("Running environment.setup") == 2


def check_second_run(gpuflow, job, *options):
    script = gpuflow.cwd / "repo/pkg/train.py"
    script.write_text(script.read_text() + "print('an edit')\n")
    second = gpuflow("run", job, "--json", *options)
    assert (second.json["metrics"], "an edit" in second.stderr) == (SCORES, True)
    assert second.stderr.count("none fetched") == 6
    assert second.stderr.count("reused what it has built") == 2


@pytest.mark.long
def test_on_ssh_hosts_and_the_second_run_fetches_and_builds_nothing(gpuflow, network):
    network.add(2)
    with job_on(gpuflow, network, target=network.target()) as job:
        check(first := gpuflow("run", job, "--json"))
        assert Path(first.json["model"], "model.bin").read_text() == "weights"
        check_second_run(gpuflow, job)


def test_a_run_is_skipped_unless_an_input_has_changed(in_process, document, tmp_path):
    from gpuflow.core.job.schema import job_from
    from gpuflow.flows import train

    job = job_from(document({}, inputs={"rows": tmp_path / "rows"}))

    def status(text=None):
        if text:
            (tmp_path / "rows").write_text(text)
        return train(job, skip_unchanged=True).status

    assert [status("1"), status(), status("22")] == ["completed", "skipped", "completed"]


@pytest.mark.long
def test_on_a_cloud_through_its_staging_bucket_and_again_on_warm_machines(cloud, impatient):
    with job_on(impatient, cloud.network, target=cloud.target("aws", nodes=2)) as job:
        check(impatient("run", job, "--warm", "10m", "--json"))
        check_second_run(impatient, job)
    assert cloud.left == []
    wait_for(lambda: not impatient.processes())


@pytest.mark.long
def test_on_slurm(gpuflow, slurm):
    with job_on(gpuflow, slurm.network, target=slurm.target(nodes=2)) as job:
        check(gpuflow("run", job, "--json"))


@pytest.mark.long
def test_on_kubernetes(gpuflow, kubernetes):
    sections = kubernetes.sections(uuid.uuid4().hex, sys.executable, nodes=2)
    # The image has no compiler, so the pods get this machine's.
    pod = sections["target"]["pod"]["spec"]
    pod["volumes"].append({"name": "usr", "hostPath": {"path": "/usr"}})
    mount = {"name": "usr", "mountPath": "/usr", "readOnly": True}
    pod["containers"][0]["volumeMounts"].append(mount)
    with job_on(gpuflow, kubernetes.network, **sections) as job:
        check(gpuflow("run", job, "--json"))


@pytest.mark.long
def test_a_node_fetches_its_inputs_while_its_driver_is_installed(gpuflow, network, document):
    network.add(gpus=[L4], faults={"install-seconds": 5})
    (gpuflow.cwd / "rows").write_text("a row")
    target = network.target(allow_install=True, allow_reboot=True)
    run = gpuflow("run", gpuflow.job(document(target, inputs={"rows": "rows"})))
    assert "prefetched 5 B of its inputs" in run.stderr and "none fetched" in run.stderr


@pytest.mark.long
def test_the_nodes_shard_images_from_a_bucket_as_the_controller_would_and_then_only_new_ones(
    gpuflow, network
):
    import s3fs

    network.add(2)
    with s3_server(network.address) as endpoint:
        (s3 := s3fs.S3FileSystem(endpoint_url=endpoint)).mkdir("pets")

        def add(numbers):
            folder = write_images(gpuflow.cwd / str(numbers), ["cat", "dog"], numbers)
            s3.pipe({f"pets/{p.relative_to(folder)}": p.read_bytes() for p in folder.glob("*/*")})

        add(range(100))
        job = gpuflow.job(
            {
                "target": network.target(),
                "data": {"source": f"s3+{endpoint}/pets", "split": {"validation": 0.1}},
                "train": {"epochs": 1, "batch_size": 8, "lr": 0.001},
                "gate": {"baseline": False, "compare": {"metric": "accuracy", "tolerance": 1}},
                "environment": {"python": sys.executable},
            }
        )
        first = gpuflow("run", job, "--json")
        assert "200 were new to the nodes" in first.stderr
        assert not (gpuflow.home / "store/shards").exists()
        assert ".png" in Path(first.json["report"]).read_text()
        here = gpuflow("run", job, "--set=data.shard_on=controller", "--json").json
        held_out = [[each["samples"] for each in run["per_class"]] for run in (first.json, here)]
        assert held_out[0] == held_out[1] and first.json["data_version"] == here["data_version"]

        add(range(100, 101))
        later = gpuflow("run", job, "--json")
        # An image at the border of two nodes' parts may pass to the other.
        assert re.search("; [23] were new to the nodes", later.stderr)
        assert later.json["verdict"]["same_data"]
