"""Submitting, following and ending a job, on both platforms."""

import itertools
import re
import time

import pytest

from gpuflow.core import GpuflowError
from gpuflow.core.errors import MayBeRunning
from gpuflow.core.job.schema import job_from
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.run.record import find_record
from gpuflow.core.store.bucket import BucketStore
from gpuflow.flows.training import attach, train
from gpuflow.infra.lifecycle.reaper import reap
from gpuflow.infra.targets.registry import session_for
from support.cloud.impatient import WAYS
from support.cloud.ledger import Refusal
from support.waiting import wait_for

pytestmark = pytest.mark.slow

PLACES = {
    "vertex": {"kind": "vertex", "project": "test-project", "region": "us-east1"},
    "databricks": {"kind": "databricks", "host": "", "profile": ""},
}
STATES = {
    "vertex": {
        "waiting": ["QUEUED", "PENDING", "PAUSED", "CANCELLING"],
        "running": ["RUNNING", "UPDATING"],
        "succeeded": ["SUCCEEDED"],
        "failed": ["FAILED", "EXPIRED", "PARTIALLY_SUCCEEDED"],
        "cancelled": ["CANCELLED"],
    },
    "databricks": {
        "waiting": [
            (each, None)
            for each in ("QUEUED", "PENDING", "BLOCKED", "WAITING_FOR_RETRY", "TERMINATING")
        ],
        "running": [("RUNNING", None)],
        "succeeded": [("TERMINATED", "SUCCESS")],
        "failed": [
            *(("TERMINATED", each) for each in ("FAILED", "TIMEDOUT", "SUCCESS_WITH_FAILURES")),
            *(("INTERNAL_ERROR", "FAILED"), ("SKIPPED", None)),
        ],
        "cancelled": [("TERMINATED", "CANCELED")],
    },
}


def job_of(entry):
    return entry.outputs["job"]


def test_every_state_is_understood_and_every_page_is_read(platform, cloud):
    from support.cloud.jobs import Job

    session, unended = session_for(PLACES[platform.kind]), set()
    for phase, states in STATES[platform.kind].items():
        for state in states:
            number = str(len(cloud.entries) + 1)
            id = f"projects/test-project/locations/us-east1/customJobs/{number}"
            id = id if platform.kind == "vertex" else number
            job = Job(cloud, platform.kind, id, {"run_name": "a=b"}, {"a": "b"}, "us-east1")
            job.state, job.entry.since = state, 0
            found = session.call_now(lambda account, id=id: account.status(id))
            assert found.status.phase == phase, state
            if phase in ("waiting", "running"):
                unended.add(id)
            else:
                job.entry.state = "gone"
    assert {each.id for each in session.call_now(lambda account: account.find("a", "b"))} == unended


def test_a_lost_reply_to_submit_and_then_an_outage_give_one_job(platform, cloud):
    cloud.on("created", Refusal(500, "INTERNAL", "The reply was lost"), "Job")
    for event, status in itertools.product(("asking", "listing"), (429, 503)):
        cloud.on(event, Refusal(status, "UNAVAILABLE", "Later"), times=2, when=lambda _: cloud.jobs)
    result = platform.run()
    assert (result.status, len(cloud.jobs), cloud.left) == ("completed", 1, [])


@pytest.mark.parametrize(
    ("platform", "status"), [("vertex", 429), ("databricks", 503)], indirect=["platform"]
)
@pytest.mark.chaos
def test_a_submit_that_is_put_off_is_made_again(platform, cloud, status):
    cloud.on("submitting", Refusal(status, "UNAVAILABLE", "Later"))
    assert (platform.run().status, len(cloud.jobs)) == ("completed", 1)


def test_from_pending_straight_to_failed_gives_the_providers_reason(platform, cloud):
    def fail(entry):
        job_of(entry).end("failed")
        # Vertex AI says why only later.
        time.sleep(0.7)
        job_of(entry).reason = "The image cannot be pulled"

    cloud.on("starting", fail, "Job")
    with pytest.raises(GpuflowError, match="the job is FAILED: The image cannot be pulled") as end:
        platform.run()
    assert (end.value.result.torn_down, len(cloud.jobs), cloud.left) == (True, 1, [])


@pytest.mark.chaos
def test_a_stock_out_quota_and_a_long_queue_lead_to_other_regions_and_platforms(
    vertex, cloud, said
):
    quota = Refusal(429, "RESOURCE_EXHAUSTED", "The following quota metrics exceed quota limits: x")
    cloud.on("submitting", quota)
    cloud.on(
        "starting",
        lambda e: job_of(e).end("failed", vertex.api.NO_CAPACITY),
        "Job",
        when=lambda e: e.region == "us-west1",
    )
    cloud.on("starting", lambda e: job_of(e).hold(), "Job", when=lambda e: e.region == "us-west2")
    target = {"regions": ["us-east1", "us-west1", "us-west2"], "create_timeout": "2s"}
    result = vertex.run(target=target, fallbacks=[cloud.target("databricks")])
    assert (result.status, result.target) == ("completed", "databricks")
    assert [job.phase for job in cloud.jobs] == ["failed", "cancelled", "succeeded"]
    for text in (
        "us-east1 is over your quota",
        "us-west1 has no capacity",
        "us-west2 has not started the job",
    ):
        assert said.has(text)
    assert not cloud.left


def test_a_job_that_is_cancelled_in_the_console_is_not_submitted_again(platform, cloud):
    cloud.on("starting", lambda entry: job_of(entry).cancel(), "Job")
    with pytest.raises(GpuflowError, match="cancelled outside gpuflow"):
        platform.run()
    assert len(cloud.jobs) == 1


