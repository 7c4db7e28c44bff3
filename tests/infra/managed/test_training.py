"""The same trainer and scripts, in jobs whose commands really run."""

import json
import shutil

import pytest

from gpuflow.core import GpuflowError, Job
from gpuflow.core.job.schema import job_from
from gpuflow.core.registry.versions import Versions
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.flows.training import resume, train
from support.command import EXAMPLES
from support.faults import FaultyJob
from support.wheels import write_wheel

pytestmark = pytest.mark.slow

DIGITS = {"data": {"source": "sklearn:digits"}, "train": {"epochs": 8, "batch_size": 16}}


@pytest.mark.long
def test_three_replicas_train_on_vertex(vertex, cloud, said):
    result = vertex.run(nodes=3, **DIGITS)
    assert result.metrics["accuracy"] > 0.9
    assert sum(map(sum, result.confusion)) == 351
    assert [node.address for node in result.nodes] == [host.address for host in cloud.jobs[0].hosts]
    assert vertex.stored(result, "model/model.safetensors")
    assert result.job_id == cloud.jobs[0].entry.id
    assert said.has(f"console: {result.links['console']}")
    assert said.has("epoch 8/8")
    assert not vertex.store.sizes(f"runs/{result.run_id}/jobs")
    assert not cloud.left


@pytest.mark.long
def test_two_spark_executors_train_on_a_cluster_that_pulumi_makes(databricks, cloud, said):
    if not shutil.which("java"):
        pytest.skip("Spark needs Java 17")
    shutil.copytree(EXAMPLES / "table" / "pumps", databricks.shared / "Volumes/main/ml/work/pumps")
    job = {
        "data": {"source": "/Volumes/main/ml/work/pumps", "label": "state", "drop": "serial"},
        "train": {"epochs": 20, "batch_size": 16},
    }
    result = databricks.run(nodes=2, target={"cluster": "all_purpose"}, **job)
    assert result.metrics["accuracy"] > 0.7
    assert said.has("Training on the CPU, in 2 processes")
    (cluster,) = (each for each in cloud.entries if each.kind == "Cluster")
    assert (cluster.inputs["autoterminationMinutes"], cluster.state) == (10, "gone")
    assert result.links["cluster"].endswith(cluster.id)
    assert databricks.stored(result, "model/model.safetensors")
    assert Checkpoints(databricks.store, result.run_id).newest_complete().checkpoint.step > 0
    assert not list(databricks.shared.glob("Volumes/*/*/*/gpuflow-*/runs/*"))
    assert not said.has("destroy failed")


@pytest.mark.long
def test_own_code_gets_its_data_requirements_and_secrets_and_is_evaluated(
    platform, cloud, said, tmp_path, monkeypatch
):
    monkeypatch.setenv("PLANTED", "hunter2-planted")
    (tmp_path / "data").write_text("a sample")
    write_wheel(tmp_path / "wheels", "in_house", "1.0")
    (tmp_path / "requirements.txt").write_text("--no-index\n--find-links ./wheels\nin_house")
    (tmp_path / "code" / "score.py").write_text(
        "import os, pathlib; out = pathlib.Path(os.environ['GPUFLOW_OUTPUT_DIR'])\n"
        "(out / 'metrics.json').write_text('{\"parts\": %d}' % len(list(out.glob('seen-*'))))"
    )
    command = """
        python -c 'import in_house, numpy' && echo "token $TOKEN" && [ ${#TOKEN} = 15 ] &&
        ! grep -rq "$TOKEN" /gcs/ /Volumes/ &&
        cp "$GPUFLOW_DATA_DIR/data" "$GPUFLOW_OUTPUT_DIR/seen-$GPUFLOW_NODE_RANK"
    """
    nodes = 2 if platform.kind == "vertex" else 1
    result = platform.run(
        command,
        nodes,
        target={"service_account": "job@p.example.com"} if platform.kind == "vertex" else {},
        data={"source": str(tmp_path / "data")},
        evaluate={"script": str(tmp_path / "code" / "score.py")},
        environment={
            "requirements": str(tmp_path / "requirements.txt"),
            "secrets": {"TOKEN": "env:PLANTED"},
        },
    )
    assert (result.metrics, platform.stored(result, "model/seen-0")) == (
        {"parts": nodes},
        b"a sample",
    )
    assert (said.has("token ***"), said.has("hunter2")) == (True, False)
    assert "hunter2" not in json.dumps(cloud.jobs[0].entry.inputs)
    assert [each.state for each in cloud.entries if "Secret" in each.kind] == ["gone"]


