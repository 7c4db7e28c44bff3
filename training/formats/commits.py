"""Decides when the saves that nodes announce add up to a complete checkpoint."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from .checkpoints import Checkpoint, SavedFile, pattern_of
from .events import Event

# How long one node's save waits for other nodes to begin theirs: any, and those that did before.
_PEER_SECONDS = 0.5
_LAGGARD_SECONDS = 60.0


@dataclass(frozen=True)
class Commit:
    checkpoint: Checkpoint
    # The number of the node that holds each owner's files, and their folder there. The rest are
    # in the store already.
    sources: dict[int, tuple[int, str]] = field(default_factory=dict)


class TrainerSaves:
    """The built-in trainer's checkpoint is complete when every rank has saved the same step."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._parts: dict[int, dict[int, tuple[int, Event]]] = {}
        self._complete: Commit | None = None

    def hear(self, node: int, event: Event) -> None:
        if event["kind"] == "restoring":
            self._parts, self._complete = {}, None
        if event["kind"] != "saved":
            return
        parts = self._parts.setdefault(event["step"], {})
        parts[event["rank"]] = node, event
        if len(parts) == self._ranks:
            del self._parts[event["step"]]
            files = [
                SavedFile(**file) for rank in sorted(parts) for file in parts[rank][1]["files"]
            ]
            sources = {rank: (holder, saved["folder"]) for rank, (holder, saved) in parts.items()}
            self._complete = Commit(Checkpoint(files, event["step"]), sources)

    def next_commit(self, stored: Checkpoint | None, ended: bool, succeeded: bool) -> Commit | None:
        # A journal that a power cut shortened ends before what is already in the store.
        stored_step = (stored.step or 0) if stored else 0
        is_newer = self._complete and (self._complete.checkpoint.step or 0) > stored_step
        return self._complete if is_newer else None


class ScriptSaves:
    """A script's checkpoint is the latest snapshot of each node, when none is behind."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._snapshots: dict[int, tuple[str, list[SavedFile]]] = {}
        self._saving: set[int] = set()
        self._saved_at = 0.0

    def hear(self, node: int, event: Event) -> None:
        if event["kind"] == "restoring":
            self._saving.discard(node)
            self._snapshots.pop(node, None)
        elif event["kind"] == "saving":
            self._saving.add(node)
        elif event["kind"] == "saved":
            self._saving.discard(node)
            files = [SavedFile(owner=node, **file) for file in event["files"]]
            self._snapshots[node] = event["folder"], files
            self._saved_at = time.monotonic()

    def next_commit(self, stored: Checkpoint | None, ended: bool, succeeded: bool) -> Commit | None:
        nodes, waited = self._nodes, time.monotonic() - self._saved_at
        if not self._snapshots or (nodes > 1 and not ended and waited < _PEER_SECONDS):
            return None
        before = stored.files if stored else []
        files = [file for file in before if heir_of(file, nodes) not in self._snapshots]
        files += [file for _, saved in self._snapshots.values() for file in saved]
        new = set(files) - set(before)
        fresh = {file.owner for file in new}
        # A node that is saving again has a complete snapshot, which may still be the newest.
        unfinished = self._saving - fresh
        patterns = {pattern_of(file.path) for file in new}
        behind = any(
            file.owner not in fresh and pattern_of(file.path) in patterns for file in files
        )
        patient = not succeeded and (ended or waited < _LAGGARD_SECONDS)
        if (unfinished or behind) and patient:
            return None
        sources = {node: (node, folder) for node, (folder, _) in self._snapshots.items()}
        return Commit(Checkpoint(sorted(files, key=lambda file: (file.owner, file.path))), sources)


def superseded(before: Checkpoint, after: Checkpoint) -> list[str]:
    """List the numbered saves that the first node has deleted in favour of later ones.

    A script that does so counts on a shared disk, on which the other nodes' parts go too.
    """

    def paths(checkpoint: Checkpoint) -> set[PurePosixPath]:
        own = (PurePosixPath(file.path) for file in checkpoint.files if file.owner == 0)
        return {part for path in own for part in (path, *path.parents)}

    kept = paths(after)
    patterns = {pattern_of(str(path)) for path in kept}
    gone = (path for path in paths(before) - kept if path.parent in kept)
    return sorted(str(path) for path in gone if pattern_of(str(path)) in patterns)


def heir_of(file: SavedFile, nodes: int) -> int:
    """Return the node that holds a script's file: its owner, or node 0 if that no longer exists."""
    return file.owner if file.owner < nodes else 0


def files_for_ranks(checkpoint: Checkpoint, own: range, world_size: int) -> list[SavedFile]:
    is_resized = checkpoint.owners != world_size
    return [file for file in checkpoint.files if is_resized or file.owner == 0 or file.owner in own]


def files_for_script(files: list[SavedFile], node: int) -> list[SavedFile]:
    """Return all nodes' files for one node, as on a shared disk. If names clash, its own wins."""
    ranked = sorted(files, key=lambda file: (file.owner == node, -file.owner))
    return list({file.path: file for file in ranked}.values())
