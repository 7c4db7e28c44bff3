"""A seeded campaign: each run meets five faults, and is reaped and resumed until it completes."""

import random
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from gpuflow.core.registry.versions import Versions
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.run.record import load_record
from gpuflow.core.store import open_store
from support.cloud.ledger import Refusal
from support.cloud.world import STORES

pytestmark = [pytest.mark.slow, pytest.mark.chaos, pytest.mark.timeout(900)]

STAGES = "provision install_drivers reboot_and_verify shard train evaluate teardown".split()  # noqa: SIM905
FAULTS = "signal", "link cut", "store outage", "cloud error"
FAULTS_A_RUN = 5
THROTTLED = Refusal(503, "backendError", "The service is unavailable")
# It counts on from its checkpoint, to the third step and for as long as it is held.
COUNTING = """
    cd "$GPUFLOW_CHECKPOINT_DIR"; step=$(cat step 2>/dev/null || echo 100)
    until [ $step -gt 102 ] && [ -e /shared/go ]; do
        step=$((step + 1)); echo $step >step.tmp; mv step.tmp step; sleep 1
    done
    cp step "$GPUFLOW_OUTPUT_DIR"
"""


class Campaign:
    def __init__(self, cloud, gpuflow, kind, seed):
        self.cloud, self.gpuflow, self.kind = cloud, gpuflow, kind
        self.dice = dice = random.Random(f"{kind} {seed}")
        self.plan = {stage: dice.choice(FAULTS) for stage in dice.sample(STAGES, FAULTS_A_RUN)}
        self.store = open_store(STORES.get(kind, STORES["aws"]))
        self._mending, self._faults = ThreadPoolExecutor(FAULTS_A_RUN), []
        self._one_cut = threading.Lock()
        self.said = ""

    def command(self, *arguments):
        """Returns once it has ended, and its faults have too."""
        started, pauses = self.gpuflow.start(*arguments), 0
        while started.process.poll() is None:
            stages = re.findall(r"Pausing at \[(\w+)", started.stderr)
            with suppress(psutil.NoSuchProcess):
                if (
                    len(stages) > pauses
                    and psutil.Process(started.process.pid).status() == "stopped"
                ):
                    pauses += 1
                    self._at(stages[-1], started)
                    started.process.send_signal(signal.SIGCONT)
            time.sleep(0.02)
        for fault in self._faults:
            fault.result()
        self.said += started.stderr
        print(arguments, started.process.returncode, started.stderr)
        assert "Traceback" not in started.stderr
        return started.process.returncode

    def _at(self, stage, started):
        fault = self.plan.pop(stage, None)
        if stage == "train":
            # So that its fault finds a checkpoint to lose.
            deadline = time.monotonic() + 10
            while not self._is_saved() and time.monotonic() < deadline:
                time.sleep(0.2)
            (self.cloud.network.shared / "go").touch()
        print(f"At {stage}: {fault}")
        if fault == "signal":
            started.process.send_signal(self.dice.choice([2, 9, 15]))
        elif fault == "store outage":
            self.cloud.is_store_away = True
            self._later(setattr, self.cloud, "is_store_away", False)
        elif fault == "link cut":
            self._cut()
        elif fault:
            self._cloud_error(stage)

    def _is_saved(self):
        return any((self.cloud.network.folder).rglob("checkpoints/*/manifest.json")) or any(
            name.endswith("manifest.json") for name in [*self.cloud.apis["oci buckets"].objects]
        )

    def _cut(self):
        self._one_cut.acquire()
        for host in (hosts := list(self.cloud.network.hosts)):
            host.cut_ssh("reject with tcp reset")
        self.cloud.is_controller_offline = True

        def mend():
            self.cloud.is_controller_offline = False
            for host in hosts:
                host.reconnect()
            self._one_cut.release()

        self._later(mend)

    def _cloud_error(self, stage):
        """The API fails for a while, and half of the time a machine is taken too."""
        if self.kind == "ssh":
            return self.cloud.network.hosts[0].replace()
        self.cloud.on("listing", THROTTLED, times=3)
        if (running := self.cloud.instances("running")) and self.dice.random() < 0.5:
            self.cloud.end(running[0])

    def _later(self, mend, *arguments):
        seconds = self.dice.uniform(2, 8)
        self._faults.append(self._mending.submit(lambda: (time.sleep(seconds), mend(*arguments))))

    def left(self):
        hosts = self.cloud.network.hosts if self.kind == "ssh" else []
        on_hosts = [
            each for host in hosts for each in (*host.ours.glob("runs/*"), *host.processes())
        ]
        return self.cloud.left + on_hosts


@pytest.mark.parametrize(("kind", "seed"), [("gcp", 0), ("ssh", 0)])
def test_nothing_is_left_and_no_stored_checkpoint_is_lost(cloud, impatient, document, kind, seed):
    campaign = Campaign(cloud, impatient, kind, seed)
    store, impatient.env["PAUSE_AT_STAGES"] = campaign.store, "1"
    if kind == "ssh":
        cloud.network.add(faults=cloud.guest_files())
    target = cloud.network.target() if kind == "ssh" else cloud.target(kind)
    campaign.command("run", impatient.job(document(target, COUNTING, store=store.location)))
    (run_id,), newest_step = store.children("runs"), 0
    for _ in range(FAULTS_A_RUN + 1):
        while campaign.left() or not load_record(store, run_id).torn_down:
            # Only a fault in the reaper's own stages may keep it from finishing.
            planned = len(campaign.plan)
            for watchdog in impatient.processes():
                with suppress(psutil.NoSuchProcess):
                    watchdog.kill()
            code = campaign.command("reap", "--store", store.location)
            assert (code, campaign.left()) == (0, []) or len(campaign.plan) < planned
        announced = max(map(int, re.findall(r"Stored checkpoint (\d+)", campaign.said)), default=0)
        if stored := Checkpoints(store, run_id).newest_complete():
            step = int(store.read(stored.key(stored.checkpoint.files[0])))
            assert step >= newest_step
            newest_step = step
        assert announced <= (int(stored.folder[-6:]) if stored else 0)
        if load_record(store, run_id).status == "completed":
            break
        campaign.command("resume", run_id, "--store", store.location)
    assert int(store.read(f"runs/{run_id}/model/step")) == newest_step
    assert (campaign.plan, len(Versions(store, "test").promotions())) == ({}, 1)
