"""What a node can do with its grant, and what it cannot."""

import os
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpuflow.core.store import open_store
from gpuflow.core.store.gcs import bound_grant
from gpuflow.infra.attempts.launch import launch_for
from gpuflow.infra.targets.access import open_access
from gpuflow.training.runner.bucket import BucketStorage
from gpuflow.training.runner.machine import NodeInfo
from gpuflow.training.runner.objects import Objects, Refused
from support.cloud.objects import SMALLEST_PART
from support.cloud.world import STORES
from support.runs import made_up_run

pytestmark = pytest.mark.slow
HOUR = 3600


@pytest.fixture(params=[*STORES, "service account"])
def node(request, cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", cloud.environment["AWS_CA_BUNDLE"])
    monkeypatch.setattr("gpuflow.training.runner.objects.PART_BYTES", SMALLEST_PART)
    monkeypatch.setattr("gpuflow.training.runner.objects._PAUSES", [0])
    store = open_store(STORES.get(request.param, STORES["gcp"]))
    run = made_up_run(store)

    launch, until = launch_for(run, 1, "check", {"a": 0}), time.time() + HOUR

    def grant():
        if request.param in STORES:
            return store.grant(launch.keys.scope, until)
        bound = bound_grant("bucket/ours", launch.keys.scope, until, "ours@p")
        return replace(bound, credentials={"token": "granted/ours@p"})

    access, host = open_access(store, launch, grant), NodeInfo(0, "", 0, 0, str(tmp_path), "", {})
    bucket = BucketStorage(launch, host, access.grant, store.location, access.sizes)
    yield SimpleNamespace(store=store, keys=launch.keys, grant=access.grant, bucket=bucket)
    run.lease.release()


def test_files_of_any_size_and_name_go_both_ways(node, cloud, tmp_path):
    folder, sizes = node.keys.checkpoints, {"empty": 0, "a b/é+[?]#%": 9, "large": 11 << 20}
    for name, size in sizes.items():
        (tmp_path / "sent").write_bytes(content := os.urandom(size))
        node.bucket.upload(tmp_path / "sent", f"{folder}/{name}")
        node.bucket.download(f"{folder}/{name}", tmp_path / "back")
        assert (tmp_path / "back").read_bytes() == content
    assert node.bucket.sizes(folder) == node.store.sizes(folder) == sizes
    assert node.bucket.read(f"{folder}/absent") is None
    with pytest.raises(FileNotFoundError):
        node.bucket.download("shards/absent", tmp_path / "back")
    node.bucket.delete(folder)
    assert (node.bucket.children(folder), sum(node.store.sizes(folder).values())) == ([], 0)


def test_a_grant_reaches_no_other_key_and_ends_with_the_deadline(node, cloud):
    own = node.keys.attempt.partition("/jobs")[0]
    theirs = "runs/other/model/weights", f"{own}-2/model/weights", "models/test/promotions/1"
    private = f"{own}/record.json", f"{own}/pulumi.json", f"{node.keys.attempt}/launch.json"
    inputs = "shards/a", node.keys.dataset
    for key in (*theirs, *private, *inputs):
        node.store.write(key, b"as it was")
    # As the user's code could, with any of the grant's URLs.
    for url in node.grant.urls.values():
        objects = Objects(replace(node.grant, urls={"": url}), "the store", time.time)
        for key in (*theirs, *private):
            with pytest.raises(Refused):
                objects.get(key)
        for key in (*theirs, *private, *inputs):
            with pytest.raises(Refused):
                objects.put(key, b"changed")
    assert [node.bucket.read(key) for key in inputs] == [b"as it was"] * 2

    cloud.clock_ahead = HOUR - 300
    node.bucket.write(f"{node.keys.model}/late", b"")
    cloud.clock_ahead = HOUR + 5
    with pytest.raises(Refused) as refusal:
        node.bucket.write(f"{node.keys.model}/too-late", b"")
    assert "granted" not in f"{refusal.value} {node.grant}"


def test_the_buckets_policy_keeps_only_the_bindings_that_still_count(cloud):
    from gpuflow.training.formats.grant import Scope

    policy, scope = cloud.apis["iam"].policies["bucket"], Scope([], ["runs/a/"])
    policy["bindings"] = [theirs := {"role": "roles/viewer", "members": ["deleted:user:x"]}]
    bound_grant("bucket/ours", scope, time.time() - 5, "over@p")
    for _ in range(2):
        bound_grant("bucket/ours", scope, 2**32, "live@p")
    kept, ours = cloud.apis["iam"].policies["bucket"]["bindings"]
    assert (kept, ours["members"]) == (theirs, ["serviceAccount:live@p"])
