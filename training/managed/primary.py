"""The primary's further work: joins the replicas' saves into checkpoints, and their models."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

from ..formats.checkpoint_store import CheckpointStore, StoredCheckpoint
from ..formats.commits import ScriptSaves, TrainerSaves
from ..formats.events import Event
from ..formats.launch import Launch
from ..formats.model import DESCRIPTION, join_outputs
from .exchange import Exchange
from .failure import Failure
from .meeting import GONE
from .staging import stage_workdir, staged_output, staged_save


class Primary:
    def __init__(self, exchange: Exchange, launch: Launch, note: Callable[[str], None]) -> None:
        self._exchange, self._launch, self._note = exchange, launch, note
        self._generations = CheckpointStore(exchange, exchange.run_id, note)
        replicas = len(launch.roles)
        self._saves = ScriptSaves(replicas) if launch.is_script else TrainerSaves(launch.world_size)
        self.stored: StoredCheckpoint | None = None
        self.step, self._active_at = 0, time.monotonic()
        # Each replica's output once it has succeeded, and those that have ended either way.
        self._outputs: dict[int, dict[str, str]] = {}
        self._ended: set[int] = set()

    @property
    def has_model(self) -> bool:
        return self._exchange.read(self.model_key(DESCRIPTION)) is not None

    @property
    def is_over(self) -> bool:
        return len(self._ended) == len(self._launch.roles)

    @property
    def has_failed(self) -> bool:
        return bool(self._ended - self._outputs.keys())

    def model_key(self, name: str) -> str:
        return self._exchange.of_run(f"model/{name}")

    def choose_checkpoint(self) -> StoredCheckpoint | None:
        self.stored = self._generations.newest_complete()
        if self.stored:
            self._note(f"Continuing from {self.stored}")
        return self.stored

    def hear(self, number: int, message: Event) -> None:
        self._active_at = time.monotonic()
        self._saves.hear(number, message)
        self.step = max(self.step, message.get("step", 0))
        if message["kind"] in ("over", GONE):
            self._ended.add(number)
        if message.get("output") is not None:
            self._outputs[number] = message["output"]

    def raise_if_stalled(self) -> None:
        if time.monotonic() - self._active_at > self._launch.stall_seconds:
            raise Failure(
                "No step, log line or checkpoint for the time of limits.stall, so the job is taken "
                "to be hung. If it is meant to be silent for so long, raise that.",
                "passing",
            )

    def collect(self, ended: bool = False) -> None:
        before = self.stored.checkpoint if self.stored else None
        offer = self._saves.next_commit(
            before, ended, succeeded=self.is_over and not self.has_failed
        )
        if offer is None or offer.checkpoint == before:
            return
        generation = self._generations.begin(offer.checkpoint)
        for file in offer.checkpoint.files:
            if not self._generations.carry_over(self.stored, generation, file):
                self._exchange.move(staged_save(self._exchange, file), generation.key(file))
        self._generations.finish(generation)
        self.stored, self._active_at = generation, time.monotonic()
        self._note(f"Stored {generation}")

    def store_model(self, workdir: Path) -> None:
        """The description goes last, and so marks the folder as whole."""
        roles, exchange = self._launch.roles, self._exchange
        listings = {roles[number].name: self._outputs[number] for number in sorted(self._outputs)}
        if self._launch.is_script and not any(listings.values()):
            listings = {roles[0].name: stage_workdir(exchange, roles[0].name, workdir)}
            self._note("Nothing was written to $GPUFLOW_OUTPUT_DIR, so the working folder is used")
        exchange.delete(exchange.of_run("model"))
        for name, (replica, path) in join_outputs(listings, self._note).items():
            kept_as = f"{replica}/{name}" if name == DESCRIPTION else name
            exchange.move(staged_output(exchange, replica, path), self.model_key(kept_as))
        exchange.write(self.model_key(DESCRIPTION), self._launch.description.encode())
        self._note("Stored the model")