@pytest.mark.long
@pytest.mark.parametrize("platform", ["vertex"], indirect=True)
def test_a_restarted_job_resumes_from_its_checkpoint(platform, cloud, said):
    command = """
        cd "$GPUFLOW_CHECKPOINT_DIR"
        [ -e state-0 ] && exec cp state-* "$GPUFLOW_OUTPUT_DIR"
        echo kept > "state-$GPUFLOW_NODE_RANK" && sleep 600
    """
    cloud.on(
        "asking", lambda _: cloud.jobs[0].restart(), when=lambda _: said.has("Stored checkpoint")
    )
    # An image with no torch.
    own = {"nodes": 2, "target": {"image": "tensorflow"}} if platform.kind == "vertex" else {}
    result = platform.run(command, **own)
    assert platform.stored(result, "model/state-0") == b"kept\n"
    assert said.has("The platform has restarted")
    assert (len(cloud.jobs), result.recoveries) == (1, 0)


@pytest.mark.long
@pytest.mark.parametrize("platform", ["databricks"], indirect=True)
def test_the_programs_own_error_ends_the_run_and_a_resume_finds_its_checkpoint(platform, cloud):
    command = """
        cd "$GPUFLOW_CHECKPOINT_DIR"
        [ -e state ] && exit
        [ "$GPUFLOW_NODE_RANK" = $((GPUFLOW_NUM_NODES - 1)) ] || sleep 600
        echo 1 >state && sleep 1 && echo no such layer && exit 7
    """
    with pytest.raises(
        GpuflowError, match=r"(worker-0|driver) failed \(exit 7\):\nno such layer"
    ) as end:
        platform.run(command, 2 if platform.kind == "vertex" else 1)
    assert (len(cloud.jobs), cloud.left) == (1, [])
    assert resume(end.value.result.run_id, platform.store.location).status == "completed"


@pytest.mark.long
def test_a_killed_rank_leads_to_another_job_and_the_same_bits(
    vertex, cloud, impatient, undisturbed
):
    cloud.on("starting", lambda entry: setattr(entry.outputs["job"], "retries", 0), "Job")
    environment = {"env": {"FAULTS": "/shared", "OMP_NUM_THREADS": 1}}
    sections = {"store": vertex.store.location, "environment": environment}
    job = FaultyJob(impatient, "average", vertex.shared, **sections)
    target = json.dumps(cloud.target("vertex", nodes=2))
    run = impatient("run", job.plan("kill").path, "--set", f"target={target}", "--json")
    assert "Continuing from the checkpoint of step 28" in run.stderr
    weights = vertex.store.read(f"runs/{run.json['run_id']}/model/model.safetensors")
    assert (weights, len(cloud.jobs)) == (undisturbed("average"), 2)


@pytest.mark.long
def test_a_script_runs_under_torchrun_with_one_replica(vertex, cloud):
    changes = {"target": cloud.target("vertex"), "store": vertex.store.location}
    assert train(Job.load(EXAMPLES / "script" / "job.yaml", changes)).metrics["accuracy"] > 0.8


@pytest.mark.long
def test_near_its_deadline_a_job_saves_and_stops_with_no_help(vertex, cloud, monkeypatch):
    monkeypatch.setattr("gpuflow.core.run.budget.Budget.last_moments", lambda _: (0, 2**40))
    endless = {"epochs": 10**6, "lr": 0.001, "checkpoint": {"every": "1h"}}
    with pytest.raises(GpuflowError, match="max_duration") as end:
        vertex.run(**DIGITS | {"train": endless})
    assert Checkpoints(vertex.store, end.value.result.run_id).newest_complete()


@pytest.mark.long
def test_a_silent_job_is_hung(vertex, cloud):
    with pytest.raises(GpuflowError, match=r"(?s)taken to be hung.*recoveries is used up"):
        vertex.run("sleep 600", limits={"stall": "1s", "recoveries": 1})
    assert len(cloud.jobs) == 2


def test_a_missing_gpu_fails_the_job_before_it_trains(vertex):
    with pytest.raises(GpuflowError, match="main-0: It has 0 of the 1 GPUs") as end:
        vertex.run("touch /shared/trained", target={"machine": "g2-standard-8"})
    assert "train" not in end.value.result.stages
    assert not (vertex.shared / "trained").exists()


