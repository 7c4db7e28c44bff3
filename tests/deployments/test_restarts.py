"""A deployed run outlives a restart of Prefect's API, and one of its own process."""

import signal
import time

import psutil
import pytest

from gpuflow.core.run.record import load_record, run_ids
from support.command import Command
from support.prefect_api import Api
from support.servers import FEWER_SERVICES, free_port, prefect_server
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.long]

WORK = """
echo >>{0}/starts; echo 1 >"$GPUFLOW_CHECKPOINT_DIR/state"
until [ -e {0}/go ]; do sleep 0.2; done; echo 1 >"$GPUFLOW_OUTPUT_DIR/model"
"""
NAME = "distributed-training/test"


@pytest.fixture
def job(tmp_path, store):
    (tmp_path / "code").mkdir()
    return {"store": store.location, "train": {"command": WORK.format(tmp_path), "workdir": "code"}}


@pytest.mark.timeout(900)
def test_a_run_goes_on_through_a_restart_of_the_api_that_loses_its_slot(job, home, store, tmp_path):
    settings, port = (*FEWER_SERVICES, f"PREFECT_HOME={tmp_path}/prefect"), free_port()
    api = Api(url := f"http://127.0.0.1:{port}/api")
    with Command(home, tmp_path, PREFECT_API_URL=url) as gpuflow:
        with prefect_server(*settings, port=port):
            serving = gpuflow.start("serve", gpuflow.job(job), "--reap-every", "1h")
            serving.until(lambda: api.deployment(NAME))
            flow_run = api.start(NAME)
            serving.until_said("Stored checkpoint 1")
        # Prefect itself would renew the slot after 225 seconds.
        renewed_at = time.time() + 250
        time.sleep(30)
        with prefect_server(*settings, port=port):
            time.sleep(renewed_at - time.time())
            (tmp_path / "go").touch()
            serving.until(lambda: api.state(flow_run) != "Running")
            assert api.state(flow_run) == "Completed", serving.stderr
            assert (tmp_path / "starts").read_text() == "\n"
            following = api.start(NAME)
            serving.until(lambda: api.state(following) == "Completed")
            serving.process.send_signal(signal.SIGINT)
            serving.process.wait(60)
            wait_for(lambda: not gpuflow.processes())
    assert [load_record(store, each).status for each in run_ids(store)] == ["completed"] * 2


@pytest.mark.parametrize("way", ["reschedule", "killed"])
def test_a_flow_run_that_is_started_again_joins_its_run(job, gpuflow, api, store, tmp_path, way):
    from prefect.workers.process import ProcessWorker

    template = ProcessWorker.get_default_base_job_template()
    api.post("work_pools/", name=way, type="process", base_job_template=template)
    gpuflow("deploy", gpuflow.job(job), "--pool", way)
    # As in the pod of a Kubernetes worker.
    gpuflow.env["PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"] = way
    first = gpuflow.prefect("flow-run", "execute", flow_run := api.start(NAME))
    first.until_said("Stored checkpoint 1")
    if way == "killed":
        pod = psutil.Process(first.process.pid)
        for process in (pod, *pod.children(recursive=True)):
            if "prefect" in " ".join(process.cmdline()):
                process.kill()
    first.process.send_signal(signal.SIGTERM)
    first.process.wait(60)
    (run_id,) = run_ids(store)
    if way != "killed":
        assert "no abandoned runs" in gpuflow("reap").stdout

    second = gpuflow.prefect("flow-run", "execute", flow_run)
    second.until_said("Training has carried on meanwhile")
    (tmp_path / "go").touch()
    second.ends()
    assert (api.state(flow_run), (tmp_path / "starts").read_text()) == ("Completed", "\n")

    api.post(f"flow_runs/{flow_run}/set_state", state={"type": "SCHEDULED"}, force=True)
    gpuflow.prefect("flow-run", "execute", flow_run).ends()
    record = load_record(store, *run_ids(store))
    assert (record.run_id, record.version, record.torn_down) == (run_id, 1, True)
    assert api.state(flow_run) == "Completed"
