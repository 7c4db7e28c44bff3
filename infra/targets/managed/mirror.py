"""Carries a run's files between the store and an exchange that is not the store."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from gpuflow.core.errors import TryAgain
from gpuflow.core.progress import note
from gpuflow.core.registry.gate import champion_for_nodes
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.run.run import CODE, DATASET, MODEL, REQUIREMENTS, Run, shard_key
from gpuflow.core.store import Store
from gpuflow.core.units import count
from gpuflow.training.formats.checkpoint_store import StoredCheckpoint
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.model import DESCRIPTION
from gpuflow.training.formats.spec import CHAMPION

_TRANSFERS = 8


def send_inputs(run: Run, exchange: Store, shards: set[str]) -> None:
    have, wanted = exchange.sizes(shard_key("")), run.store.sizes(shard_key(""))
    lacking = [shard_key(name) for name in shards if have.get(name, -1) != wanted.get(name)]
    own = set(run.store.children(run.key("").rstrip("/"))) & {CODE, DATASET, REQUIREMENTS}
    pretrained = [run.record.pretrained] if run.record.pretrained else []
    _copy(run.store, exchange, [*lacking, *map(run.key, own), *pretrained])
    if generation := run.checkpoints.newest_complete():
        _copy_checkpoint(run.store, exchange, run.id, generation)
    copy_model(run.store, exchange, run.id)
    if champion := champion_for_nodes(run):
        for name in run.store.sizes(champion.folder):
            with run.store.fetched(f"{champion.folder}/{name}") as path:
                exchange.upload(path, f"{run.key(CHAMPION)}/{name}")
    note(f"Sent the code and {count(len(lacking), 'shard')} to {exchange.location}")


def fetch_checkpoint(exchange: Store, store: Store, run_id: str) -> None:
    theirs, ours = Checkpoints(exchange, run_id).newest(), Checkpoints(store, run_id).newest()
    if theirs and theirs != ours:
        try:
            _copy_checkpoint(exchange, store, run_id, theirs)
        except FormatError as error:
            # The job may have pruned it meanwhile.
            if Checkpoints(exchange, run_id).newest() != theirs:
                raise TryAgain(
                    f"The checkpoint was replaced while it was copied: {error}"
                ) from None
            note(f"{theirs} is damaged, and is passed over: {error}")


def copy_model(source: Store, destination: Store, run_id: str) -> None:
    folder = f"runs/{run_id}/{MODEL}"
    names = source.sizes(folder).keys()
    if DESCRIPTION in names:
        _copy(source, destination, (f"{folder}/{name}" for name in names - {DESCRIPTION}))
        _copy(source, destination, [f"{folder}/{DESCRIPTION}"])


def _copy_checkpoint(
    source: Store, destination: Store, run_id: str, generation: StoredCheckpoint
) -> None:
    checkpoints = Checkpoints(destination, run_id)
    for file in generation.checkpoint.files:
        with source.fetched(generation.key(file)) as path:
            checkpoints.add(generation, file, path)
    checkpoints.finish(generation)


def _copy(source: Store, destination: Store, keys: Iterable[str]) -> None:
    def copy(key: str) -> None:
        with source.fetched(key) as path:
            if not path.exists():
                raise FormatError(f"{source.url(key)} is missing")
            destination.upload(path, key)

    with ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(copy, keys))
