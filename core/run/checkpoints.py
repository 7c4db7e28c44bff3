"""A run's checkpoints, as the controller keeps them."""

from __future__ import annotations

from gpuflow.core.progress import note
from gpuflow.core.store import Store
from gpuflow.training.formats.checkpoint_store import CheckpointStore


class Checkpoints(CheckpointStore):
    def __init__(self, store: Store, run_id: str) -> None:
        super().__init__(store, run_id, note)
