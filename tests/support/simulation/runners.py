"""A model of the runners. It stores through the real fence, reports and checkpoints."""

import base64
import json
from collections import defaultdict
from contextlib import suppress

from gpuflow.core.errors import TryAgain
from gpuflow.training.formats.checkpoints import Checkpoint, CheckpointStore, SavedFile
from gpuflow.training.formats.events import json_line
from gpuflow.training.formats.reports import Heartbeat, ReportWriter
from gpuflow.training.runner.diagnosis import Failure
from gpuflow.training.runner.fence import FencedStorage
from gpuflow.training.runner.unlisted import Unlisted
from support.simulation.processes import TICK, Process

STEPS, STEP_SECONDS = 3, 2 * TICK


class Host:
    """A computer, with what is on its disk."""

    def __init__(self, world, name, end_itself=None):
        self.world, self.name, self.end_itself = world, name, end_itself
        self.is_up, self.has_disk, self.boots = True, True, 0
        self.runners, self.journals, self.ending = {}, defaultdict(bytes), None

    @property
    def is_cut_off(self):
        return self.world.has("partition", self.name)

    def end_processes(self):
        self.ending = None
        for runner in self.runners.values():
            runner.kill()

    def shut_down(self):
        self.end_processes()
        self.is_up, self.boots = False, self.boots + 1

    def destroy(self):
        self.shut_down()
        self.has_disk = False


