"""One run from a seed: draws the job and its faults, plays them, and then lets all be mended."""

import json
import random
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache

from gpuflow.core import GpuflowError, clock
from gpuflow.core.job.schema import job_from
from gpuflow.core.progress import Note, listening
from gpuflow.core.run.log import RunLog
from gpuflow.core.run.record import RunRecord
from gpuflow.core.run.run import Options
from gpuflow.flows.pipeline import run_stages
from gpuflow.infra.lifecycle import reaper
from gpuflow.tasks import ownership, reaping
from gpuflow.tasks.prepare import Prepared
from support.simulation.processes import Process, Scheduler
from support.simulation.rules import Rules
from support.simulation.store import MemoryStore

LIMIT_SECONDS = 2400
EMPTY_ZIP = b"PK\x05\x06" + bytes(18)
# Teardown reports any exception and goes on, which must not hide a mistake in the code.
_BUG = re.compile(r"\b(Assertion|Attribute|Index|Key|Name|Runtime|Type|UnboundLocal|Value)Error\b")
# These last for a while. "offline" cuts the controller off from everything.
_OUTAGES = "store outage", "cut link", "offline", "lapsed sign-in"
# These wait for the next thing that they can spoil.
_TRAPS = "no capacity", "lost reply", "program fails"
_OF_NODES = "lost node", "reboot", "partition"
_OF_CONTROLLERS = "kill", "kill", "kill", "pause", "pause", "interrupt"
_RIVALS = "down", "resume", "attach", "reap"
FAULTS = *_OUTAGES, *_TRAPS, *_OF_NODES, *_OF_NODES, *_OF_CONTROLLERS, *_RIVALS
# About how many steps a controller takes in a run with no fault.
_STEPS = {"folder": 420, "bucket": 260, "job": 260, "staged": 420}
# The few steps that do harm when they come late, or not at all.
_CHANGE = (
    r"(write|create|delete) (models/|.*/(checkpoints|model|jobs)\b)|delete clusters/|ask to delete"
)


@dataclass
class Fault:
    """A fault that follows the one before it, at a controller's step that matches `before`."""

    name: str
    before: str = ""
    # How many such steps it lets pass.
    skips: int = 0
    seconds: int | None = None


_OPEN = {"allow_from": ["203.0.113.7/32"]}
_AZURE = {"subscription": "00000000-0000-0000-0000-000000000001", "location": "eastus"}
_CLOUDS = {
    "azure": {"zones": [1, 2], "machine": "Standard_D2s_v5", **_AZURE, **_OPEN},
    "aws": {"zones": ["us-east-1a", "us-east-1b"], "machine": "c6i.large", **_OPEN},
    "runpod": {"zones": ["EU-RO-1", "US-KS-2"], "machine": "NVIDIA L4", "gpus": 0},
}


@cache
def _job(kind, nodes, cloud):
    target = {"kind": cloud, **_CLOUDS[cloud], "nodes": nodes}
    target["staging"] = kind != "folder" and cloud != "runpod"
    if kind == "job":
        target = {"kind": "vertex", "project": "test-project", "regions": ["us-east1", "us-west1"]}
        target |= {"machine": "n1-standard-4", "groups": [{"name": "worker"}] * (nodes - 1)}
    document = {"name": "test", "target": target | {"preflight": False}}
    document |= {"store": "/store" if kind in ("folder", "staged") else "gs://bucket/store"}
    document |= {"train": {"command": "true"}, "limits": {"max_duration": LIMIT_SECONDS}}
    return job_from(document)