@pytest.mark.parametrize(
    "work",
    [
        {"notebook": "/Workspace/fit", "args": ["lr=1"]},
        {"main_class": "Fit", "args": "$GPUFLOW_OUTPUT_DIR"},
    ],
)
def test_a_notebook_or_jar_runs_on_a_cluster_of_the_users_which_stays(databricks, cloud, work):
    from support.cloud.databricks import HOST

    theirs = databricks.api.entry_for(cloud, "Cluster", {"numWorkers": 0}, {"host": HOST})
    cloud.add(theirs)
    target = {
        "cluster": theirs.id,
        "machine": None,
        "gpus": 0,
        "libraries": [{"jar": "/Volumes/a.jar"}],
    }
    assert databricks.run(target=target, train=work).metrics == {"score": 1}
    assert (cloud.left, theirs.tags) == ([theirs], {})
    with pytest.raises(GpuflowError, match="is sure to have 0 workers"):
        databricks.run(nodes=2, target=target, train=work)


@pytest.mark.long
@pytest.mark.parametrize("platform", ["databricks"], indirect=True)
def test_a_script_is_given_the_champion(platform):
    command = 'echo x$(cat "$GPUFLOW_CHAMPION_DIR/name") >"$GPUFLOW_OUTPUT_DIR/name"'
    document = platform.document(command)
    assert train(job_from(document | {"target": {"kind": "local"}})).version == 1
    second = train(job_from(document), {"train.warm_start": True})
    assert platform.stored(second, "model/name") == b"xx\n"
    assert not list(platform.shared.glob("Volumes/*/*/*/gpuflow-*/runs/*"))


@pytest.mark.long
def test_the_champion_is_scored_in_the_job_and_a_later_one_here(vertex, said, monkeypatch):
    job = job_from(vertex.document(**DIGITS, gate={"compare": {"metric": "f1", "tolerance": 1}}))
    train(job, {"target": {"kind": "local"}, "train.max_steps": 5})
    second = train(job, {"data.split.fraction": 0.1})
    assert (second.verdict.champion, second.verdict.same_data) == (1, True)
    assert not said.has("Scoring the new champion")

    def roll_back(_):
        versions = Versions(vertex.store, "test")
        assert versions.promote(1, versions.last_promotion(), "hand")

    monkeypatch.setattr("gpuflow.tasks.evaluate.attach_scores", roll_back)
    third = train(job, {"data.split.fraction": 0.1})
    assert said.has("Scoring the new champion, version 1, on this machine")
    assert third.verdict.champion_metrics == second.verdict.champion_metrics


def test_an_own_image_finds_the_driver_that_vertex_mounts(vertex):
    command = 'echo "$PATH:$LD_LIBRARY_PATH" >"$GPUFLOW_OUTPUT_DIR/paths"'
    paths = vertex.stored(vertex.run(command, target={"image": "mine"}), "model/paths").decode()
    assert {"/usr/local/nvidia/bin", "/usr/local/nvidia/lib64"} < set(paths.strip().split(":"))
    assert "::" not in paths


@pytest.mark.parametrize("cluster", ["job", pytest.param("all_purpose", marks=pytest.mark.long)])
def test_a_sign_in_by_databrickscfg_lasts_the_whole_run(
    databricks, cloud, tmp_path, monkeypatch, cluster
):
    from support.cloud.databricks import HOST

    (tmp_path / "cfg").write_text(f"[DEFAULT]\nhost = {HOST}\ntoken = token\n")
    monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(tmp_path / "cfg"))
    monkeypatch.delenv("DATABRICKS_HOST")
    monkeypatch.delenv("DATABRICKS_TOKEN")
    databricks.api.needs_profile = True
    assert databricks.run(target={"cluster": cluster}).status == "completed"
    assert not cloud.left
    with pytest.raises(GpuflowError, match="cannot configure default credentials"):
        databricks.run(target={"host": "other.cloud.databricks.com"})


@pytest.mark.models
def test_a_language_models_image_is_given_the_libraries_and_a_folders_weights(vertex, tmp_path):
    from support.language import tickets, tiny_model, write_rows

    result = vertex.run(
        nodes=2,
        data={"source": str(write_rows(tmp_path / "rows.jsonl", tickets(120)))},
        model={"name": f"hf:{tiny_model(tmp_path / 'base')}"},
        train={"lr": 0.01, "epochs": 8, "batch_size": 4},
    )
    assert result.verdict.passed and vertex.stored(result, "requirements.zip")
    assert vertex.stored(result, "model/base/model.safetensors")
