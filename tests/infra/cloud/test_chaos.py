"""Stops a real controller once in each stage, and then reaps. The simulation has the rest."""

import re
import time

import pytest

from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.run.record import find_record
from gpuflow.infra.lifecycle.reaper import reap
from support.cloud.impatient import WAYS

pytestmark = [pytest.mark.slow, pytest.mark.chaos]

# A line that the controller prints, or an event in the cloud.
MOMENTS = {
    "mid-create": ("creating", "Instance"),
    "reboot_and_verify": r"rebooting",
    "train": r"Stored checkpoint 2",
    "evaluate": r"\[evaluate\] started",
    "mid-destroy": ("deleting", "Subnet"),
}
SAVING = """
    for step in 1 2 3; do
        echo $step > "$GPUFLOW_CHECKPOINT_DIR/step"
        [ -e /shared/hurry ] || sleep 4
    done
    [ -e /shared/hurry ] || sleep 600
"""
CASES = [
    ("aws", "mid-create", "SIGKILL"),
    ("oci", "reboot_and_verify", "SIGINT"),
    ("gcp", "train", "SIGTERM"),
    ("aws", "evaluate", "exception"),
    ("gcp", "mid-destroy", "SIGKILL"),
]


@pytest.mark.parametrize(("kind", "moment", "way"), CASES)
def test_nothing_is_left_and_no_stored_checkpoint_is_lost(
    cloud, impatient, document, store, tmp_path, kind, moment, way
):
    (tmp_path / "data").write_text("a sample")
    if moment != "train":
        (cloud.network.shared / "hurry").touch()
    target = cloud.target(kind, gpu=True, nodes=2, **{"reservation": True} if kind != "oci" else {})
    job = impatient.job(document(target, SAVING, data={"source": tmp_path / "data"}))
    stopped = []

    def stop(entry):
        # While its owner lives, a reaper leaves the run and Pulumi's lock alone.
        spared = list(reap(store)) == [] and any(impatient.home.glob("pulumi/*/.pulumi/locks/*"))
        stopped.append(spared)
        run.process.send_signal(WAYS[way])
        # The cloud carries the request out all the same, after teardown has begun.
        time.sleep(0.5)

    if isinstance(MOMENTS[moment], tuple):
        event, name = MOMENTS[moment]
        cloud.on(event, stop, "Subnetwork" if (kind, name) == ("gcp", "Subnet") else name)
    else:
        impatient.env |= {"STOP_AT": MOMENTS[moment], "STOP_SIGNAL": str(int(WAYS[way]))}
    run = impatient.start("run", job)
    code = run.process.wait(300)
    assert stopped == [True] or "Stopping at" in run.stderr, run.stderr
    if way != "SIGKILL" and code != 4:
        assert not cloud.left, run.stderr
    assert code != 4 or (way == "exception" and moment == "mid-destroy"), run.stderr

    assert not any(each.error for each in reap(store))
    assert cloud.left == []
    assert all(int(each.tags["gpuflow-deadline"]) > time.time() for each in cloud.instances())
    assert store.children("clusters") == []
    for run_id in store.children("runs"):
        assert find_record(store, run_id).torn_down
        announced = max(map(int, re.findall(r"Stored checkpoint (\d+)", run.stderr)), default=0)
        newest = Checkpoints(store, run_id).newest_complete()
        assert announced <= (int(newest.folder[-6:]) if newest else 0)
        order = list(MOMENTS).index
        assert bool(announced) == (order(moment) >= order("train"))


@pytest.mark.parametrize("has_passphrase", [True, False])
def test_a_resume_joins_the_machines_of_a_killed_owner_or_without_its_passphrase_spares_them(
    cloud, impatient, document, has_passphrase
):
    command = 'cd "$GPUFLOW_CHECKPOINT_DIR"; [ ! -e state ] || exit 0; echo 1 >state; '
    waiting = "until [ -e /shared/go ]; do sleep 0.1; done"
    target = cloud.target("aws", staging=has_passphrase)
    run = impatient.start("run", impatient.job(document(target, command + waiting)))
    run.until_said("Stored checkpoint 1")
    run.process.kill()
    run.process.wait()
    if has_passphrase:
        (cloud.network.shared / "go").touch()
    else:
        impatient.env["PULUMI_CONFIG_PASSPHRASE"] = "another"
        refused = impatient("resume", impatient.only_run().name, code=4)
        assert "Set PULUMI_CONFIG_PASSPHRASE" in refused.stderr
        assert cloud.instances("running") == cloud.instances()
        for watchdog in impatient.processes():
            watchdog.kill()
        impatient("down", impatient.only_run().name)
    assert impatient("resume", impatient.only_run().name, "--json").json["status"] == "completed"
    assert (len(cloud.instances()), cloud.left) == (1 if has_passphrase else 2, [])
