"""`gpuflow deploy` and `prefect deploy`, with a real process worker."""

import json
import shutil
import signal
import uuid
from importlib.resources import files

import psutil
import pytest

from gpuflow.core import BadInput, Job
from gpuflow.core.run.record import load_record, run_ids
from gpuflow.core.store import open_store, store_id
from gpuflow.deployments.pools import deploy_jobs
from support.command import EXAMPLES, ROOT
from support.waiting import wait_for

pytestmark = pytest.mark.slow

SCRIPT = """#!/bin/sh
echo saved >"$GPUFLOW_CHECKPOINT_DIR/state"
echo "the token is $TOKEN"
sleep "$1"
echo "{\\"pool\\": $FROM_POOL}" >"$GPUFLOW_OUTPUT_DIR/metrics.json"
"""


@pytest.fixture
def pools(api):
    def create(kind="process", **more):
        from prefect.workers.process import ProcessWorker

        name, template = f"pool-{uuid.uuid4().hex}", ProcessWorker.get_default_base_job_template()
        template["variables"]["properties"] |= more
        api.post("work_pools/", name=name, type=kind, base_job_template=template)
        return name

    return create


def start_worker(gpuflow, pool):
    (elsewhere := gpuflow.cwd / uuid.uuid4().hex).mkdir()
    gpuflow.env["PREFECT_WORKER_QUERY_SECONDS"] = "1"
    return gpuflow.prefect("worker", "start", "--pool", pool, cwd=elsewhere)


def stop(worker):
    worker.process.send_signal(signal.SIGTERM)
    worker.process.wait(60)


@pytest.mark.long
def test_a_worker_gets_the_code_and_its_sigterm_blocks_nothing_and_leaves_nothing(
    gpuflow, api, pools, tmp_path
):
    (code := tmp_path / "code").mkdir()
    (code / "train.sh").write_text(SCRIPT)
    store, pool = open_store(str(tmp_path / "shared")), pools()
    document = {
        "name": "pooled",
        "store": store.location,
        "train": {"command": "sh train.sh", "args": "600", "workdir": code},
        "environment": {"secrets": {"TOKEN": "env:TOKEN"}},
    }
    variable = "--job-variable", 'env.FROM_POOL="7"'
    deployed = gpuflow("deploy", gpuflow.job(document), "--pool", pool, *variable)
    assert "the variable TOKEN" in deployed.stderr
    shutil.rmtree(code)
    gpuflow.env["TOKEN"] = "planted-token"

    worker, name = start_worker(gpuflow, pool), "distributed-training/pooled"
    stranded = api.start(name)
    worker.until(lambda: any("manifest" in key for key in store.sizes("runs")))
    family = psutil.Process(worker.process.pid).children(recursive=True)
    stop(worker)
    assert not psutil.wait_procs(family, timeout=60)[1]
    (run_id,) = run_ids(store)
    assert (api.state(stranded), load_record(store, run_id).torn_down) == ("Running", False)
    assert gpuflow.processes()

    worker = start_worker(gpuflow, pool)
    short = "--param", 'overrides={"train.args": "0"}', "--watch", "--watch-interval", "1"
    waiting = gpuflow.prefect("deployment", "run", name, *short)
    worker.until(lambda: api.runs("distributed-training", "AwaitingConcurrencySlot"))
    reaper = api.start(f"reaper/store-{store_id(store)}")
    waiting.ends()
    assert (api.state(reaper), api.state(stranded)) == ("Completed", "Crashed")
    stop(worker)
    first, second = (load_record(store, each) for each in run_ids(store))
    assert (first.status, first.torn_down, second.metrics) == ("failed", True, {"pool": 7})
    in_prefect = str(api.all_about(second.flow_run_id))
    assert ("the token is ***" in in_prefect, "planted-token" in in_prefect) == (True, False)
    wait_for(lambda: not gpuflow.processes())


@pytest.mark.long
def test_prefects_own_deploy_takes_our_prefect_yaml(gpuflow, api, pools, tmp_path):
    store, pool = open_store(str(tmp_path / "shared")), pools()
    gpuflow.env |= {"GPUFLOW_POOL": pool, "GPUFLOW_STORE": store.location, "PWD": str(ROOT)}
    arguments = "--no-prompt", "deploy", "--all", "--prefect-file", "deployments/prefect.yaml"
    gpuflow.prefect(*arguments, cwd=ROOT).ends()
    worker = start_worker(gpuflow, pool)
    for name in ("distributed-training/pumps", "reaper/pumps"):
        gpuflow.prefect("deployment", "run", name, "--watch", "--watch-interval", "1").ends()
    stop(worker)
    assert load_record(store, *run_ids(store)).metrics["accuracy"] > 0.7


