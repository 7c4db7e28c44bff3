"""Chooses the saves that training starts from, and sees whether it gets anywhere with them."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ..formats.checkpoints import StoredCheckpoint
from ..formats.events import Event, Journal
from ..formats.files import is_out_of_space
from ..formats.launch import Launch
from ..formats.model import may_be_model
from .diagnosis import ProgramError
from .outputs import CheckpointUploader

# A program that has run for so long has got past its start, though it may log and save nothing.
_STARTING_SECONDS = 600
_ABOUT_LOADING = re.compile(r"load|checkpoint|resum|restor|pickle", re.IGNORECASE)


class Resumer:
    def __init__(
        self,
        launch: Launch,
        journal: Journal,
        uploaders: list[CheckpointUploader],
        ask_all: Callable[..., list[Any]],
    ) -> None:
        """Prepare to restore. `ask_all` calls a method on every node, and returns the results."""
        self._launch, self._journal, self._ask_all = launch, journal, ask_all
        self._untried = {each: iter(each.store.committed()) for each in uploaders}
        self._restored: dict[CheckpointUploader, StoredCheckpoint] = {}
        self._is_fallback = self._has_progressed = self._is_reading_known = False
        self._began_at, self._resumed_ranks = time.monotonic(), 0

    @property
    def has_saves(self) -> bool:
        return bool(self._restored)

    @property
    def is_on_trial(self) -> bool:
        """Return whether a start from older saves has yet to show that it does better.

        Until then nothing is stored, or a fault that has nothing to do with the saves could put a
        file of settings in front of the good ones.
        """
        is_starting = time.monotonic() - self._began_at < _STARTING_SECONDS
        return self._is_fallback and is_starting and not self._has_progressed

    def restore(self) -> None:
        """Give the nodes the newest sound saves that have not been tried, or else none."""
        self._restored = {}
        for uploader, untried in self._untried.items():
            ask = partial(self._ask_all, "restore")
            if uploader.place:
                ask = partial(self._ask_all, "restore_elsewhere", place=uploader.place)
            uploader.stored = uploader.store.newest_sound(partial(_fetch, ask), untried)
            if uploader.stored:
                self._restored[uploader] = uploader.stored
            else:
                ask()
        if self._restored and self._launch.trainer:
            self._journal.note(f"Continuing from {self._names}")
        elif self._restored:
            added = " ".join(self._launch.resume_args)
            flags = f", and added {added} to its arguments" if added else ""
            self._journal.note(f"Restored {self._names} for the program{flags}")
        elif self._is_fallback:
            self._journal.note("No earlier save is left to try, so training starts afresh")
        self._has_progressed = self._is_reading_known = False
        self._began_at, self._resumed_ranks = time.monotonic(), 0

    def hear(self, event: Event) -> None:
        self._resumed_ranks += event["kind"] == "resumed"
        has_loaded = self._resumed_ranks == self._launch.world_size or event["kind"] == "progress"
        if has_loaded or event.get("has_logged") or event.get("is_model"):
            self._has_progressed = True
        if event["kind"] == "saved" and self._launch.program and self._restored:
            self._see_first_save(event)

    def may_blame_saves(self, error: ProgramError) -> bool:
        """Return whether the program has failed before it got anywhere with what was restored."""
        is_early = time.monotonic() - self._began_at < _STARTING_SECONDS
        is_likely = is_early or _ABOUT_LOADING.search(str(error)) is not None
        is_possible = self.has_saves and not self._has_progressed
        return is_possible and is_likely and not is_out_of_space(str(error))

    def pass_over(self, error: ProgramError) -> None:
        for uploader, stored in self._restored.items():
            uploader.wait_for_upload()
            uploader.store.spare(stored)
        self._is_fallback = True
        self._journal.note(
            f"Training could not go on from {self._names}, which stays in the store. "
            f"It failed with: {str(error).strip().splitlines()[-1]}"
        )

    @property
    def _names(self) -> str:
        return " and ".join(map(str, self._restored.values()))

    def _see_first_save(self, event: Event) -> None:
        """Keep the restored save from being pruned, unless the program is seen to have read it."""
        uploader, stored = next(iter(self._restored.items()))
        is_model = may_be_model({file.path: file.size for file in stored.checkpoint.files})
        if self._is_reading_known or event["place"] != uploader.place:
            return
        if is_model and not event["is_model"]:
            # It may write its settings before it loads anything.
            return
        self._is_reading_known = True
        if not event["has_read"]:
            uploader.store.spare(stored)
        if event["has_read"] is False:
            self._journal.note(
                f"The program has started over: it saves without having read {stored}, which "
                "stays in the store. If it resumes only with a flag, give that in train.resume_args"
            )


def _fetch(ask_all: Callable[..., list[Any]], stored: StoredCheckpoint) -> str | None:
    """Have every node fetch it. Return the key of a damaged file, if it has one."""
    damaged = ask_all(folder=stored.folder, manifest=stored.manifest().decode())
    return next(filter(None, damaged), None)
