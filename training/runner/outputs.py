"""The leader's part in storing checkpoints and the model. Each node uploads its own files."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import TypeVar

from ..formats.checkpoints import CheckpointStore, StoredCheckpoint
from ..formats.commits import Commit, ScriptSaves, TrainerSaves, superseded
from ..formats.events import Event, Journal
from ..formats.files import FormatError
from ..formats.launch import Launch
from ..formats.model import DESCRIPTION, METRICS, TRAINERS_SCORES, join_outputs
from ..formats.storage import Storage
from .diagnosis import Failure
from .machine import Host
from .outage import RETRY_SECONDS, patiently
from .peers import Peers, in_thread

_Result = TypeVar("_Result")


class _Uploader:
    def __init__(self, launch: Launch, host: Host, store: Storage, peers: Peers) -> None:
        self._launch, self._host, self._store, self._peers = launch, host, store, peers
        self._journal = Journal(host.attempt(launch.number))

    def _patiently(self, work: Callable[[], _Result]) -> _Result:
        """The nodes hold the only copy, so an outage of the store is waited out."""

        def is_hopeless() -> bool:
            # Whoever has asked for a salvage waits for it, and decides.
            return self._peers.has_failed_a_call or bool(self._host.salvaging)

        self._peers.has_failed_a_call = False
        return patiently(work, self._launch, self._host, self._journal, is_hopeless)

    def _send(self, files: dict[int, list[list[str]]]) -> None:
        """By the node's rank, each file's path, checksum and key."""
        calls = [self._peers.call(rank, "upload", files=own) for rank, own in files.items()]
        # All have ended before a failure is raised, so that no upload overlaps the next try.
        futures.wait(calls)
        for call in calls:
            call.result()


class CheckpointUploader(_Uploader):
    """Stores the newest complete checkpoint while training goes on, and passes over older ones."""

    def __init__(self, launch: Launch, host: Host, store: Storage, peers: Peers) -> None:
        super().__init__(launch, host, store, peers)
        self.store = CheckpointStore(store, launch.keys.checkpoints, self._journal.note)
        self.stored: StoredCheckpoint | None = None
        self._saves = (
            TrainerSaves(launch.world_size) if launch.trainer else ScriptSaves(len(launch.nodes))
        )
        self._upload: Future[None] | None = None
        self._next_try, self._said = 0.0, ""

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

    def store_last(self, succeeded: bool) -> None:
        """Once training has ended. Raises if a checkpoint is left on the nodes."""
        if self._upload:
            self._upload.result()
        if commit := self._new(ended=True, succeeded=succeeded):
            self._patiently(lambda: self._store_claimed(commit))

    def _new(self, ended: bool = False, succeeded: bool = False) -> Commit | None:
        before = self.stored.checkpoint if self.stored else None
        commit = self._saves.next_commit(before, ended, succeeded)
        return commit if commit and commit.checkpoint != before else None

    def _try_to_store(self, commit: Commit) -> None:
        """A failure is reported, and does not end training."""
        try:
            self._store_claimed(commit)
        except (Failure, FormatError, OSError) as error:
            if self._said != (said := str(error)):
                self._journal.note(f"A checkpoint could not be stored: {error}")
            self._next_try, self._said = time.monotonic() + RETRY_SECONDS, said
        else:
            self._said = ""

    def _store_claimed(self, commit: Commit) -> None:
        """A save that has made way for a newer one is passed over."""
        held = set(commit.sources.values())
        claims = [self._peers.call(at, "claim", folder=f, is_held=True) for at, f in held]
        try:
            if all(claim.exception() or claim.result() for claim in claims):
                self._store_files(commit)
        finally:
            # After a failure too, or the nodes could keep no newer save during an outage.
            futures.wait([self._peers.call(at, "claim", folder=f, is_held=False) for at, f in held])

    def _store_files(self, commit: Commit) -> None:
        new, files = self.store.begin(commit.checkpoint, self.stored), commit.checkpoint.files
        uploads, changed = defaultdict(list), [f for f in files if f.sha256 not in new.reused]
        for file in changed:
            if file.owner not in commit.sources:
                raise FormatError(f"{file.path} has gone from the previous checkpoint")
            rank, folder = commit.sources[file.owner]
            uploads[rank].append([f"{folder}/{file.path}", file.sha256, new.key(file)])
        self._store.expect({new.key(file): file.size for file in changed})
        self._send(uploads)
        self.store.commit(new)
        before, self.stored = self.stored, new
        if (
            before
            and self._launch.program
            and (old := superseded(before.checkpoint, new.checkpoint))
        ):
            others = (rank for rank in self._peers.ranks if rank)
            futures.wait([self._peers.call(rank, "remove_saves", names=old) for rank in others])
        self._journal.tell("stored", what=str(new), bytes=sum(file.size for file in files))


class ModelUploader(_Uploader):
    def __init__(self, launch: Launch, host: Host, store: Storage, peers: Peers) -> None:
        super().__init__(launch, host, store, peers)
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
        lacks_scores = self._launch.program and not files.keys() & {METRICS, TRAINERS_SCORES}
        if lacks_scores and (found := self._peers.call(0, "find_scores").result()):
            uploads[0].append([*found, self._key(self._names[0], TRAINERS_SCORES)])
        self._patiently(lambda: self._store.delete(self._launch.keys.model))
        self._store.expect({key: 0 for own in uploads.values() for *_, key in own})
        self._patiently(lambda: self._send(uploads))
        self._patiently(
            lambda: self._store.write(self._description, self._launch.description.encode())
        )
        self._journal.note(f"Stored the model, {len(files):,} file{'s' * (len(files) != 1)}")

    def add(self, folder: str, files: dict[str, str]) -> None:
        """Further files of the first node, by their paths in the folder and their checksums."""
        uploads = [
            [f"{folder}/{n}", sha256, self._key(self._names[0], n)] for n, sha256 in files.items()
        ]
        self._patiently(lambda: self._send({0: uploads}))

    def _key(self, node: str, name: str) -> str:
        return f"{self._launch.keys.model}/{f'{node}/' * (name == DESCRIPTION)}{name}"
