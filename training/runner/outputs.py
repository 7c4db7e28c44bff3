"""Directs, on the leader, the storing of checkpoints and the model.

Nodes upload their own files.
"""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from ..formats.checkpoints import CheckpointStore, StoredCheckpoint
from ..formats.commits import Commit, ScriptSaves, TrainerSaves, superseded
from ..formats.events import Event, Journal
from ..formats.files import FormatError
from ..formats.launch import Launch
from ..formats.model import (
    CHAMPION_METRICS,
    DESCRIPTION,
    LAST_CHECKPOINT,
    METRICS,
    TRAINERS_SCORES,
    has_weights,
    join_outputs,
    may_be_model,
)
from ..formats.storage import Storage
from .diagnosis import DAMAGED, Failure
from .machine import NodeInfo
from .outage import RETRY_SECONDS, patiently
from .peers import Peers, in_thread

_Result = TypeVar("_Result")
# A node's `folder`, with its `files`' checksums and their `sizes`.
_Listing = dict[str, Any]
# A node's rank, and a file's path there and checksum.
_Source = tuple[int, str, str]


class _Uploader:
    def __init__(self, launch: Launch, host: NodeInfo, store: Storage, peers: Peers) -> None:
        self._launch, self._host, self._store, self._peers = launch, host, store, peers
        self._journal = Journal(host.attempt(launch.number))

    def _patiently(self, work: Callable[[], _Result]) -> _Result:
        """Do the work, waiting out a store outage, since the nodes hold the only copy."""

        def is_hopeless() -> bool:
            # Whoever has asked for a salvage waits for it, and decides.
            return self._peers.has_failed_a_call or bool(self._host.salvaging)

        self._peers.has_failed_a_call = False
        return patiently(work, self._launch, self._host, self._journal, is_hopeless)

    def _send(self, files: dict[int, list[list[str]]]) -> None:
        """Have the nodes upload files, given by rank as a path, a checksum and a key each."""
        calls = [self._peers.call(rank, "upload", files=own) for rank, own in files.items()]
        # All have ended before a failure is raised, so that no upload overlaps the next try.
        futures.wait(calls)
        for call in calls:
            call.result()


class CheckpointUploader(_Uploader):
    """Stores the newest complete checkpoint while training goes on, and passes over older ones."""

    def __init__(
        self, launch: Launch, host: NodeInfo, store: Storage, peers: Peers, place: str = ""
    ) -> None:
        """Prepare to store saves from the checkpoint folder, or from one of OTHER_PLACES."""
        super().__init__(launch, host, store, peers)
        folder = f"{launch.keys.checkpoints}/{place}".rstrip("/")
        self.place, self.store = place, CheckpointStore(store, folder, self._journal.note)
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
        if event["kind"] == "restoring" or event.get("place", "") == self.place:
            self._saves.hear(rank, event)

    def wait_for_upload(self) -> None:
        if self._upload:
            self._upload.result()

    def poll(self) -> None:
        if self._upload and self._upload.done():
            self._upload.result()
            self._upload = None
        if not self._upload and time.monotonic() > self._next_try and (commit := self._new()):
            self._upload = in_thread(self._try_to_store, commit)

    def store_last(self, succeeded: bool) -> None:
        """Store the last save after training. Raise if a checkpoint is left on the nodes."""
        self.wait_for_upload()
        if commit := self._new(ended=True, succeeded=succeeded):
            try:
                self._patiently(lambda: self._store_claimed(commit))
            except (Failure, FormatError) as error:
                if isinstance(error, Failure) and not str(error).endswith(DAMAGED):
                    raise
                # No later try could store it, so it is no reason to keep the node.
                self._journal.note(f"The last save is damaged, and is left out: {error}")

    def _new(self, ended: bool = False, succeeded: bool = False) -> Commit | None:
        before = self.stored.checkpoint if self.stored else None
        commit = self._saves.next_commit(before, ended, succeeded)
        return commit if commit and commit.checkpoint != before else None

    def _try_to_store(self, commit: Commit) -> None:
        """Store a save during training. A failure is reported, and does not end training."""
        try:
            self._store_claimed(commit)
        except (Failure, FormatError, OSError) as error:
            if self._said != (said := str(error)):
                self._journal.note(f"A checkpoint could not be stored: {error}")
            self._next_try, self._said = time.monotonic() + RETRY_SECONDS, said
        else:
            self._said = ""

    def _store_claimed(self, commit: Commit) -> None:
        """Claim a save on its nodes and store it, unless a newer one has replaced it."""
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
        is_shared = before and self._launch.program and not self.place
        if before and is_shared and (old := superseded(before.checkpoint, new.checkpoint)):
            others = (rank for rank in self._peers.ranks if rank)
            futures.wait([self._peers.call(rank, "remove_saves", names=old) for rank in others])
        self._journal.tell("stored", what=str(new), bytes=sum(file.size for file in files))


def _sizes(listings: list[_Listing]) -> dict[str, int]:
    return {name: size for each in listings for name, size in each["sizes"].items()}


