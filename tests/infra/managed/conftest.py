import pytest

from gpuflow.core.job.schema import job_from
from gpuflow.core.store import open_store

STORE = "gs://bucket/ours"


class Platform:
    """Vertex AI or Databricks, with a gs:// store."""

    def __init__(self, kind, cloud, workdir):
        self.kind, self.api, self._cloud, self._workdir = kind, cloud.apis[kind], cloud, workdir
        self.store, self.shared = open_store(STORE), cloud.network.shared

    def document(self, command="true", nodes=1, target=None, **sections):
        train = {"command": command, "workdir": str(self._workdir)}
        wanted = self._cloud.target(self.kind, nodes=nodes, **target or {})
        return {"name": "test", "store": STORE, "target": wanted, "train": train, **sections}

    def run(self, *arguments, **options):
        from gpuflow.flows import train

        return train(job_from(self.document(*arguments, **options)))

    def stored(self, result, name):
        return self.store.read(f"runs/{result.run_id}/{name}")


@pytest.fixture
def platforms(cloud, in_process, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuflow.core.store.bucket.BucketStore.poll_seconds", 0.5)
    (tmp_path / "code").mkdir()
    return lambda kind: Platform(kind, cloud, tmp_path / "code")


@pytest.fixture(params=["vertex", "databricks"])
def platform(request, platforms):
    return platforms(request.param)


@pytest.fixture
def vertex(platforms):
    return platforms("vertex")


@pytest.fixture
def databricks(platforms):
    return platforms("databricks")
