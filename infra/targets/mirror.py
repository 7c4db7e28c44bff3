"""Mirrors a run's part of the store in a volume or a bucket, for nodes that cannot reach it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace

from gpuflow.core.errors import TryAgain
from gpuflow.core.progress import note
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.store import Store, keys
from gpuflow.core.units import count
from gpuflow.training.formats.checkpoints import KEPT_CHECKPOINTS, OTHER_PLACES
from gpuflow.training.formats.files import FormatError, leaves_folder
from gpuflow.training.formats.inputs import PinnedInput
from gpuflow.training.formats.launch import LAUNCH, Launch, NodeShare
from gpuflow.training.formats.storage import in_parallel

# Below a run's checkpoints: those themselves, and a script's saves in other places.
_PLACES = [(), *((place,) for place in OTHER_PLACES)]


class _BeingWritten(Checkpoints):
    """A rename in a volume is not atomic, so a manifest that looks damaged may be on its way."""

    def _pass_over(self, number: str, damaged_key: str) -> None:
        return


class Mirror:
    def __init__(
        self, store: Store, volume: Store, run_id: str, confirm: Callable[[], None]
    ) -> None:
        """Pair a store with a volume. `confirm` raises once the run has another owner."""
        self._store, self._volume, self._run_id, self._confirm = store, volume, run_id, confirm

    def send(self, launch: Launch) -> None:
        """Copy the launch to the mirror, with all that it reads."""
        store, volume, own = self._store, self._volume, launch.keys
        have, wanted = volume.sizes(keys.SHARDS), store.sizes(keys.SHARDS)
        holders: list[NodeShare | PinnedInput] = [*launch.nodes, *launch.inputs]
        shards = {name for each in holders for name in each.shards}
        # A shard that the store lacks is reported by the runner that needs it.
        lacking = [keys.shard(n) for n in shards & wanted.keys() if have.get(n) != wanted[n]]
        inputs = [own.code, own.requirements, own.pretrained, launch.trainer and own.dataset]
        inputs += [f"{own.inputs}/{name}" for name in store.sizes(own.inputs)] if own.inputs else []
        if own.uv and own.uv.rpartition("/")[2] not in volume.children(keys.TOOLS):
            inputs.append(own.uv)
        _copy(store, volume, {key: key for key in [*lacking, *inputs] if isinstance(key, str)})
        # The one before the newest too, in case the program cannot resume from that.
        self._copy_checkpoints(store, volume, KEPT_CHECKPOINTS)
        self._copy_model(store, volume)
        mirrored = self.as_mirrored(launch)
        if own.champion:
            names, folder = store.sizes(own.champion), mirrored.keys.champion
            _copy(store, volume, {f"{own.champion}/{name}": f"{folder}/{name}" for name in names})
        volume.write(f"{own.attempt}/{LAUNCH}", mirrored.dump())
        note(f"Sent the code and {count(len(lacking), 'shard')} to {volume.location}")

    def as_mirrored(self, launch: Launch) -> Launch:
        """Return the launch with the mirror's champion, which lies in the run's own folder."""
        folder = launch.keys.champion and keys.of_run(self._run_id, keys.CHAMPION)
        return replace(launch, keys=replace(launch.keys, champion=folder))

    def fetch_all(self, has_succeeded: bool) -> None:
        """Copy the model home, and the checkpoints that a resume could need.

        A notebook's model has no description, and counts only after success.
        """
        has_model = self._copy_model(self._volume, self._store, has_succeeded)
        self._copy_checkpoints(self._volume, self._store, 1 if has_model else None)

    def fetch_checkpoint(self) -> None:
        for place in _PLACES:
            theirs = _BeingWritten(self._volume, self._run_id, *place)
            self._fetch_newest(theirs, Checkpoints(self._store, self._run_id, *place))

    def _fetch_newest(self, theirs: Checkpoints, ours: Checkpoints) -> None:
        if (newest := theirs.newest()) is None or newest == ours.newest():
            return
        try:
            ours.copy_from(self._volume, newest, self._confirm)
        except FormatError as error:
            # The job may have pruned it meanwhile.
            if theirs.newest() != newest:
                raise TryAgain(
                    f"The checkpoint was replaced while it was copied: {error}"
                ) from None
            note(f"{newest} is damaged, and is passed over: {error}")

    def remove(self) -> None:
        """Delete the run's files from the mirror. The shards stay for the next run."""
        self._volume.delete(keys.of_run(self._run_id))

    def _copy_checkpoints(self, source: Store, destination: Store, most: int | None) -> None:
        """Copy those of the newest checkpoints that are later than all which the other side has."""
        for place in _PLACES:
            ours = Checkpoints(destination, self._run_id, *place)
            for stored in reversed(Checkpoints(source, self._run_id, *place).committed()[:most]):
                newest = ours.newest()
                if newest and (newest == stored or int(newest.number) > int(stored.number)):
                    continue
                try:
                    ours.copy_from(source, stored, self._confirm)
                except FormatError as error:
                    note(f"{stored} is damaged, and is passed over: {error}")

    def _copy_model(self, source: Store, destination: Store, is_complete: bool = False) -> bool:
        """Copy the model if it is complete, and return whether it is."""
        folder, last = keys.of_run(self._run_id, keys.MODEL), keys.model_description(self._run_id)
        # Read first, as all other files are there by the time that it is.
        if not (is_complete or _is_whole(source.read(last))):
            return False
        files = {f"{folder}/{name}" for name in source.sizes(folder)}
        for key in sorted(filter(leaves_folder, files)):
            note(f"{source.url(key)} is left out, as its name leads out of the model's folder")
            files.remove(key)
        for part in (files - {last}, files & {last}):
            self._confirm()
            _copy(source, destination, {key: key for key in part})
        return True


def _is_whole(description: bytes | None) -> bool:
    try:
        return bool(json.loads(description or b""))
    except ValueError:
        return False


def _copy(source: Store, destination: Store, new_keys: Mapping[str, str]) -> None:
    def copy(key: str) -> None:
        with source.fetched(key) as path:
            if not path.exists():
                raise FormatError(f"{source.url(key)} is missing")
            destination.upload(path, new_keys[key])

    in_parallel(copy, new_keys)
