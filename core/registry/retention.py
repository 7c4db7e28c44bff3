"""Removes the checkpoints and shards of a job's old runs. Models, records and logs stay."""

from __future__ import annotations

from gpuflow.core.progress import note
from gpuflow.core.registry.versions import Versions
from gpuflow.core.run.lease import has_live_owner
from gpuflow.core.run.record import RunRecord, find_record, run_ids
from gpuflow.core.store import Store, keys
from gpuflow.core.units import count, size
from gpuflow.training.formats.model import has_weights, may_be_model
from gpuflow.training.formats.shards import Dataset


def apply_retention(store: Store, name: str, kept_runs: int) -> None:
    """Delete old runs' checkpoints, and the shards that no kept run needs.

    If a run cannot be read, this raises before deleting anything, as it may need any shard.
    """
    expired = _expired(store, name, kept_runs)
    manifests = {run_id: _shards_of(store, run_id) for run_id in run_ids(store)}
    needed = {s for run_id, shards in manifests.items() if run_id not in expired for s in shards}
    unneeded = {s for run_id in expired for s in manifests.get(run_id, ())} - needed
    stored = store.sizes(keys.SHARDS)
    shards = unneeded & stored.keys()
    freed, emptied = sum(stored[shard] for shard in shards), 0
    for shard in shards:
        store.delete(keys.shard(shard))
    for run_id in expired:
        files = store.sizes(keys.of_run(run_id, keys.CHECKPOINTS))
        if files and not _are_only_weights(store, run_id, files):
            store.delete(keys.of_run(run_id, keys.CHECKPOINTS))
            freed, emptied = freed + sum(files.values()), emptied + 1
        # Last, so that a removal that was cut short is finished by the next.
        if manifests.get(run_id):
            store.delete(keys.of_run(run_id, keys.DATASET))
        store.delete(keys.of_run(run_id, keys.INPUTS))
    if freed:
        note(
            f"Retention: removed {count(len(shards), 'shard')} and the checkpoints of "
            f"{count(emptied, 'old run')} ({size(freed)})"
        )


def _expired(store: Store, name: str, kept_runs: int) -> set[str]:
    records = filter(None, (find_record(store, run_id) for run_id in run_ids(store)))
    finished: list[RunRecord] = sorted(
        (r for r in records if r.name == name and r.status in ("completed", "rejected")),
        key=lambda record: record.started_at,
    )
    spared = {each.run_id for each in [r for r in finished if not r.rehearsal][-kept_runs:]}
    if champion := Versions(store, name).champion():
        spared.add(champion.run_id)
    old = (record.run_id for record in finished if record.torn_down)
    return {run_id for run_id in old if run_id not in spared and not has_live_owner(store, run_id)}


def _are_only_weights(store: Store, run_id: str, checkpoints: dict[str, int]) -> bool:
    """Return whether the checkpoints hold the run's only weights, as its model is a mere log."""
    model = store.sizes(keys.of_run(run_id, keys.MODEL))
    return not has_weights(model) and (has_weights(checkpoints) or not may_be_model(model))


def _shards_of(store: Store, run_id: str) -> set[str]:
    names = set()
    if manifest := store.read(keys.of_run(run_id, keys.DATASET)):
        names = {shard.name for shard in Dataset.load(manifest).all_shards}
    if store.children(keys.of_run(run_id, keys.INPUTS)) and (record := find_record(store, run_id)):
        names |= {name for each in record.inputs for name in each.shards}
    return names
