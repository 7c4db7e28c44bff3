"""Reads and copies a run's checkpoints on the controller."""

from __future__ import annotations

from collections.abc import Callable

from gpuflow.core.progress import note
from gpuflow.core.store import Store, keys
from gpuflow.training.formats.checkpoints import CheckpointStore, StoredCheckpoint
from gpuflow.training.formats.files import FormatError, has_checksum, leaves_folder


class Checkpoints(CheckpointStore):
    _store: Store

    def __init__(self, store: Store, run_id: str, *place: str) -> None:
        super().__init__(store, keys.of_run(run_id, keys.CHECKPOINTS, *place), note)

    def newest_complete(self) -> StoredCheckpoint | None:
        return self.newest_sound(self._find_damage)

    def copy_from(
        self, source: Store, stored: StoredCheckpoint, confirm: Callable[[], None]
    ) -> None:
        """Copy a checkpoint here. `confirm` may raise before the commit, which prunes others."""
        if any(leaves_folder(stored.key(file)) for file in stored.checkpoint.files):
            raise FormatError("a file's name leads out of its folder")
        ours = self.newest()
        have = {(ours.key(file), file.sha256) for file in ours.checkpoint.files} if ours else set()
        for file in stored.checkpoint.files:
            if (stored.key(file), file.sha256) in have:
                continue
            with source.fetched(stored.key(file)) as path:
                if not has_checksum(path, file.sha256):
                    raise FormatError(f"{file.path} does not match its checksum")
                self._store.upload(path, stored.key(file))
        confirm()
        self.commit(stored)

    def _find_damage(self, stored: StoredCheckpoint) -> str | None:
        for file in stored.checkpoint.files:
            with self._store.fetched(stored.key(file)) as path:
                if not has_checksum(path, file.sha256):
                    return stored.key(file)
        return None
