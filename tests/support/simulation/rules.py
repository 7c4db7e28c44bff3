"""What must hold through any faults. A breach is noted at the step that causes it."""

import json
from collections import Counter

from gpuflow.core import clock
from gpuflow.infra.targets.billing.vendor import RUN_TAG
from support.simulation.runners import STEPS


class Rules:
    def __init__(self, world):
        self._world, self.breaches = world, []
        self._run, self._late_writes, self._best_step = f"runs/{world.run_id}", Counter(), 0
        self._has_model = False

    def breach(self, rule, text):
        self.breaches.append(f"{rule}: {text}")
        self._world.log(f"BREACH of {rule}: {text}")

    def before_change(self, store, key, data):
        """`data` is None for a delete."""
        who = clock.current()
        if key.startswith((f"{self._run}/checkpoints/", f"{self._run}/model/")):
            self._check_work(who, store, key, data)
        elif key.endswith(".json") and key.startswith(("clusters/", f"{self._run}/record")):
            self._check_record(who, key, data)

    def before_destroying(self, host, by):
        """`by` is None if the vendor takes the machine, or the runner has ended it."""
        world = self._world
        is_demanded = by == "a controller" and (clock.current().name == "down" or world.is_late())
        if by is None or is_demanded or self._has_model:
            return
        for key, training in world.trainings.items():
            number = int(key.rpartition("/")[2])
            is_whole = all(each.has_disk and number in each.journals for each in training.hosts)
            # Such nodes store each save as they make it, and only its successor is at stake.
            is_excused = training.is_unattended and by == "its timer"
            is_excused |= any(world.has_had("partition", each.name) for each in training.hosts)
            is_newer = training.step > self._best_step or training.step == STEPS
            if host in training.hosts and is_whole and is_newer and not is_excused:
                self.breach("only copy", f"{by} destroys step {training.step} on {host.name}")

    def at_end(self):
        files, record = self._world.store.files, self._world.record()
        if billing := [each.id for each in self._world.rented if each.bills]:
            self.breach("billing", f"{billing} are left after the reaper's last round")
        # A write that was on its way when the lease was lost cannot be stopped.
        staged = [key for each in self._world.staging.values() for key in each.files]
        if staged and not {"pause", "down"} & {*self._world.played}:
            self.breach("billing", f"{staged} are left in the staging bucket")
        if max(self._stored_steps([self._world.store]), default=0) < self._best_step:
            self.breach("stored copy", f"step {self._best_step} was stored, and is gone")
        promotions = [key for key in files if "/promotions/" in key]
        versions = [key for key in files if "/versions/" in key]
        if max(len(promotions), len(versions)) > 1:
            self.breach("promotion", f"one run has made {promotions + versions}")
        if record and not (record["status"] == "completed" and record["torn_down"] and promotions):
            self.breach("progress", f"with no fault left, the run ends as {record['status']}")

    def _check_work(self, who, store, key, data):
        if runner := getattr(who, "runner", None):
            newest = max(int(each.rpartition("/")[2]) for each in self._world.groups)
            if (own := runner.launch.number) < newest:
                self.breach("one owner", f"attempt {own} changes {key} after {newest} has begun")
        home, description = self._world.store, f"{self._run}/model/gpuflow.json"
        is_spare = store is not home and description in home.files
        is_change = data is None or (key.endswith(".pt") and data != store.files.get(key))
        if description in store.files and "/model/" in key and is_change and not is_spare:
            self.breach("stored copy", f"{who.name} changes {key} of a complete model")
        left = self._stored_steps([home, *self._world.staging.values()], but=(store, key))
        if data is None and max(left, default=0) < self._best_step:
            self.breach("stored copy", f"{who.name} deletes {key} of the newest checkpoint")
        if data and key.endswith("manifest.json"):
            self._best_step = max(self._best_step, json.loads(data)["step"])
        self._has_model |= key.endswith("gpuflow.json")

    def _check_record(self, who, key, data):
        world = self._world
        # A write that was on its way when the lease was lost cannot be stopped.
        if "clusters/cluster-" not in key and world.holder() != who.pid:
            self._late_writes[who] += 1
            if self._late_writes[who] > 1:
                self.breach("one owner", f"{who.name} goes on writing {key} without the lease")
            return
        is_gone = data is None or (b'"torn_down": true' in data and b'"warm_until": null' in data)
        owner = key[9:-5] if data is None else world.run_id
        billing = [each.id for each in world.rented if each.bills and each.tags[RUN_TAG] == owner]
        if is_gone and billing and not world.has_had("pause"):
            self.breach("billing", f"{who.name} calls the run torn down, and {billing} bill")

    def _stored_steps(self, stores, but=None):
        for store in stores:
            for key in store.below(f"{self._run}/checkpoints"):
                save = key.replace("manifest.json", "0/save")
                is_left = but not in ((store, key), (store, save))
                if key.endswith("manifest.json") and save in store.files and is_left:
                    yield json.loads(store.files[key])["step"]
