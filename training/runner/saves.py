"""Snapshots a folder in which a script saves, whenever it holds a complete save."""

from __future__ import annotations

import json
import os
import shutil
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..formats.checkpoints import (
    OUTPUT_DIR,
    SPARE_BYTES,
    bytes_in,
    is_claimed,
    pattern_of,
    prune_saves,
    save_folder,
    saves_of,
)
from ..formats.events import Journal
from ..formats.files import copy_file, sha256_of, write_json
from ..formats.model import may_be_model
from . import completeness, times, workdir
from .workdir import Stamps

_STATE = "saves.json"
# A link to a folder, such as `latest`, is stored as a file that holds where it leads.
_LINK = ".gpuflow-link"
_POLL_SECONDS = 0.1
# How long the folder must lie still, if the save resembles the one before and if it does not.
_QUIET_SECONDS = 0.4
_UNUSUAL_QUIET_SECONDS = 60.0
# A script that saves without pause is snapshotted at least this often.
_OVERDUE_SECONDS = 5.0
# A scratch file that stays for so long may be no such thing.
_LASTING_SECONDS = 30.0

# What a script writes to its output folder and then ends is its model, which is stored anyway.
_OUTPUT_SECONDS = 30.0

_LOADING_SECONDS = 2.0

# Held while a snapshot is claimed for an upload, or makes way for the next.
PRUNING = threading.Lock()


def adopt(
    attempt: str, folder: str, own: list[str], scratch: list[str] | None = None, place: str = ""
) -> None:
    """Note what was restored. Other nodes' files stay out of snapshots until they change here."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for stored in [] if place else list(Path(folder).rglob(f"*{_LINK}")):
        link = Path(str(stored).removesuffix(_LINK))
        # Another node may have had a real folder of that name.
        with suppress(FileExistsError):
            link.symlink_to(stored.read_text())
            times.set_time(link, stored.stat().st_mtime_ns)
        parent_ns = max(each.lstat().st_mtime_ns for each in stored.parent.iterdir())
        stored.unlink()
        times.set_time(stored.parent, parent_ns)
    stamps = _scan(Path(folder), scratch, _sent(Path(folder), place))[0]
    own = [name for name in own if name in stamps]
    sizes = {name: stamps[name][0] for name in own if not completeness.is_log(name)}
    restored = _without_logs(stamps)
    models = {name: at for name, at in restored.items() if may_be_model({name: at[0]})}
    (home := Path(attempt, place)).mkdir(exist_ok=True)
    can_tell = restored and times.records_reads(home / "probe")
    state = {
        "number": 0,
        "stamps": stamps,
        "files": dict.fromkeys(own),
        "expected": completeness.expected_parts(sizes),
        "open": [],
        "scratch": scratch,
        # The files that a script which resumes has to read, with their times.
        "unread": {name: at[1] for name, at in (models or restored).items()} if can_tell else {},
        "has_read": False if can_tell else None,
    }
    write_json(home / _STATE, state)


def copies_from_others(attempt: Path, folder: Path, place: str = "") -> set[str]:
    """Return the restored files in the folder that are other nodes', and unchanged."""
    if not (attempt / place / _STATE).exists():
        return set()
    state = json.loads((attempt / place / _STATE).read_text())
    now = _scan(folder, state.get("scratch"), _sent(folder, place))[0]
    unchanged = (name for name, stamp in state["stamps"].items() if now.get(name) == stamp)
    return {name for name in unchanged if name not in state["files"]}


def settle(attempt: str, folder: str, succeeded: bool, place: str = "") -> None:
    """Take a last snapshot, now that the script has ended, unless it died while saving."""
    if Path(attempt, place, _STATE).exists():
        SaveWatcher(Path(attempt), Path(folder), place).settle(succeeded)


