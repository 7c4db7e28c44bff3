"""Takes all nodes through an attempt: set-up, inputs, training, the model and its evaluation."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import Any

from ..formats.checkpoints import StoredCheckpoint
from ..formats.events import Journal, Milestone
from ..formats.launch import Launch, report_key
from ..formats.model import METRICS
from ..formats.spec import CHAMPION_SCORES
from ..formats.storage import Storage
from .diagnosis import GRACE_SECONDS, Failure, NodeJournal, eviction, first_cause
from .machine import Host, free_port
from .outputs import CheckpointUploader, ModelUploader, WorkdirUploader
from .peers import Peers

_POLL_SECONDS = 0.05
_HALT_SECONDS = 60
_CHECK_SECONDS = 300
_SETTLE_SECONDS = 3600


class Leader:
    def __init__(self, launch: Launch, host: Host, store: Storage, peers: Peers) -> None:
        self._launch, self._host, self._store, self._peers = launch, host, store, peers
        self._journal = Journal(host.attempt(launch.number))
        self._checkpoints = CheckpointUploader(launch, host, store, peers)
        self._model = ModelUploader(launch, host, store, peers)
        self._workdir = WorkdirUploader(launch, host, store, peers)
        self._programs = {rank: NodeJournal() for rank in peers.ranks}
        self._active_at, self._step = time.monotonic(), 0
        # False from the start of training until all that it has written is in the store.
        self.is_saved = True
        self._is_evicted = False

    def lead(self, addresses: list[str]) -> None:
        """Raises a Failure, after which `save` stores what training has left."""
        purpose = self._launch.purpose
        if not self._host.is_verified:
            nodes = self._wait(self._peers.call_all("set_up", addresses=addresses))
            self._journal.tell("checked", nodes=nodes)
            self._reach("verified")
        if with_shards := [at for at, each in enumerate(self._launch.nodes) if each.shards]:
            fetched = self._wait([self._peers.call(at, "fetch_shards") for at in with_shards])
            names = (self._launch.nodes[at].name for at in with_shards)
            self._journal.tell("fetched", nodes=dict(zip(names, fetched, strict=True)))
        if purpose in ("train", "score"):
            self._wait(self._peers.call_all("fetch_inputs"))
            self._reach("sharded")
        if purpose == "train":
            self._train()
            self._reach("trained")
            self._evaluate()
        elif purpose == "check":
            self._check()
        elif purpose == "score":
            self._run(self._peers.ranks)
            scores = self._host.attempt(self._launch.number) / CHAMPION_SCORES
            self._store.upload(scores, report_key(self._launch.keys.attempt, CHAMPION_SCORES))

    def salvage(self) -> None:
        """For an attempt whose runners have died. Its journals say what it had done."""
        self._checkpoints.stored = self._checkpoints.store.newest()
        self._wait_for_survivors("sync")
        self.is_saved = False
        self.save()

    def save(self, wants_model: bool = False) -> None:
        """End training, and store the model if there is one, and then the last checkpoint."""
        self._hear()
        successes = sum(each.succeeded for each in self._programs.values())
        succeeded = successes == len(self._launch.nodes)
        self._wait_for_survivors("halt")
        if self._launch.program:
            self._wait_for_survivors("settle", _SETTLE_SECONDS, succeeded=succeeded)
        try:
            if (succeeded or wants_model) and not self._model.is_stored():
                self._model.store()
        finally:
            self._checkpoints.store_last(succeeded)
        if self._launch.program and not (succeeded or wants_model or self._checkpoints.stored):
            self._store_workdir()
        self.is_saved = True

    def _store_workdir(self) -> None:
        calls = self._peers.call_all("list_workdir", only_saves=True)
        done = futures.wait(calls, _SETTLE_SECONDS).done
        answers = zip(self._peers.ranks, calls, strict=True)
        listings = [
            (at, each.result()) for at, each in answers if each in done and not each.exception()
        ]
        try:
            self._workdir.store_saves(listings)
        except (Failure, OSError) as error:
            # The attempt's own failure is the one to report.
            self._journal.note(f"The saves in the working folder could not be stored: {error}")

    def _restore_workdir(self) -> None:
        """No node may begin with leftovers that the others lack."""
        restore = partial(self._restore, method="restore_workdir")
        if not self._checkpoints.stored and self._workdir.store.newest_sound(restore):
            self._journal.note("Continuing from the saves in the working folder")
        else:
            self._wait(self._peers.call_all("restore_workdir"))

    def _check(self) -> None:
        """Each rank tries its GPU, and then all-reduces. After a failure, each node tries alone."""
        deadline = time.monotonic() + _CHECK_SECONDS
        try:
            if self._run(self._peers.ranks, until=lambda: time.monotonic() > deadline):
                return
            failure = Failure(
                f"The nodes did not finish an all-reduce in {_CHECK_SECONDS} seconds. Allow "
                f"all TCP traffic between {', '.join(self._host.addresses)}."
            )
        except Failure as error:
            failure = error
        self._wait_for_survivors("halt")
        self._wait(self._peers.call_all("check_gpus"))
        raise failure

    def _train(self) -> None:
        if self._model.is_stored():
            self._journal.note("The model is in the store already")
            return
        self._checkpoints.stored = stored = self._checkpoints.store.newest_sound(self._restore)
        if stored:
            self._journal.note(f"Continuing from {stored}")
        else:
            self._wait(self._peers.call_all("restore"))
        if self._launch.program and self._launch.keys.code:
            self._restore_workdir()
        rehearsal = self._launch.program and self._launch.rehearsal
        rehearsal_ends = time.monotonic() + (rehearsal[1] if rehearsal else math.inf)
        last_step = math.inf

        def is_time_to_stop() -> bool:
            nonlocal last_step
            self._checkpoints.poll()
            is_near_limit = self._host.now() > self._launch.save_at
            if (is_near_limit or self._is_evicted) and last_step == math.inf:
                if is_near_limit:
                    self._journal.note("A limit is near, so training ends with its last checkpoint")
                # The user's own program cannot be asked to save.
                last_step = 0 if self._launch.program else max(self._step, 1)
                self._peers.call(0, "request_save")
            if self._checkpoints.stored_step >= last_step:
                raise Failure("A limit is reached", "limit") if is_near_limit else eviction()
            return time.monotonic() > rehearsal_ends

        self.is_saved = False
        if not self._run(self._peers.ranks, until=is_time_to_stop):
            self._journal.note("Rehearsal: stopping the program, which has run with no failure")
        self.save(wants_model=True)

    def _restore(self, stored: StoredCheckpoint, method: str = "restore") -> str | None:
        manifest = stored.manifest().decode()
        calls = self._peers.call_all(method, folder=stored.folder, manifest=manifest)
        return next(filter(None, self._wait(calls)), None)

    def _evaluate(self) -> None:
        """What the script writes or changes in the output folder joins the stored model."""
        if not self._launch.evaluation:
            return
        self._wait([self._peers.call(0, "restore_model")])
        (before,) = self._wait([self._peers.call(0, "list_output")])
        if self._launch.rehearsal and not before["files"]:
            self._journal.note("Rehearsal: evaluate.script is not run, as nothing was saved yet")
            return
        self._run([0], evaluates=True)
        self._wait_for_survivors("halt")
        (after,) = self._wait([self._peers.call(0, "list_output")])
        if METRICS not in after["files"]:
            raise Failure(f"evaluate.script did not write {METRICS} in $GPUFLOW_OUTPUT_DIR")
        self.is_saved = False
        self._model.add(after["folder"], dict(after["files"].items() - before["files"].items()))
        self.is_saved = True

    def _run(
        self, ranks: list[int], evaluates: bool = False, until: Callable[[], bool] = lambda: False
    ) -> bool:
        """Run a program on these nodes. True once all have succeeded, and False at `until`."""
        self._hear()
        self._programs = {rank: NodeJournal() for rank in ranks}
        port, failed_at = free_port(), math.inf
        ports = {"port": port, "node_ports": self._wait(self._peers.call_all("free_port"))}
        self._wait([self._peers.call(at, "start", **ports, evaluates=evaluates) for at in ranks])
        self._active_at = time.monotonic()
        while True:
            self._hear()
            now, is_over = time.monotonic(), all(each.is_over for each in self._programs.values())
            named = {self._launch.nodes[rank].name: each for rank, each in self._programs.items()}
            if cause := first_cause(named):
                # A weightier cause may still be on its way from another node.
                failed_at = min(failed_at, now)
                if is_over or now - failed_at >= GRACE_SECONDS[cause.weight]:
                    # The scheduler's signal may have reached the program too.
                    raise eviction() if self._is_evicted else cause.as_failure()
            elif is_over or until():
                return is_over
            elif now - self._active_at > self._launch.stall_seconds:
                raise Failure(
                    f"No step, log line or checkpoint for {self._launch.stall_seconds:g} seconds, "
                    "so the job is taken to be hung. If it is meant to be silent for so long, "
                    "raise limits.stall.",
                    "transient",
                )
            self._raise_at_limit()
            time.sleep(_POLL_SECONDS)

    def _wait(self, calls: list[Future[Any]]) -> list[Any]:
        """The calls' results. The first failure is raised at once."""
        while True:
            done, pending = futures.wait(calls, 1, futures.FIRST_EXCEPTION)
            results = [call.result() for call in calls if call in done]
            if not pending:
                return results
            self._raise_at_limit()

    def _wait_for_survivors(
        self, method: str, seconds: float = _HALT_SECONDS, **arguments: Any
    ) -> None:
        """A node that fails here must not keep the others' saves out of the store."""
        for call in futures.wait(self._peers.call_all(method, **arguments), seconds).done:
            if isinstance(error := call.exception(), Failure) and error.cause == "permanent":
                self._journal.note(str(error))
        self._hear()

    def _hear(self) -> None:
        while not self._peers.events.empty():
            rank, event = self._peers.events.get()
            if rank in self._programs:
                self._programs[rank].hear(event)
            if event:
                self._checkpoints.hear(rank, event)
                self._is_evicted |= event["kind"] == "evicted"
                if event["kind"] == "preempted":
                    self._peers.call(0, "request_save")
                self._active_at, self._step = time.monotonic(), event.get("step", self._step)

    def _raise_at_limit(self) -> None:
        if self._host.now() > self._launch.stop_at:
            raise Failure("A limit is reached", "limit")

    def _reach(self, milestone: Milestone) -> None:
        self._journal.tell("reached", milestone=milestone)
