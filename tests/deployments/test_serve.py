"""`gpuflow serve`, with Prefect's own runner, scheduler and command."""

import re
import signal
import threading

import pytest

from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.run.record import load_record
from support.command import Command
from support.prefect_api import Api
from support.servers import free_port
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_with_no_server_it_starts_one_and_runs_by_hand_and_by_the_clock(home, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "data").write_text("a sample")
    document = {
        "data": {"source": "data"},
        "train": {"command": "true", "workdir": "code"},
        "schedule": {"cron": "* * * * *", "timezone": "Asia/Kolkata"},
    }
    with Command(home, tmp_path, PREFECT_HOME=str(tmp_path / "prefect")) as gpuflow:
        job = gpuflow.job(document)
        serving = gpuflow.start("serve", job, "--port", free_port(), "--reap-every", "1m")
        serving.until_said("prefect deployment run distributed-training/test --watch")
        url = gpuflow.env["PREFECT_API_URL"] = re.search(r"API_URL=(\S+)", serving.stderr)[1]
        api = Api(url)
        deployment = serving.until(lambda: api.deployment("distributed-training/test"))
        assert deployment["schedules"][0]["schedule"]["timezone"] == "Asia/Kolkata"
        assert deployment["global_concurrency_limit"]["limit"] == 1
        assert "Train" in deployment["parameter_openapi_schema"]["definitions"]
        watch = "--watch", "--watch-interval", "1"
        gpuflow.prefect("deployment", "run", "distributed-training/test", *watch).ends()
        skipped = serving.until(lambda: api.runs("distributed-training", "Skipped"))
        assert skipped[0]["auto_scheduled"]
        assert serving.until(lambda: api.runs("reaper", "Completed"))[0]["auto_scheduled"]

        # Nothing is new by now, and a run by hand trains all the same.
        by_hand = api.start("distributed-training/test", overrides={"limits.retries": 1})
        serving.until(lambda: api.state(by_hand) in ("Completed", "Skipped"))
        assert api.state(by_hand) == "Completed"
        serving.process.send_signal(signal.SIGTERM)
        serving.ends()
        wait_for(lambda: not gpuflow.processes())


def test_a_cancel_whose_deletes_outlast_prefects_30_seconds_leaves_nothing(
    gpuflow, api, cloud, store, tmp_path
):
    (tmp_path / "code").mkdir()
    document = {
        "name": "cancelled",
        "target": cloud.target("aws"),
        "train": {"command": 'echo 1 >"$GPUFLOW_CHECKPOINT_DIR/a"; sleep 600', "workdir": "code"},
        "environment": {"python": "/usr/bin/python3"},
    }
    serving = gpuflow.start("serve", gpuflow.job(document))
    serving.until(lambda: api.deployment("distributed-training/cancelled"))
    flow_run = api.start("distributed-training/cancelled")
    serving.until_said("Stored checkpoint 1")
    may_delete = threading.Event()
    cloud.on("deleting", lambda _: may_delete.wait(200), times=99)
    api.post(f"flow_runs/{flow_run}/set_state", state={"type": "CANCELLING"})

    serving.until(lambda: api.state(flow_run) == "Cancelled")
    run_id = gpuflow.only_run().name
    assert cloud.instances("running")
    serving.process.send_signal(signal.SIGINT)
    serving.process.wait(60)
    may_delete.set()
    wait_for(lambda: not gpuflow.processes(), seconds=240)
    record = load_record(store, run_id)
    assert (record.status, record.torn_down, cloud.left) == ("cancelled", True, [])
    assert Checkpoints(store, run_id).newest_complete()
