"""Snapshots a script's checkpoint folder whenever it holds a complete save."""

from __future__ import annotations

import json
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..formats.checkpoints import prune_saves, save_folder
from ..formats.events import Journal
from ..formats.files import sha256_of, write_json
from . import completeness

_STATE = "saves.json"
_POLL_SECONDS = 0.1
# How long the folder must lie still, if the save resembles the one before and if it does not.
_QUIET_SECONDS = 0.4
_UNUSUAL_QUIET_SECONDS = 60.0
# A script that saves without pause is snapshotted at least this often.
_OVERDUE_SECONDS = 5.0

# Size, change time and inode.
Stamps = dict[str, list[int]]


def adopt(attempt: str, folder: str, own: list[str]) -> None:
    """Note what was restored. Other nodes' files stay out of snapshots until they change here."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    stamps = _scan(Path(folder))
    sizes = {name: stamps[name][0] for name in own if not completeness.is_log(name)}
    state = {
        "number": 0,
        "stamps": stamps,
        "files": dict.fromkeys(own),
        "expected": completeness.expected_parts(sizes),
        "open": [],
    }
    write_json(Path(attempt) / _STATE, state)


def settle(attempt: str, folder: str, succeeded: bool) -> None:
    """Take a last snapshot, now that the script has ended, unless it died while saving."""
    if (Path(attempt) / _STATE).exists():
        SaveWatcher(Path(attempt), Path(folder)).settle(succeeded)


class SaveWatcher:
    def __init__(self, attempt: Path, folder: Path) -> None:
        self._attempt, self._folder, self._journal = attempt, folder, Journal(attempt)
        self._state: dict[str, Any] = json.loads((attempt / _STATE).read_text())
        self._seen = _without_logs(self._state["stamps"])
        self._still_since = 0.0
        self._unsaved_since: float | None = None
        self._complained = False

    def run(self, is_halted: threading.Event) -> None:
        while not is_halted.is_set():
            started = time.monotonic()
            try:
                self.poll(started)
            except FileNotFoundError:
                pass  # The script moved a file meanwhile; the next look sees the outcome.
            except OSError as error:
                self._complain(str(error))
            is_halted.wait(min(max(_POLL_SECONDS, 10 * (time.monotonic() - started)), 2))

    def poll(self, now: float) -> None:
        stamps = _scan(self._folder)
        if _without_logs(stamps) != self._seen:
            self._seen, self._still_since = _without_logs(stamps), now
        if self._seen == _without_logs(self._state["stamps"]):
            return
        if self._unsaved_since is None:
            self._unsaved_since = now
            self._journal.write("saving")
        quiet, unsaved = now - self._still_since, now - self._unsaved_since
        writing = sorted(completeness.open_for_writing(self._folder) & self._seen.keys())
        if writing != self._state["open"]:
            self._remember(open=writing)
        if quiet < _QUIET_SECONDS and unsaved < _OVERDUE_SECONDS:
            return
        torn, usual = (writing, False) if writing else self._judge(stamps)
        if torn:
            if quiet > _UNUSUAL_QUIET_SECONDS:
                self._complain(f"{torn[0]} is still open for writing, or is incomplete")
        elif usual or (quiet >= _QUIET_SECONDS and unsaved >= _UNUSUAL_QUIET_SECONDS):
            self._snapshot(stamps)

    def settle(self, succeeded: bool) -> None:
        stamps = _scan(self._folder)
        if not self._written(stamps):
            return
        torn, usual = self._judge(stamps)
        if succeeded or (usual and not torn):
            self._snapshot(stamps)
        else:
            self._journal.write("saving")
            self._journal.write("note", text="The last save looks unfinished, and is left out")

    def _written(self, stamps: Stamps) -> dict[str, int]:
        """The sizes of the files that were written since the last snapshot."""
        known = self._state["stamps"]
        return {name: at[0] for name, at in _without_logs(stamps).items() if known.get(name) != at}

    def _judge(self, stamps: Stamps) -> tuple[list[str], bool]:
        """The files that are incomplete, and whether the save resembles the one before."""
        sizes = self._written(stamps)
        verdicts = {name: completeness.closes_properly(self._folder / name) for name in sizes}
        proven = {name for name, verdict in verdicts.items() if verdict}
        torn = [
            name
            for name in sizes.keys() - proven
            if verdicts[name] is False or name in self._state["open"]
        ]
        # With nothing written, the script has only deleted, maybe to make room for a save.
        return torn, bool(sizes) and completeness.resembles(sizes, proven, self._state["expected"])

    def _snapshot(self, stamps: Stamps) -> None:
        known, previous = self._state["stamps"], self._state["files"]
        names = [name for name in stamps if name in previous or known.get(name) != stamps[name]]
        if not any(not completeness.is_log(name) for name in names):
            return
        number = self._state["number"] + 1
        target, earlier = save_folder(self._attempt, number), save_folder(self._attempt, number - 1)
        shutil.rmtree(target, ignore_errors=True)
        files = {}
        for name in names:
            copy = target / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if previous.get(name) and known[name] == stamps[name] and (earlier / name).exists():
                copy.hardlink_to(earlier / name)
                files[name] = previous[name]
            else:
                shutil.copyfile(self._folder / name, copy)
                files[name] = {"size": copy.stat().st_size, "sha256": sha256_of(copy)}
        after = _scan(self._folder)
        if any(after.get(name) != stamps[name] for name in names if not completeness.is_log(name)):
            return
        written = self._written(stamps)
        expected = completeness.expected_parts(written) if written else self._state["expected"]
        listed = [{"path": name, **file} for name, file in files.items()]
        self._journal.write("saved", folder=str(target), files=listed)
        self._remember(number=number, stamps=stamps, files=files, expected=expected)
        self._unsaved_since, self._complained = None, False
        prune_saves(self._attempt)

    def _remember(self, **changes: Any) -> None:
        self._state |= changes
        write_json(self._attempt / _STATE, self._state)

    def _complain(self, reason: str) -> None:
        if not self._complained:
            self._complained = True
            with suppress(OSError):
                self._journal.write("note", text=f"The checkpoint cannot be copied: {reason}")


def _scan(folder: Path) -> Stamps:
    stamps = {}
    for parent, _, files in os.walk(folder):
        for file in files:
            path = Path(parent, file)
            name = str(path.relative_to(folder))
            with suppress(FileNotFoundError):
                if not completeness.is_scratch(name) and path.is_file():
                    status = path.stat()
                    stamps[name] = [status.st_size, status.st_mtime_ns, status.st_ino]
    return stamps


def _without_logs(stamps: Stamps) -> Stamps:
    return {name: stamp for name, stamp in stamps.items() if not completeness.is_log(name)}
