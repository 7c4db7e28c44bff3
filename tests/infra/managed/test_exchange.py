"""The files through which a managed job and its controller talk."""

import hashlib
import json
from pathlib import Path

import pytest

from gpuflow.core import GpuflowError
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.store import keys, open_store
from gpuflow.infra.targets.mirror import Mirror
from gpuflow.training.formats.checkpoints import Checkpoint, SavedFile
from support.cloud.ledger import Refusal
from support.waiting import wait_for


def test_a_manifest_or_a_description_that_is_seen_half_written_is_waited_for(store, tmp_path):
    volume = open_store(str(tmp_path / "volume"))
    mirror, saved = (
        Mirror(store, volume, "run", confirm=lambda: None),
        Checkpoints(volume, "run").begin(Checkpoint([], 7)),
    )
    files = {f"{saved.folder}/manifest.json": saved.manifest()}
    files[keys.model_description("run")] = json.dumps({"run_id": "run"}).encode()
    for length in (9, None):
        for key, content in files.items():
            volume.write(key, content[:length])
        mirror.fetch_checkpoint()
        mirror.fetch_all(has_succeeded=False)
        assert all(map(volume.read, files))
        assert [store.read(key) for key in files] == [None if length else c for c in files.values()]


@pytest.mark.slow
def test_nothing_that_a_node_has_named_is_fetched_to_outside_the_runs_folder(bucket, store, said):
    import boto3

    volume, climbing = open_store(f"{bucket}/staged"), "../../../../../escaped"
    file = SavedFile(0, climbing, 0, hashlib.sha256().hexdigest())
    saved = Checkpoints(volume, "run").begin(Checkpoint([file], 7))
    volume.write(f"{saved.folder}/manifest.json", saved.manifest())
    volume.write(keys.model_description("run"), b'{"run_id": "run"}')
    for key in (saved.key(file), f"runs/run/model/{climbing}"):
        boto3.client("s3").put_object(Bucket=bucket[5:], Key=f"staged/{key}", Body=b"")
    Mirror(store, volume, "run", confirm=lambda: None).fetch_all(has_succeeded=True)
    assert store.sizes("runs/run").keys() == {"model/gpuflow.json"}
    assert [line for line in said if "leads out of" in line] == said and len(said) == 2
    assert not list(Path(store.location).parents[1].rglob("escaped"))


@pytest.mark.slow
def test_the_users_code_descends_from_the_platforms_process(databricks, said):
    """Databricks lets a process into /Volumes by its ancestors."""
    command = """
    at=$$; while [ "$at" -gt 1 ]; do
        tr '\\0' ' ' </proc/$at/cmdline | grep -o 'python /Volumes/.*/start[.]py' || true
        at=$(sed -n 's/^PPid:.//p' /proc/$at/status)
    done
    """
    databricks.run(command)
    assert said.has("/start.py")


@pytest.mark.slow
def test_a_run_that_has_made_no_job_is_not_in_doubt_whatever_fails_later(platform, cloud):
    def lock_out(_):
        for event in ("listing", "browsing"):
            cloud.on(event, refusal, times=999)
        raise refusal

    refusal = Refusal(403, "PERMISSION_DENIED", "No")
    cloud.on("submitting", lock_out)
    with pytest.raises(GpuflowError, match="refused access") as end:
        platform.run()
    assert (end.value.exit_code, end.value.result.torn_down, end.value.result.cost) == (1, True, 0)


@pytest.mark.slow
@pytest.mark.long
def test_with_no_controller_vertexs_restarts_train_no_more_and_keep_the_error(vertex, cloud, said):
    from gpuflow.core.job.schema import job_from
    from gpuflow.flows.training import attach, train

    command = """
    [ "$GPUFLOW_NODE_RANK" = 1 ] || exec sleep 600
    echo >>/shared/starts; until [ -e /shared/go ]; do sleep 0.1; done; echo last words; exit 7
    """
    run_id = train(job_from(vertex.document(command, nodes=2)), detach=True).run_id
    (vertex.shared / "go").touch()
    wait_for(lambda: cloud.jobs[0].phase == "failed", seconds=120)
    with pytest.raises(GpuflowError, match="last words"):
        attach(run_id, vertex.store.location)
    assert ((vertex.shared / "starts").read_text(), len(cloud.jobs)) == ("\n", 1)


@pytest.mark.slow
@pytest.mark.long
def test_a_workers_last_line_is_kept_though_the_first_nodes_exit_ends_it(vertex, said):
    vertex.run('[ "$GPUFLOW_NODE_RANK" = 0 ] || { sleep 3; echo last words; }', nodes=2)
    assert said.has("last words")
