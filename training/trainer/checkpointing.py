"""Decides when all ranks save, and writes and announces each save while training goes on."""

from __future__ import annotations

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..formats.checkpoints import SavedFile, prune_saves, rank_file, save_folder
from ..formats.events import Journal
from ..formats.files import replacing, sha256_of
from ..formats.spec import SAVE_REQUEST, Settings
from .state import TrainingState, on_host

_LONGEST_GAP_SECONDS = 5.0
# A run that saves often does so at most every few seconds, and with this share of its time.
_SHORTEST_INTERVAL_SECONDS, _SAVING_SHARE = 5.0, 0.02


class Checkpointer:
    def __init__(self, state: TrainingState, settings: Settings, attempt: Path) -> None:
        self._state, self._settings, self._attempt = state, settings, attempt
        self._saved_step = self._asked_step = state.tally.step
        self._ask_at_step = state.tally.step + 1
        self._saved_time = self._asked_time = time.monotonic()
        self._rank, self._writer = dist.get_rank(), ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        # What the last save has taken, its writing included.
        self._save_seconds = 0.0

    def is_due(self) -> bool:
        if self._writing and self._writing.done():
            self.wait()
        step, every = self._state.tally.step, self._settings.checkpoint_steps
        by_time = step >= self._ask_at_step and self._ask_rank_zero(step)
        return by_time or (every is not None and step % every == 0)

    def save(self) -> None:
        """Save in the background. Training waits for a copy in memory, and for the last save."""
        step, device = self._state.tally.step, self._state.device
        if step == self._saved_step:
            return
        self.wait()
        # No rank may prune an older save before the last one is complete.
        dist.barrier()
        began = time.monotonic()
        snapshot, copied = self._state.snapshot(), None
        shards = {name: on_host(tensor) for name, tensor in self._state.shards().items()}
        if device.type == "cuda":
            copied = torch.cuda.current_stream(device).record_event()
        self._writing = self._writer.submit(self._write, step, snapshot, shards, copied)
        self._saved_step, self._saved_time = step, time.monotonic()

        def measure(_: object) -> None:
            self._save_seconds = time.monotonic() - began

        self._writing.add_done_callback(measure)

    def wait(self) -> None:
        """Wait until the last save is written. Raise its error if it has failed."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(
        self,
        step: int,
        snapshot: dict[str, Any],
        shards: dict[str, torch.Tensor],
        copied: torch.cuda.Event | None,
    ) -> None:
        path = save_folder(self._attempt, step) / rank_file(self._rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.environ["LOCAL_RANK"] == "0":
            prune_saves(self._attempt, but=path.parent)
        if copied:
            copied.synchronize()
        # The copy that has to survive a crash is the store's.
        with replacing(path, durable=False) as scratch:
            torch.save(snapshot, scratch)
        paths = [path, *self._state.strategy.write_shards(shards, path.parent)]
        files = [SavedFile(self._rank, p.name, p.stat().st_size, sha256_of(p)) for p in paths]
        Journal(self._attempt).write(
            "saved",
            rank=self._rank,
            step=step,
            folder=str(path.parent),
            files=[*map(asdict, files)],
        )

    def _ask_rank_zero(self, step: int) -> bool:
        """Ask rank 0 whether a save is due and at which step to ask next, since clocks differ."""
        now, interval = time.monotonic(), self._settings.checkpoint_seconds
        if self._settings.saves_often and not self._writing:
            affordable = max(_SHORTEST_INTERVAL_SECONDS, self._save_seconds / _SAVING_SHARE)
            interval = min(interval, affordable)
        steps = step - self._asked_step
        pace = steps / max(now - self._asked_time, 1e-6)
        gap = max(1, min(int(pace * min(interval / 4, _LONGEST_GAP_SECONDS)), 4 * steps))
        is_due = now - self._saved_time >= interval or self._take_request()
        answer = torch.tensor([is_due, gap], device=self._state.device)
        dist.broadcast(answer, src=0)
        due, gap = answer.tolist()
        self._asked_step, self._asked_time, self._ask_at_step = step, now, step + gap
        return bool(due)

    def _take_request(self) -> bool:
        request = self._attempt / SAVE_REQUEST
        if self._rank != 0 or not request.exists():
            return False
        request.unlink()
        return True
