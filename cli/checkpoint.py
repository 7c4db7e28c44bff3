"""Copies a run's last checkpoint to this machine, for `gpuflow download --checkpoint`."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import Callable
from pathlib import Path

from gpuflow.cli.models import find_version
from gpuflow.cli.terminal import tell
from gpuflow.core.errors import BadInput
from gpuflow.core.registry.versions import Versions
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.run.record import load_record
from gpuflow.core.store import Store
from gpuflow.infra.lifecycle.execute import with_volume
from gpuflow.training.formats.checkpoints import OTHER_PLACES, SavedFile, StoredCheckpoint
from gpuflow.training.formats.commits import files_for_script
from gpuflow.training.formats.files import has_checksum, leaves_folder
from gpuflow.training.formats.storage import in_parallel

Choice = Callable[[list[str]], list[str]]


def copy_checkpoint(name: str, store: Store, folder: Path, choose: Choice) -> list[int]:
    """Copy the newest sound saves of a run, or of a version's run. Return the files' sizes."""
    is_job = Versions.exist(store, name.partition("@")[0])
    record = load_record(store, find_version(store, name)[1].run_id if is_job else name)

    def copy(volume: Store) -> list[int]:
        places = [Checkpoints(volume, record.run_id, *at) for at in ((), *zip(OTHER_PLACES))]
        # A run that trains on may prune a save while it is copied, so each try lists anew.
        tried: set[str] = set()
        while True:
            untried = ([s for s in at.committed() if s.folder not in tried] for at in places)
            if not (saves := [each[0] for each in untried if each]):
                raise BadInput(f"MODEL: the run {record.run_id} has no checkpoint")
            sizes, damaged = _copy(volume, saves, folder, choose)
            if not damaged:
                tell(f"This is {' and '.join(map(str, saves))}")
                return sizes
            tell(f"Warning: {damaged} is damaged or has been replaced, and is passed over")
            tried.add(damaged.folder)
            shutil.rmtree(folder)
            folder.mkdir()

    return asyncio.run(with_volume(store, record, copy))


def _copy(
    store: Store, saves: list[StoredCheckpoint], folder: Path, choose: Choice
) -> tuple[list[int], StoredCheckpoint | None]:
    """Copy the saves as the first node would get them. Return the sizes, and a damaged save."""
    files: dict[str, tuple[StoredCheckpoint, SavedFile]] = {}
    for stored in saves:
        place = Path(stored.folder).parent.name
        top = f"{place}/" if place in OTHER_PLACES else ""
        own = files_for_script(stored.checkpoint.files, 0)
        files |= {top + file.path: (stored, file) for file in own}

    def find_damage(path: str) -> StoredCheckpoint | None:
        stored, file = files[path]
        if leaves_folder(path) or path.startswith("/"):
            return stored
        try:
            store.download(stored.key(file), folder / path)
        except FileNotFoundError:
            return stored
        return None if has_checksum(folder / path, file.sha256) else stored

    chosen = choose(list(files))
    damaged = next(filter(None, in_parallel(find_damage, chosen)), None)
    return [files[path][1].size for path in chosen], damaged