class SaveWatcher:
    def __init__(self, attempt: Path, folder: Path, place: str = "") -> None:
        """Watch a folder. `place` is "" for the checkpoint folder, or one of OTHER_PLACES."""
        self._attempt, self._folder, self._journal = attempt / place, folder, Journal(attempt)
        self._place = place
        self._sent = _sent(folder, place)
        self._state: dict[str, Any] = json.loads((self._attempt / _STATE).read_text())
        self._seen = _without_logs(self._state["stamps"])
        self._still_since, self._began = 0.0, time.monotonic()
        self._unsaved_since: float | None = None
        self._complained = self._has_warned = False
        # Since when each scratch file has been there, and the patterns of those that were named.
        self._scratch_since: dict[str, float] = {}
        self._named: set[str] = set(self._state.get("named", ()))

    def run(self, is_halted: threading.Event) -> None:
        while not is_halted.is_set():
            started = time.monotonic()
            try:
                self.poll(started)
            except FileNotFoundError:
                pass  # The script moved a file meanwhile; the next look sees the outcome.
            except OSError as error:
                self._complain(str(error))
            busy = time.monotonic() - started
            # A working folder may hold a whole data set, and then takes long to search.
            pause = min(50 * busy, 30) if self._place else min(10 * busy, 2)
            is_halted.wait(max(_POLL_SECONDS, pause))

    def poll(self, now: float) -> None:
        self._look_for_reads()
        stamps, scratch = self._scan()
        self._scratch_since = {name: self._scratch_since.get(name, now) for name in scratch}
        self._name(n for n, since in self._scratch_since.items() if now - since > _LASTING_SECONDS)
        if _without_logs(stamps) != self._seen:
            self._seen, self._still_since = _without_logs(stamps), now
        if self._seen == _without_logs(self._state["stamps"]):
            return
        if self._unsaved_since is None:
            self._unsaved_since = now
            self._journal.write("saving", place=self._place)
        quiet, unsaved = now - self._still_since, now - self._unsaved_since
        writing = sorted(completeness.open_for_writing(self._folder) & self._seen.keys())
        if writing != self._state["open"]:
            self._remember(open=writing)
        if self._place == OUTPUT_DIR and unsaved < _OUTPUT_SECONDS:
            return
        if quiet < _QUIET_SECONDS and unsaved < _OVERDUE_SECONDS:
            return
        torn, usual = (writing, False) if writing else self._judge(stamps)
        if torn:
            if quiet > _UNUSUAL_QUIET_SECONDS:
                self._complain(f"{torn[0]} is still open for writing, or is incomplete")
        elif usual or (quiet >= _QUIET_SECONDS and unsaved >= _UNUSUAL_QUIET_SECONDS):
            self._snapshot(stamps)

    def settle(self, succeeded: bool) -> None:
        stamps, scratch = self._scan()
        self._name(scratch)
        if not self._written(stamps):
            return
        torn, usual = self._judge(stamps)
        if succeeded or (usual and not torn):
            self._snapshot(stamps, has_ended=True)
        else:
            self._journal.write("saving", place=self._place)
            self._journal.write("note", text="The last save looks unfinished, and is left out")

    def _scan(self) -> tuple[Stamps, list[str]]:
        return _scan(self._folder, self._state.get("scratch"), self._sent)

    def _look_for_reads(self) -> None:
        """Notice if the script reads what was restored, which is the sign that it resumes."""
        unread = self._state.get("unread", {})
        reads = {times.was_read(self._folder / name, at) for name, at in unread.items()}
        if True in reads:
            self._remember(unread={}, has_read=True)
        # A script that is this quick may have read and replaced them between two looks.
        elif None in reads and time.monotonic() - self._began < _LOADING_SECONDS:
            self._remember(unread={}, has_read=None)

    def _name(self, scratch: Iterable[str]) -> None:
        """Name the scratch files in the log, once for all that differ only in their numbers."""
        new = {pattern_of(name): name for name in scratch if pattern_of(name) not in self._named}
        if new:
            self._named |= new.keys()
            self._remember(named=sorted(self._named))
            shown = ", ".join(sorted(new.values())[:5]) + (
                f" and {len(new) - 5} more" if len(new) > 5 else ""
            )
            self._journal.note(
                f"Not stored, as scratch: {shown}. To change that, set train.checkpoint.scratch"
            )

    def _written(self, stamps: Stamps) -> dict[str, int]:
        """Return the sizes of the files that were written since the last snapshot."""
        known = self._state["stamps"]
        return {name: at[0] for name, at in _without_logs(stamps).items() if known.get(name) != at}

    def _judge(self, stamps: Stamps) -> tuple[list[str], bool]:
        """Return the incomplete files, and whether the save resembles the one before."""
        sizes = self._written(stamps)
        verdicts = {
            name: name.endswith(_LINK) or completeness.closes_properly(self._folder / name)
            for name in sizes
        }
        proven = {name for name, verdict in verdicts.items() if verdict}
        torn = [
            name
            for name in sizes.keys() - proven
            if verdicts[name] is False or name in self._state["open"]
        ]
        # With nothing written, the script has only deleted, maybe to make room for a save.
        return torn, bool(sizes) and completeness.resembles(sizes, proven, self._state["expected"])

    def _snapshot(self, stamps: Stamps, has_ended: bool = False) -> None:
        known, previous = self._state["stamps"], self._state["files"]
        names = [name for name in stamps if name in previous or known.get(name) != stamps[name]]
        if not any(not completeness.is_log(name) for name in names):
            return
        number = self._state["number"] + 1
        target, earlier = save_folder(self._attempt, number), save_folder(self._attempt, number - 1)
        shutil.rmtree(target, ignore_errors=True)
        files = {
            name: previous[name]
            for name in names
            if previous.get(name) and known[name] == stamps[name] and (earlier / name).exists()
        }
        changed = [name for name in names if name not in files]
        for name in files:
            _link(earlier / name, target / name)
        if not has_ended and not self._make_way(but=target):
            shutil.rmtree(target, ignore_errors=True)
            return
        # What the script will not write again needs no copy.
        is_copied = not has_ended and self._has_room(sum(stamps[name][0] for name in changed))
        try:
            for name in changed:
                is_own = is_copied or completeness.is_log(name)
                take = _store_link if name.endswith(_LINK) else copy_file if is_own else _link
                take(self._folder / name, copy := target / name)
                files[name] = {"size": copy.stat().st_size, "sha256": sha256_of(copy)}
            after = self._scan()[0]
        except OSError:
            # Half a copy would take the room that the script needs for its next save.
            shutil.rmtree(target, ignore_errors=True)
            raise
        if any(after.get(name) != stamps[name] for name in names if not completeness.is_log(name)):
            return
        written = self._written(stamps)
        expected = completeness.expected_parts(written) if written else self._state["expected"]
        listed = [{"path": name, **files[name], "modified_ns": stamps[name][1]} for name in names]
        facts = {"is_model": may_be_model(written), "has_read": self._state.get("has_read")}
        self._journal.write("saved", folder=str(target), files=listed, place=self._place, **facts)
        # Now that we have read the files ourselves, their times tell nothing more.
        self._state |= {"unread": {}, "has_read": facts["has_read"] or None}
        self._remember(number=number, stamps=stamps, files=files, expected=expected)
        self._unsaved_since, self._complained = None, False
        with PRUNING:
            prune_saves(self._attempt, but=target)

    def _make_way(self, but: Path) -> bool:
        """Delete the large snapshot, so that there is never a second. False while it uploads."""
        with PRUNING:
            others = (each for each in saves_of(self._attempt) if each != but)
            large = [each for each in others if bytes_in(each) > SPARE_BYTES]
            if any(map(is_claimed, large)):
                return False
            for each in large:
                shutil.rmtree(each)
        return True

    def _has_room(self, size: int) -> bool:
        """Return whether the disk holds both a copy of this save and the script's next one."""
        has_room = 2 * size <= (free := shutil.disk_usage(self._attempt).free)
        if not has_room and not self._has_warned:
            self._has_warned = True
            self._journal.note(
                f"The disk that holds {self._folder} is nearly full ({free / 1e6:,.0f} MB free). "
                "Saves are uploaded from where they lie, and one that changes meanwhile is skipped"
            )
        return has_room

    def _remember(self, **changes: Any) -> None:
        self._state |= changes
        write_json(self._attempt / _STATE, self._state)

    def _complain(self, reason: str) -> None:
        if not self._complained:
            self._complained = True
            with suppress(OSError):
                self._journal.write("note", text=f"The checkpoint cannot be copied: {reason}")


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        # The script may have saved a link to another disk.
        copy_file(source, target)