@pytest.mark.chaos
def test_a_cancel_that_is_refused_is_exit_4_until_a_reap_finishes(platform, cloud, monkeypatch):
    monkeypatch.setattr("gpuflow.tasks.teardown._RETRIES", 0)
    cloud.on("starting", lambda entry: job_of(entry).hold(), "Job")
    cloud.on("deleting", Refusal(403, "PERMISSION_DENIED", "No"), "Job", times=1000)
    with pytest.raises(MayBeRunning, match=r"Not confirmed gone on .*: job "):
        platform.run(target={"create_timeout": "1s"})
    cloud.hooks.clear()
    assert [each.error for each in reap(platform.store)] == [None]
    assert not cloud.left


SAVING = """
    echo 1 > "$GPUFLOW_CHECKPOINT_DIR/step"
    until [ -e /shared/go ]; do sleep 0.1; done
"""
# A line that the controller prints, or an event on the platform.
MOMENTS = {
    "mid-submit": ("created", "Job"),
    "queued": r"Submitted the job",
    "train": r"Stored checkpoint 1",
    "teardown": r"\[teardown\] started",
}
SETUPS = {
    "vertex": ("vertex", {}),
    "job": ("databricks", {}),
    "all_purpose": ("databricks", {"cluster": "all_purpose"}),
}


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("setup", "moment", "way"),
    [
        ("vertex", "mid-submit", "SIGKILL"),
        ("job", "mid-submit", "SIGINT"),
        ("all_purpose", "queued", "SIGKILL"),
        ("vertex", "train", "SIGTERM"),
        ("job", "teardown", "exception"),
    ],
)
def test_however_the_controller_is_stopped_no_job_runs_and_no_cluster_remains(
    platforms, cloud, impatient, setup, moment, way
):
    kind, target = SETUPS[setup]
    platform, stopped = platforms(kind), []
    if moment == "teardown":
        (platform.shared / "go").touch()
    if isinstance(MOMENTS[moment], tuple):
        event, name = MOMENTS[moment]
        cloud.on(event, lambda _: stopped.append(run.process.send_signal(WAYS[way])), name)
    else:
        impatient.env |= {"STOP_AT": MOMENTS[moment], "STOP_SIGNAL": str(int(WAYS[way]))}
    run = impatient.start("run", impatient.job(platform.document(SAVING, target=target)))
    code = run.process.wait(300)
    assert stopped or "Stopping at" in run.stderr, run.stderr
    if way != "SIGKILL" and code != 4:
        assert not cloud.left, run.stderr
    assert code != 4 or (way, moment) == ("exception", "teardown"), run.stderr

    assert not any(each.error for each in reap(platform.store))
    assert cloud.left == []
    assert [job.phase for job in cloud.jobs] == [
        "succeeded" if moment == "teardown" else "cancelled"
    ]
    (run_id,) = platform.store.children("runs")
    assert find_record(platform.store, run_id).torn_down
    if re.search("Stored checkpoint", run.stderr):
        assert Checkpoints(platform.store, run_id).newest_complete()


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("platform", "command"), [("vertex", "resume"), ("databricks", "down")], indirect=["platform"]
)
def test_after_sigkill_a_resume_joins_the_job_and_down_cancels_it(
    platform, cloud, impatient, command
):
    run = impatient.start("run", impatient.job(platform.document(SAVING)))
    run.until_said("Stored checkpoint 1")
    (run_id,), where = platform.store.children("runs"), ("--store", platform.store.location)
    assert "gives no shell" in impatient("exec", run_id, *where, "--", "ls", code=2).stderr
    run.process.kill()
    run.process.wait()
    if command == "resume":
        (platform.shared / "go").touch()
    impatient(command, run_id, *where)
    assert [job.phase for job in cloud.jobs] == [
        "succeeded" if command == "resume" else "cancelled"
    ]
    assert not cloud.left


def test_a_volume_that_cannot_be_listed_does_not_pass_for_an_empty_one(cloud):
    volume = BucketStore("databricks://@/Volumes/main/ml/work")
    volume.write("model/inner/weights", b"12")
    assert (volume.sizes("model"), volume.sizes("absent")) == ({"inner/weights": 2}, {})
    cloud.on("browsing", Refusal(403, "PERMISSION_DENIED", "No"), when=lambda p: "inner" in p)
    with pytest.raises(GpuflowError, match="refused access"):
        volume.sizes("model")


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("platform", "by"), [("vertex", "reap"), ("databricks", "attach")], indirect=["platform"]
)
def test_a_detached_job_is_spared_and_then_finished(platform, cloud, by):
    command = 'until [ -e /shared/go ]; do sleep 0.2; done; echo 1 >"$GPUFLOW_OUTPUT_DIR/model"'
    result = train(job_from(platform.document(command)), detach=True)
    assert (result.status, list(reap(platform.store))) == ("running", [])
    (platform.shared / "go").touch()
    wait_for(lambda: cloud.jobs[0].phase == "succeeded")
    if by == "attach":
        attach(result.run_id, platform.store.location)
    assert [each.error for each in reap(platform.store)] == [None] * (by == "reap")
    record = find_record(platform.store, result.run_id)
    assert (record.status, record.version, record.torn_down) == ("completed", 1, True)
    assert (platform.stored(result, "model/model"), len(cloud.jobs)) == (b"1\n", 1)