class ModelUploader(_Uploader):
    def __init__(self, launch: Launch, host: NodeInfo, store: Storage, peers: Peers) -> None:
        super().__init__(launch, host, store, peers)
        self._names = [each.name for each in launch.nodes]
        self._description = f"{launch.keys.model}/{DESCRIPTION}"

    def is_stored(self) -> bool:
        return self._patiently(lambda: self._store.read(self._description)) is not None

    def store(self) -> None:
        """Join all nodes' output. The description goes last, and marks it as complete."""
        outputs = self._listings("list_output")
        files = self._joined(outputs)
        if self._launch.program and not has_weights(_sizes(outputs)):
            files = self._from_elsewhere(outputs) | files
        has_patterns = self._launch.program and self._launch.program.metrics
        if has_patterns and METRICS not in files:
            for rank in self._peers.ranks:
                if found := self._peers.call(rank, "printed_scores").result():
                    files[METRICS] = rank, found[0], found[1]
                    break
            else:
                self._journal.note("No pattern of train.metrics has found a number in the output")
        lacks_scores = self._launch.program and not files.keys() & {METRICS, TRAINERS_SCORES}
        if lacks_scores and (found := self._peers.call(0, "find_scores").result()):
            files[TRAINERS_SCORES] = 0, found[0], found[1]
        uploads, broken = self._vetted(files)
        description = json.loads(self._launch.description) | {"not_finite": broken}
        description["packages"] = self._peers.call(self._host.rank, "packages").result()
        self._patiently(lambda: self._store.delete(self._launch.keys.model))
        self._store.expect({key: 0 for own in uploads.values() for *_, key in own})
        self._patiently(lambda: self._send(uploads))
        content = json.dumps(description, indent=1).encode()
        self._patiently(lambda: self._store.write(self._description, content))
        self._journal.note(f"Stored the model, {len(files):,} file{'' if len(files) == 1 else 's'}")

    def _vetted(self, files: dict[str, _Source]) -> tuple[dict[int, list[list[str]]], list[str]]:
        """Return each node's uploads, with secrets masked, and the names of broken weights."""
        calls = {
            rank: self._peers.call(
                rank, "vet", paths=[at[1] for at in files.values() if at[0] == rank]
            )
            for rank in {at[0] for at in files.values() if self._launch.program}
        }
        uploads, broken = defaultdict(list), []
        for name, (rank, path, sha256) in files.items():
            found = calls[rank].result() if calls else {"masked": {}, "broken": []}
            source = found["masked"].get(path, (path, sha256))
            uploads[rank].append([*source, self._key(self._names[rank], name)])
            if path in found["broken"]:
                broken.append(name)
        return uploads, broken

    def _from_elsewhere(self, outputs: list[_Listing]) -> dict[str, _Source]:
        """Find the weights of a program that has left none in the output folder."""
        is_empty = not any(each["files"] for each in outputs)
        call = partial(self._peers.call, 0, "list_workdir", only_saves=not is_empty)
        files = self._joined([self._patiently(lambda: call().result())])
        if is_empty or files:
            what = "Nothing was" if is_empty else "No weights were"
            kept = ", so the model is what it wrote in its working folder" if files else ""
            self._journal.note(f"{what} written to $GPUFLOW_OUTPUT_DIR{kept}")
        sizes = _sizes(saves := self._listings("list_checkpoint"))
        if has_weights(sizes) or (may_be_model(sizes) and not may_be_model(_sizes(outputs))):
            self._journal.note(
                f"$GPUFLOW_OUTPUT_DIR has no weights, so the last checkpoint joins the model, as "
                f"{LAST_CHECKPOINT}/"
            )
            files |= {f"{LAST_CHECKPOINT}/{name}": at for name, at in self._joined(saves).items()}
        return files

    def _listings(self, method: str) -> list[_Listing]:
        return [call.result() for call in self._peers.call_all(method)]

    def _joined(self, listings: list[_Listing]) -> dict[str, _Source]:
        by_node = {name: each["files"] for name, each in zip(self._names, listings, strict=False)}
        files = {}
        for name, (node, path) in join_outputs(by_node, self._journal.note).items():
            rank = self._names.index(node)
            files[name] = rank, f"{listings[rank]['folder']}/{path}", by_node[node][path]
        return files

    def add(self, folder: str, files: dict[str, str]) -> None:
        """Add files of the first node to the model, given by their paths and checksums."""
        uploads, _ = self._vetted({n: (0, f"{folder}/{n}", sha256) for n, sha256 in files.items()})
        self._patiently(lambda: self._send(uploads))

    def add_champions_metrics(self, found: dict[str, str]) -> None:
        key, content = f"{self._launch.keys.model}/{CHAMPION_METRICS}", json.dumps(found).encode()
        self._patiently(lambda: self._store.write(key, content))

    def _key(self, node: str, name: str) -> str:
        path = f"{node}/{name}" if name == DESCRIPTION else name
        return f"{self._launch.keys.model}/{path}"