def _store_link(source: Path, target: Path) -> None:
    link = Path(str(source).removesuffix(_LINK))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(os.path.relpath(link.resolve(), link.parent.resolve()))


def _sent(folder: Path, place: str) -> Stamps | None:
    return (workdir.sent_files(folder) or {}) if place else None


def _scan(
    folder: Path, patterns: list[str] | None, sent: Stamps | None
) -> tuple[Stamps, list[str]]:
    """Return the saves, and the names of the scratch files. Other places have `sent` files."""
    if sent is not None:
        return workdir.saves_in(folder, sent), []
    stamps, scratch = {}, []
    for parent, folders, files in os.walk(folder):
        links = [each for each in folders if Path(parent, each).is_symlink()]
        for file in (*files, *links):
            path = Path(parent, file)
            name = str(path.relative_to(folder))
            with suppress(FileNotFoundError):
                is_link = file in links
                leaves = is_link and not path.resolve().is_relative_to(folder.resolve())
                if leaves or completeness.is_scratch(name, patterns):
                    scratch.append(name + (" (a link out of the folder)" if leaves else ""))
                elif is_link or path.is_file():
                    status = path.lstat() if is_link else path.stat()
                    stamps[name + _LINK * is_link] = workdir.stamp_of(status)
    return stamps, scratch


def _without_logs(stamps: Stamps) -> Stamps:
    return {name: stamp for name, stamp in stamps.items() if not completeness.is_log(name)}