class Training:
    """An attempt's training. Each of its hosts holds a part of every save."""

    def __init__(self, world, runners, first_step):
        self._world, self._first, self._began = world, first_step, world.now
        self.hosts, self.stopped_at = [each.host for each in runners], None
        self.is_unattended = runners[0].is_direct

    @property
    def step(self):
        seconds = (self.stopped_at or self._world.now) - self._began
        return min(STEPS, self._first + int(seconds // STEP_SECONDS))

    def stop(self):
        self.stopped_at = self.stopped_at or self._world.now


class Runner:
    def __init__(self, host, launch, rank, settings=None, store=None, on_exit=None):
        """On a machine, `settings` and `store` are the controller's request. A job has neither."""
        self.host, self.launch, self.rank, self.world = host, launch, rank, host.world
        self._settings, self._on_exit, self._key = settings or {}, on_exit, launch.keys.attempt
        self._salvaging = self._settings.get("salvaging")
        self._ranks = self._salvaging or list(range(len(launch.nodes)))
        self.is_direct = store is None or bool(store["grant"])
        self.volume = self.world.store_at(store["location"]) if store else self.world.store
        self.relay = None if self.is_direct else _Relayed(self, store["sizes"])
        self._store = FencedStorage(
            self.relay or _Direct(self), launch.keys, lambda: self.world.now
        )
        self.outcome = self.last = self.stream = self._writer = self.stored_step = None
        self._is_evicted, self._reported = False, 0
        if rank == self._ranks[0]:
            self.world.groups[self._key] = {}
        self._group = self.world.groups[self._key]
        self._group[rank] = host.runners[launch.number] = self
        self.process = Process(self.world, f"runner on {host.name}", self._live)
        self.process.runner = self

    def kill(self):
        if self.process.is_alive:
            self._stop_training()
            self.process.kill()

    def evict(self):
        self._is_evicted = True
        self.process.wake()

    def _live(self):
        try:
            if self.is_direct and not self._salvaging:
                self._writer = ReportWriter(self._store, self._key, self._name)
                self._beat()
                self.process.repeat(self._beat, 2 * TICK)
            self._finish(self._lead() if self.rank == self._ranks[0] else self._work())
        finally:
            self._wake_stream()
            if self._on_exit:
                self.world.after(0, lambda: self._on_exit(self))

    def _work(self):
        leader = self._group[self._ranks[0]]
        while not leader.outcome:
            if not self._reaches(leader):
                self._stop_training()
                return {"is_saved": False, "cause": "transient"}
            self.process.sleep(2 * TICK, can_wake=True)
        return leader.outcome

    def _lead(self):
        cause, self.is_saved = None, not self._salvaging
        try:
            self._meet()
            if self._salvaging:
                self._save()
            else:
                self._train()
        except Failure as failure:
            self._stop_training()
            cause = failure.cause
            self._tell("failed", **failure.fields())
            with suppress(Failure):
                if not self.is_saved and not self._salvaging:
                    self._save()
        self.outcome = {"is_saved": self.is_saved, "cause": cause}
        for runner in self._group.values():
            runner.process.wake()
        self.process.pause(1)
        return self.outcome

    def _meet(self):
        for waited in range(0, 121, TICK):
            if len(self._group) == len(self._ranks):
                return
            self.process.pause(TICK if waited else 1)
        raise Failure("A node has not joined", "transient")

    def _train(self):
        self._tell("reached", milestone="verified")
        self._tell("reached", milestone="sharded")
        if not self._patiently(self._has_model):
            first = self._patiently(self._newest_step)
            self._require_peers()
            training = Training(self.world, list(self._group.values()), first)
            self.world.trainings[self._key], self.is_saved = training, False
            self._tell("training")
            while training.step < STEPS:
                with suppress(Failure):
                    self._store_checkpoint(training.step)
                self.process.sleep(STEP_SECONDS, can_wake=True)
                if training.step < STEPS:
                    self._raise_if_stopped(training)
            self._save()
        self._tell("reached", milestone="trained")

    def _raise_if_stopped(self, training):
        self._require_peers()
        if self._is_evicted or training.stopped_at:
            raise Failure("Training was stopped", "transient")
        if self.world.take("program fails"):
            raise Failure("The program has failed")
        if self.world.now > self.launch.save_at:
            raise Failure("A limit is reached", "limit")

    def _save(self):
        if training := self.world.trainings.get(self._key):
            if training.step == STEPS and not self._patiently(self._has_model):
                self._patiently(self._store_model)
            self._patiently(lambda: self._store_checkpoint(training.step))
        self.is_saved = True

    def _has_model(self):
        return self._store.read(f"{self.launch.keys.model}/gpuflow.json") is not None

    def _newest_step(self):
        if self.stored_step is None:
            self._checkpoints = CheckpointStore(self._store, self.launch.keys.checkpoints, print)
            newest = self._checkpoints.newest()
            self.stored_step = newest.checkpoint.step if newest else 0
        return self.stored_step

    def _store_checkpoint(self, step):
        if step > self._newest_step():
            self._require_peers(of_all=True)
            new = self._checkpoints.begin(Checkpoint([file := SavedFile(0, "save", 1, "")], step))
            self._store.write(new.key(file), b"x")
            self._checkpoints.commit(new)
            self.stored_step = step
            self._tell("stored", what=str(new), bytes=1)

    def _store_model(self):
        self._require_peers(of_all=True)
        folder = self.launch.keys.model
        self._store.delete(folder)
        self._store.write(f"{folder}/model.pt", self._key.encode())
        self._store.write(f"{folder}/metrics.json", b'{"accuracy": 1}')
        self._store.write(f"{folder}/gpuflow.json", self.launch.description.encode())

    def _require_peers(self, of_all=False):
        for rank in range(len(self.launch.nodes)) if of_all else self._ranks:
            if rank != self.rank and not self._reaches(self._group.get(rank)):
                raise _LostPeer("A node is lost", "transient")

    def _reaches(self, other):
        is_cut = other and (other.host.is_cut_off or self.host.is_cut_off)
        return other and other.process.is_alive and not is_cut

    def _patiently(self, work):
        while True:
            try:
                return work()
            except Failure as failure:
                is_hopeless = self._salvaging or isinstance(failure, _LostPeer)
                if failure.cause != "transient" or is_hopeless:
                    raise
                if self.world.now > self.launch.stop_at:
                    raise Failure("There is no time left to wait", "limit") from None
            self.process.sleep(TICK)

    def _finish(self, outcome):
        self._tell("finished", is_saved=outcome["is_saved"], is_salvage=bool(self._salvaging))
        last = Heartbeat(self.world.now, True, **outcome)
        if self._writer:
            with suppress(Failure):
                self._patiently(lambda: self._report(last))
        has_lost_leader = self.rank and not self._group[0].outcome if not self._salvaging else False
        seconds = self._settings.get("ends_after")
        if self._writer and seconds is not None and (last.is_saved or has_lost_leader):
            self.host.ending = token = object()
            self.world.after(seconds, lambda: self.host.ending is token and self.host.end_itself())
        if self._on_exit and self.rank and last.cause and not has_lost_leader:
            self.process.sleep(TICK)
        self.last = last

    def _beat(self):
        with suppress(Failure):
            self._report(Heartbeat(self.world.now))

    def _report(self, heartbeat):
        journal = self.host.journals[self.launch.number]
        self._writer.append(journal[self._reported :])
        self._reported = len(journal)
        self._writer.store(heartbeat)

    def _tell(self, kind, **fields):
        self.host.journals[self.launch.number] += json_line({"kind": kind, **fields})

    def _stop_training(self):
        if not self._salvaging and (training := self.world.trainings.get(self._key)):
            training.stop()

    def _wake_stream(self):
        if self.stream:
            self.stream.wake()

    @property
    def _name(self):
        return self.launch.nodes[self.rank].name


class _LostPeer(Failure):
    pass


class _Direct:
    """The bucket, as a node reaches it."""

    def __init__(self, runner):
        self._runner = runner

    def __getattr__(self, method):
        def call(*arguments):
            try:
                if not self._runner.host.is_cut_off:
                    return getattr(self._runner.volume, method)(*arguments)
            except TryAgain:
                pass
            raise Failure("The store cannot be reached", "transient")

        return call


class _Relayed(Unlisted):
    """The store through the controller. A call waits for as long as none is connected."""

    def __init__(self, runner, sizes):
        super().__init__(sizes)
        self._runner, self.request, self.reply, self._calls = runner, None, None, 0

    def read(self, key):
        data = self._call("read", key)
        return data and base64.b64decode(data)

    def write(self, key, data):
        self._call("write", key, data=base64.b64encode(data).decode())
        self.expect({key: len(data)})

    def delete(self, key):
        if doomed := self._at_or_below(key):
            self._call("delete", key)
            self._forget(doomed)

    def answer(self, line):
        if self.request and (reply := json.loads(line))["id"] == self.request["id"]:
            self.request, self.reply = None, reply
            self._runner.process.wake()

    def _call(self, method, key, **arguments):
        self._calls += 1
        self.request = {"id": self._calls, "method": method, "key": key, **arguments}
        self._runner._wake_stream()
        while self.request:
            self._runner.process.pause(86400, can_wake=True)
        if "failure" in self.reply:
            raise Failure(**self.reply["failure"])
        return self.reply["result"]

    url = upload = download = None