class World(Scheduler):
    run_id = "test-20270115-080000-000000"

    def __init__(self, seed, faults=None):
        super().__init__()
        self._dice = dice = random.Random(seed)
        self.kind, self._nodes = dice.choice(["folder", "bucket", "job"]), dice.choice([1, 2])
        self.kind = "staged" if self.kind != "job" and seed % 5 == 1 else self.kind
        cloud = list(_CLOUDS)[seed % 3]
        # Runpod has no staging bucket.
        cloud = "azure" if (self.kind, cloud) == ("staged", "runpod") else cloud
        self._job = _job(self.kind, self._nodes, cloud)
        self._detaches = self.kind != "folder" and dice.random() < 0.3
        self._warm_seconds = 300 * (self.kind != "job" and dice.random() < 0.15)
        self.listing_lag, self._has_reaper = dice.choice([0, 0, 15, 45]), dice.random() < 0.3
        # Whether all controllers are on one machine, where one can see that another has died.
        self.shares_host = dice.random() < 0.7
        self._faults = faults or self._draw_faults(aims=seed % 4 == 3)
        self.store, self.staging = MemoryStore(self, self._job.store), {}
        self.rules = Rules(self)
        self.rented, self.groups, self.trainings, self.lines = [], {}, {}, []
        self.played = []
        self._until, self._traps, self.steps, self._began = {}, [], 0, self.now
        self._controllers, self._options = [], Options(0, self._warm_seconds, self._detaches)
        where = f"{self.kind} on {self._job.target.kind}"
        self.log(f"{where}, {self._nodes} nodes, {self._options}, lag {self.listing_lag}")

    def play(self):
        self.start("run", self._run)
        if self._has_reaper:
            self.after(300, self._reap_on_schedule)
        self._wait(LIMIT_SECONDS + 600)
        if self._dice.random() < 0.5:
            self.run_until(lambda: False, self._dice.choice([0, 90]))
            if self._dice.random() < 0.5:
                self._cause(self._dice.choice(_OUTAGES), None)
            self.start("reap", self._reap)
            self._wait()
        # The user comes back, sooner or later, to a world that works.
        self._faults, self._has_reaper = [], False
        self.run_until(lambda: False, self._dice.choice([0, 0, 700, LIMIT_SECONDS + 100]))
        self._until, self._traps = dict.fromkeys(self._until, 0), []
        for _ in range(4):
            self.start("reap", self._reap)
            self._wait()
            record = self.record()
            if record and record["status"] != "completed":
                self.start("resume", self._resume)
                self._wait()
                record = self.record()
            is_over = not record or (record["status"] == "completed" and record["torn_down"])
            if is_over and not any(each.bills for each in self.rented):
                break
            self.run_until(lambda: False, 700)
        self.rules.at_end()
        for process in self.processes:
            process.kill()
        self.run_until(lambda: False, 0)

    def start(self, name, work):
        def live():
            self.log(f"{name} starts")
            with listening(self._hear):
                try:
                    work()
                except (GpuflowError, KeyboardInterrupt) as error:
                    self.log(f"{name} ends with {error!r}")
                except Exception as error:
                    self.rules.breach("clear errors", f"{name} ends with {error!r}")
                    raise

        process = Process(self, name, live)
        if name != "watchdog":
            self._controllers.append(process)
        return process

    def step(self, verb, what):
        """Count a controller's step, before which a fault may be due."""
        process = clock.current()
        process.require_alive()
        if hasattr(process, "runner"):
            return
        self.steps += 1
        if self._faults and re.match((fault := self._faults[0]).before, f"{verb} {what}"):
            fault.skips -= 1
            if fault.skips < 0:
                del self._faults[0]
                self.log(f"{process.name} is about to {verb} {what}")
                self._cause(fault.name, process, fault.seconds)

    def has(self, fault, host=None):
        return self._until.get((fault, host), 0) > self.now

    def has_had(self, fault, host=None):
        return (fault, host) in self._until

    def take(self, trap):
        if is_set := trap in self._traps:
            self._traps.remove(trap)
        return is_set

    def is_offline(self):
        return self.has("offline") and not hasattr(clock.current(), "runner")

    def is_late(self):
        """Return whether the run is within the last minutes that its limits allow."""
        return self.now > self.record()["rentals"][-1]["deadline"] - 300

    def store_at(self, location):
        if location == self.store.location:
            return self.store
        return self.staging.setdefault(location, MemoryStore(self, location))

    def rented_with(self, id):
        return self.rented[int(id.rpartition(".")[2])]

    def record(self):
        return json.loads(self.store.files.get(f"runs/{self.run_id}/record.json", "null"))

    def holder(self):
        entries = [k for k in self.store.below(f"runs/{self.run_id}/lease") if "stopped" not in k]
        return json.loads(self.store.files[max(entries)])["holder"]["pid"] if entries else None

    def log(self, text):
        self.lines.append(f"{self.now - self._began:6.0f} {text}")

    def _hear(self, update):
        if isinstance(update, Note):
            self.log(f"  {clock.current().name}: {update.text}")
            if _BUG.search(update.text):
                self.rules.breach("clear errors", update.text)
            if "left no model" in update.text:
                self.rules.breach("progress", "training is taken for finished, and is not")

    def _draw_faults(self, aims):
        """Draw a burst of faults, since the second one has to hit the recovery from the first."""
        dice, faults = self._dice, []
        for _ in range(dice.choice([1, 2, 2, 3])):
            if aims and dice.random() < 0.7:
                name = dice.choice(FAULTS) if dice.random() < 0.5 else "pause"
                changes = 4 if faults or self.kind in ("bucket", "job") else 16
                seconds = 900 if name == "pause" else None
                faults.append(Fault(name, _CHANGE, dice.randrange(changes), seconds))
            else:
                steps = dice.choice([10, 150]) if faults else _STEPS[self.kind]
                faults.append(Fault(dice.choice(FAULTS), skips=dice.randrange(steps)))
        return faults

    def _cause(self, fault, process, seconds=None):
        self.played.append(fault)
        seconds = seconds or self._dice.choice([30, 100, 100, 400, 900])
        self.log(f"FAULT {fault} ({seconds} s)")
        hosts = [(each, host) for each in self.rented for host in each.hosts if host.is_up]
        if fault in _OUTAGES:
            self._until[fault, None] = self.now + seconds
        elif fault in _TRAPS:
            self._traps.append(fault)
        elif fault in _OF_NODES and hosts:
            self._hit(fault, *self._dice.choice(hosts), seconds)
        elif fault in _RIVALS:
            self.start(fault, getattr(self, f"_{fault}"))
            process.pause(0)
        elif fault == "interrupt":
            self._options.is_interrupted.set()
        elif fault == "kill":
            process.kill()
            process.require_alive()
        elif fault == "pause":
            self._until[fault, None] = self.now + seconds
            self.after(seconds - 25, lambda: self.start("resume", self._resume))
            process.pause(seconds)

    def _hit(self, fault, rented, host, seconds):
        self.log(f"  It hits {host.name}")
        if fault == "partition":
            self._until[fault, host.name] = self.now + seconds
            if rented.kind == "job":
                rented.lose_sight()
        elif rented.kind == "job":
            host.destroy()
        elif fault == "lost node":
            rented.delete()
        else:
            host.shut_down()
            self.after(30, lambda: setattr(host, "is_up", rented.state == "ready"))

    def _wait(self, seconds=4 * LIMIT_SECONDS):
        self.run_until(lambda: not any(each.is_alive for each in self._controllers), seconds)

    def _run(self):
        job = self._job
        facts = {"name": job.name, "target": job.target.kind, "job": job.model_dump(mode="json")}
        record = RunRecord(run_id=self.run_id, started_at=datetime.now(UTC), **facts)
        inputs = {"code.zip": EMPTY_ZIP} if self.kind == "staged" else {}
        prepared = Prepared(job, self.store, record, inputs=inputs)
        with ownership.new_run(prepared, RunLog(), self._options) as run:
            run_stages(run)

    def _resume(self):
        # The limit counts over all of a run's rentals, so the user raises it.
        spent = sum(
            min(each["ended_at"] or self.now, each["deadline"]) - each["began_at"]
            for each in (self.record() or {}).get("rentals", ())
        )
        limits = {"limits.max_duration": spent + LIMIT_SECONDS}
        with ownership.resumed_run(self.store, self.run_id, limits, RunLog()) as run:
            run_stages(run)

    def _attach(self, run_id=run_id, detach=False):
        with ownership.attached_run(self.store, run_id, RunLog(), detach) as run:
            ownership.count_loss(run)
            run_stages(run)

    def _down(self):
        reaper.down(self.store, self.run_id)

    def _reap(self):
        with suppress(GpuflowError):
            reaping.reap_store(None, None, lambda run_id: self._attach(run_id, detach=True))

    def _reap_on_schedule(self):
        if self._has_reaper:
            self.start("reap", self._reap)
            self.after(300, self._reap_on_schedule)
