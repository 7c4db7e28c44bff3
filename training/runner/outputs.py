"""The leader's part in storing checkpoints and the model. Each node uploads its own files."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import TypeVar

from ..formats.checkpoints import CheckpointStore, StoredCheckpoint
from ..formats.commits import Commit, ScriptSaves, TrainerSaves
from ..formats.events import Event, Journal
from ..formats.files import FormatError
from ..formats.launch import Launch
from ..formats.model import DESCRIPTION, join_outputs
from ..formats.storage import Storage
from .diagnosis import Failure, as_failure
from .peers import Peers, in_thread

_Result = TypeVar("_Result")
_RETRY_SECONDS = 5.0
# For how long a finished model waits for a store that is away.
_OUTAGE_SECONDS = 600.0


class CheckpointUploader:
    """Stores the newest complete checkpoint while training goes on, and passes over older ones."""

    def __init__(self, launch: Launch, store: Storage, peers: Peers, journal: Journal) -> None:
        self.store = CheckpointStore(store, launch.keys.checkpoints, journal.note)
        self.stored: StoredCheckpoint | None = None
        self._peers, self._journal = peers, journal
        self._saves = (
            TrainerSaves(launch.world_size) if launch.trainer else ScriptSaves(len(launch.nodes))
        )
        self._upload: Future[bool] | None = None
        self._next_try = 0.0

    @property
    def stored_step(self) -> int:
        return (self.stored.checkpoint.step or 0) if self.stored else 0

    def hear(self, rank: int, event: Event) -> None:
        self._saves.hear(rank, event)

    def poll(self) -> None:
        if self._upload and self._upload.done():
            self._upload.result()
            self._upload = None
        if not self._upload and time.monotonic() > self._next_try and (commit := self._new()):
            self._upload = in_thread(self._try_to_store, commit)

    def store_last(self, succeeded: bool) -> bool:
        """Once training has ended. False if a checkpoint is left on the nodes."""
        if self._upload:
            self._upload.result()
        commit = self._new(ended=True, succeeded=succeeded)
        return commit is None or self._try_to_store(commit)

    def _new(self, ended: bool = False, succeeded: bool = False) -> Commit | None:
        before = self.stored.checkpoint if self.stored else None
        commit = self._saves.next_commit(before, ended, succeeded)
        return commit if commit and commit.checkpoint != before else None

    def _try_to_store(self, commit: Commit) -> bool:
        """A failure is reported, and does not end training."""
        held = set(commit.sources.values())
        claims = [self._peers.call(at, "claim", folder=f, is_held=True) for at, f in held]
        try:
            if not all(claim.exception() or claim.result() for claim in claims):
                return False
            self._store(commit)
        except (Failure, FormatError, OSError) as error:
            self._journal.note(f"A checkpoint could not be stored: {error}")
            self._next_try = time.monotonic() + _RETRY_SECONDS
            return False
        finally:
            # After a failure too, or an outage of the store would fill the nodes' disks.
            for rank, folder in held:
                self._peers.call(rank, "claim", folder=folder, is_held=False)
        return True

    def _store(self, commit: Commit) -> None:
        new, files = self.store.begin(commit.checkpoint, self.stored), commit.checkpoint.files
        uploads = defaultdict(list)
        for file in (file for file in files if file.sha256 not in new.reused):
            if file.owner not in commit.sources:
                raise FormatError(f"{file.path} has gone from the previous checkpoint")
            rank, folder = commit.sources[file.owner]
            uploads[rank].append([f"{folder}/{file.path}", file.sha256, new.key(file)])
        _upload(self._peers, uploads)
        self.store.commit(new)
        self.stored = new
        self._journal.tell("stored", what=str(new), bytes=sum(file.size for file in files))


class ModelUploader:
    def __init__(self, launch: Launch, store: Storage, peers: Peers, journal: Journal) -> None:
        self._launch, self._store, self._peers, self._journal = launch, store, peers, journal
        self._names = [each.name for each in launch.nodes]
        self._description = f"{launch.keys.model}/{DESCRIPTION}"

    def is_stored(self) -> bool:
        return self._patiently(lambda: self._store.read(self._description)) is not None

    def store(self) -> None:
        """Join all nodes' output. The description goes last, and marks it as complete."""
        outputs = [call.result() for call in self._peers.call_all("list_output")]
        if self._launch.program and not any(each["files"] for each in outputs):
            outputs = [self._patiently(lambda: self._peers.call(0, "list_workdir").result())]
            kept = ", so the model is what it wrote in its working folder" * bool(
                outputs[0]["files"]
            )
            self._journal.note(f"Nothing was written to $GPUFLOW_OUTPUT_DIR{kept}")
        listings = {name: each["files"] for name, each in zip(self._names, outputs, strict=False)}
        files, uploads = join_outputs(listings, self._journal.note), defaultdict(list)
        for name, (node, path) in files.items():
            rank = self._names.index(node)
            source = f"{outputs[rank]['folder']}/{path}"
            uploads[rank].append([source, listings[node][path], self._key(node, name)])
        self._patiently(lambda: self._store.delete(self._launch.keys.model))
        self._patiently(lambda: _upload(self._peers, uploads))
        self._patiently(
            lambda: self._store.write(self._description, self._launch.description.encode())
        )
        self._journal.note(f"Stored the model, {len(files):,} file{'s' * (len(files) != 1)}")

    def add(self, folder: str, files: dict[str, str]) -> None:
        """Further files of the first node, by their paths in the folder and their checksums."""
        uploads = [
            [f"{folder}/{n}", sha256, self._key(self._names[0], n)] for n, sha256 in files.items()
        ]
        self._patiently(lambda: _upload(self._peers, {0: uploads}))

    def _key(self, node: str, name: str) -> str:
        return f"{self._launch.keys.model}/{f'{node}/' * (name == DESCRIPTION)}{name}"

    def _patiently(self, work: Callable[[], _Result]) -> _Result:
        """The nodes hold the only copy of the model, so an outage of the store is waited out."""
        deadline, said = time.monotonic() + _OUTAGE_SECONDS, ""
        while True:
            try:
                return work()
            except (Failure, OSError) as error:
                is_transient = as_failure(error, "").cause == "transient"
                if not is_transient or self._peers.has_lost_one or time.monotonic() > deadline:
                    raise
                if said != (said := str(error)):
                    self._journal.note(f"{error}\nWaiting for the store")
            time.sleep(_RETRY_SECONDS)


def _upload(peers: Peers, files: dict[int, list[list[str]]]) -> None:
    calls = [peers.call(rank, "upload", files=own) for rank, own in files.items()]
    # All have ended before a failure is raised, so that no upload overlaps the next try.
    futures.wait(calls)
    for call in calls:
        call.result()
