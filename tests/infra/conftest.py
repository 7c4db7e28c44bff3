import os

import pytest

from gpuflow.core.job.schema import job_from
from support.hosts import Network


@pytest.fixture
def document(tmp_path):
    """A job that runs a shell command on a target, with a Python that has no torch."""
    (tmp_path / "work").mkdir()

    def make(target, command="true", **sections):
        return {
            "name": "test",
            "target": target,
            "train": {"command": command, "workdir": str(tmp_path / "work")},
            "environment": {"python": "/usr/bin/python3"},
            **sections,
        }

    return make


@pytest.fixture
def run_on(in_process, document):
    from gpuflow.flows import train

    def run(target, command="true", keep=None, **sections):
        return train(job_from(document(target, command, **sections)), keep=keep)

    return run


@pytest.fixture(scope="session")
def archive(tools):
    """The files of a container image."""
    if os.geteuid() or not (tools / "container.tar").exists():
        pytest.skip("needs root, and the image that `make test` builds with mmdebstrap")
    return tools / "container.tar"


@pytest.fixture(scope="module")
def slurm():
    from support.slurm import Slurm, why_unavailable

    if reason := why_unavailable():
        pytest.skip(reason)
    with Network() as network:
        yield Slurm(network)


@pytest.fixture(scope="module")
def kubernetes(tools, archive):
    from support.kubernetes import running_cluster, why_unavailable

    if reason := why_unavailable(tools):
        pytest.skip(reason)
    with running_cluster(tools, archive) as cluster:
        yield cluster