@pytest.mark.long
def test_what_workers_could_not_run_is_refused(in_process, api, pools, tmp_path):
    job = Job(name="refused", data={"source": "sklearn:digits"})
    in_folder = job.model_copy(update={"store": str(tmp_path / "store")})
    for wanted, pool, variables, cause in [
        (job, pools(), {}, "each worker would keep its own"),
        (in_folder, pools("docker"), {}, "docker pool has a disk of its own"),
        (in_folder, pools(), {"image": "a"}, "has no job variable image"),
        (in_folder, "absent", {}, "has no work pool absent"),
    ]:
        with pytest.raises(BadInput, match=cause):
            deploy_jobs([wanted], pool, variables, 300)
    assert api.deployment("distributed-training/refused") is None


def template_of(kind):
    """Prefect's own, which it ships for its UI."""
    views = files("prefect.server.api") / "collections_data/views/aggregate-worker-metadata.json"
    workers = {k: v for each in json.loads(views.read_text()).values() for k, v in each.items()}
    return workers[kind.removesuffix(":push")]["default_base_job_configuration"]


@pytest.mark.parametrize(
    ("kind", "limit", "given", "outcome"),
    [
        ("cloud-run-v2", "30h", {}, {"timeout": 109_800}),
        ("cloud-run-v2:push", "2h", {"timeout": 20_000}, {"timeout": 20_000}),
        ("vertex-ai", "2h", {}, {"maximum_run_time_hours": 3}),
        ("kubernetes", None, {}, {}),
        ("cloud-run", "2h", {}, "would stop the flow after 1h"),
        ("cloud-run-v2:push", "24h", {}, "would stop the flow after 24h"),
        ("cloud-run-v2", "2h", {"timeout": 600}, "would stop the flow after 10m"),
        ("vertex-ai", None, {}, "Set limits.max_duration"),
        ("kubernetes", "2h", {"image": None}, "image, which has no gpuflow"),
        ("cloud-run-v2", "2h", {"image": None}, "image, which has no gpuflow"),
    ],
)
def test_a_pools_time_limit_and_image_are_set_or_refused(
    in_process, api, bucket, kind, limit, given, outcome
):
    template, name = template_of(kind), uuid.uuid4().hex
    template["variables"].pop("required", None)
    api.post("work_pools/", name=name, type=kind, base_job_template=template)
    sections = {"data": {"source": "sklearn:digits"}, "limits": {"max_duration": limit}}
    job = Job(name=name, store=f"{bucket}/store", **sections)
    variables = {k: v for k, v in ({"image": "ours"} | given).items() if v}
    if isinstance(outcome, str):
        with pytest.raises(BadInput, match=outcome):
            deploy_jobs([job], name, variables, 300)
        assert api.deployment(f"distributed-training/{name}") is None
        return
    deploy_jobs([job], name, variables, 300)
    assert api.deployment(f"distributed-training/{name}")["job_variables"] == variables | outcome


@pytest.mark.long
def test_every_example_deploys_with_an_image_and_a_redeploy_drops_the_schedule(
    in_process, api, pools, bucket
):
    pool, settings = pools("docker", image={"type": "string"}), {"store": f"{bucket}/store"}
    paths = [*EXAMPLES.glob("*.yaml"), EXAMPLES / "script/job.yaml"]
    jobs = [Job.load(file, settings | {"name": f"example-{n}"}) for n, file in enumerate(paths)]
    weekly = Job.load(paths[0], settings | {"name": "example-0", "schedule": "0 3 * * 1"})
    deploy_jobs([weekly], pool, {"image": "old"}, 300)
    assert api.deployment("distributed-training/example-0")["schedules"]
    deploy_jobs(jobs, pool, {"image": "ours:1"}, 300)
    for job in jobs:
        name = f"distributed-training/{job.name}"
        found = api.deployment(name)
        assert (found["job_variables"], found["schedules"]) == ({"image": "ours:1"}, [])
        assert Job(**api.get(f"flow_runs/{api.start(name)}")["parameters"]["job"]) == job


@pytest.mark.long
def test_a_job_moves_from_a_pool_to_serve_and_back_with_nothing_left_over(
    in_process, gpuflow, api, pools, tmp_path
):
    document = {"name": "moved", "store": tmp_path / "store", "data": {"source": "sklearn:digits"}}
    path, pool, name = gpuflow.job(document), pools(), "distributed-training/moved"
    weekly = Job.load(path, {"schedule": "0 3 * * 1"})
    deploy_jobs([weekly], pool, {"env": {"TEAM": "a"}}, 300)

    serving = gpuflow.start("serve", path)
    serving.until(lambda: api.deployment(name)["status"] == "READY")
    served = api.deployment(name)
    assert [served[key] for key in ("work_pool_name", "job_variables")] == [None, {}]
    assert (served["schedules"], served["parameters"]["shipment"]) == ([], None)
    stop(serving)
    assert api.deployment(name)["paused"]

    deploy_jobs([weekly], pool, {}, 300)
    found = api.deployment(name)
    assert (found["paused"], found["work_pool_name"]) == (False, pool)
    assert found["schedules"][0]["active"]
