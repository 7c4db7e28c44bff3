"""Runs `environment.setup` on a node, unless the node has kept what the same block has built.

A build is what the block has installed, and what it has changed in the working folder. It holds
for as long as the block, the environment, the names of the code's files, the files that the block
has read and the inputs that it has named are the same.
"""

from __future__ import annotations

import fcntl
import json
import mmap
import os
import shutil
import subprocess
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..formats.events import Journal
from ..formats.files import digest_of, write_json
from ..formats.launch import Launch
from . import overlay, times, workdir
from .diagnosis import Failure
from .machine import NodeInfo
from .peers import in_thread
from .process import Output
from .programs import CODE, Command

_RECORD, _LOCK = "build.json", "lock"
# By a path in a folder: its size, time and mode.
_Snapshot = dict[str, tuple[int, int, int]]


class Build:
    """A build's folder. No other runner removes it while this one lives."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.environment = folder, folder / "venv"
        self._lock = (folder / _LOCK).open("a")
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        os.utime(folder)

    def apply(self, code: Path) -> None:
        """Change a working folder as the block has."""
        record = json.loads((self.folder / _RECORD).read_text())
        for name in record["removed"]:
            shutil.rmtree(code / name) if (code / name).is_dir() else _unlink(code / name)
        _copy(record["made"], self.folder / "files", code)
        workdir.add_to_sent(code, record["made"])

    def made(self) -> list[str]:
        return list(json.loads((self.folder / _RECORD).read_text())["made"])


class Setup:
    def __init__(self, launch: Launch, host: NodeInfo, archive: Path | None) -> None:
        """Prepare for a node that has its inputs. `archive` is the code as it was sent."""
        self._launch, self._host, self._code = launch, host, host.path(CODE)
        self._journal = Journal(host.attempt(launch.number))
        self._builds = Path(host.tool_cache or host.folder, "setups")
        self._base = overlay.describe_environment(host.python)
        self._sent: dict[str, int] = {}
        if archive:
            with zipfile.ZipFile(archive) as code:
                self._sent = {each.filename: each.CRC for each in code.infolist()}
        facts = self._base, launch.env, host.image_id, _container(), sorted(self._sent)
        self._key = digest_of(launch.setup, facts)

    def run(self, command: Callable[[], Command], reset_code: Callable[[], None]) -> Build:
        """Bring the working folder and the node's Python to where the block leaves them."""
        self._builds.mkdir(parents=True, exist_ok=True)
        # Nodes on one machine take turns.
        with (self._builds / f".{self._key}").open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            earlier = list(self._builds.glob(f"{self._key}-*"))
            if found := next(filter(self._still_holds, earlier), None):
                self._use(build := Build(found))
                build.apply(self._code)
                self._journal.note("environment.setup: reused what it has built before")
                return build
            for folder in earlier:
                with suppress(OSError), (folder / _LOCK).open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            reset_code()
            (folder := self._builds / f"{self._key}-{uuid.uuid4().hex[:8]}").mkdir()
            build = Build(folder)
            try:
                overlay.make_overlay(self._base, build.environment)
                self._use(build)
                self._build(build, command())
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        return build

    def _use(self, build: Build) -> None:
        self._host.base_programs = self._base["programs"]
        self._host.python = overlay.python_of(build.environment)

    def _still_holds(self, folder: Path) -> bool:
        with suppress(OSError, ValueError):
            record = json.loads((folder / _RECORD).read_text())
            return bool(
                record["is_reusable"]
                and record["read"].items() <= self._sent.items()
                and record["inputs"].items() <= self._host.input_versions.items()
                and record["place"] in (None, self._host.folder)
            )
        return False

    def _build(self, build: Build, command: Command) -> None:
        code, host, began = self._code, self._host, time.monotonic()
        past = time.time_ns() - 60 * 10**9
        for name in self._sent:
            times.set_time(code / name, past)
        can_tell = times.records_reads(host.path("probe"))
        before = _snapshot(code)
        inputs = {name: _snapshot(Path(path)) for name, path in host.input_paths.items()}

        self._journal.note("Running environment.setup")
        self._execute(command, {"VIRTUAL_ENV": str(build.environment)})

        after = _snapshot(code)
        made = sorted(name for name in after if after[name] != before.get(name))
        removed = sorted(before.keys() - after.keys())
        read = {
            name: checksum
            for name, checksum in self._sent.items()
            if not can_tell
            or after.get(name) != before.get(name)
            or (code / name).stat().st_atime_ns > (code / name).stat().st_mtime_ns
        }
        _copy(made, code, build.folder / "files")
        workdir.add_to_sent(code, [*self._sent, *made])
        record: dict[str, Any] = {
            "made": made,
            "removed": removed,
            "read": read,
            "inputs": self._inputs_named_in(read),
            "place": host.folder if self._is_tied_to_place(build, made) else None,
            # Each attempt gets its inputs as they were pinned, so such changes are made each time.
            "is_reusable": all(_snapshot(Path(host.input_paths[n])) == inputs[n] for n in inputs),
        }
        write_json(build.folder / _RECORD, record)
        self._journal.note(f"environment.setup has taken {time.monotonic() - began:,.1f} s")

    def _execute(self, command: Command, variables: dict[str, str]) -> None:
        env, stall = command.env | variables, self._launch.stall_seconds
        shell = subprocess.Popen(
            command.argv,
            cwd=command.cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert shell.stdout
        output = Output(self._journal, None, env)
        ended = in_thread(output.drain, shell.stdout.fileno(), shell.wait)
        while not ended.done():
            if time.time() - output.heard_at > stall:
                raise Failure(
                    f"environment.setup has printed nothing for {stall:g} seconds, and is taken "
                    "to be hung. If it is meant to be silent for so long, raise limits.stall."
                )
            time.sleep(0.05)
        if code := ended.result():
            problem = f"environment.setup failed (exit {code}):\n{output.last_words()[0]}"
            raise Failure(problem, "transient" if code < 0 else "permanent")

    def _inputs_named_in(self, read: Iterable[str]) -> dict[str, str]:
        """Return the versions of the inputs whose variables the block, or a file of its, has."""
        files = [self._code / name for name in read]
        return {
            variable: version
            for variable, version in self._host.input_versions.items()
            if variable in str(self._launch.setup) or any(mentions(f, variable) for f in files)
        }

    def _is_tied_to_place(self, build: Build, made: list[str]) -> bool:
        """Return whether the build has a path of this run's, which another run's folder lacks."""
        pointers = overlay.packages_of(build.environment).glob("*")
        files = [*pointers, *(self._code / name for name in made)]
        paths = str(self._code), *self._host.input_paths.values()
        # A compiler notes its folder for debuggers, which ends with a zero and ties nothing.
        return any(mentions(file, path, but_before=b"\0") for file in files for path in paths)


def mentions(path: Path, text: str, but_before: bytes = b"") -> bool:
    """Return whether a file, or where a link leads, has this text."""
    if path.is_symlink():
        return text in str(path.readlink())
    if not path.is_file() or not path.stat().st_size:
        return False
    wanted, end = text.encode(), 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        while (start := content.find(wanted, end)) >= 0:
            end = start + len(wanted)
            if not but_before or content[end : end + 1] != but_before:
                return True
    return False


def _container() -> str:
    """Return what tells this container from the next, if the block can change its system."""
    if not os.environ.get("GPUFLOW_IN_CONTAINER") or os.getuid():
        return ""
    return Path("/proc/self/mountinfo").read_text().partition("\n")[0]


def _snapshot(top: Path) -> _Snapshot:
    found = {}
    for parent, folders, files in os.walk(top):
        folders[:] = [each for each in folders if each != "__pycache__"]
        for path in (Path(parent, name) for name in (*folders, *files)):
            status, is_folder = path.lstat(), path.is_dir() and not path.is_symlink()
            stamp = (0, 0) if is_folder else (status.st_size, status.st_mtime_ns)
            found[str(path.relative_to(top))] = (*stamp, status.st_mode)
    return found


def _copy(names: list[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (source / name).is_symlink() or (source / name).is_file():
            _unlink(target / name)
            shutil.copy2(source / name, target / name, follow_symlinks=False)
        elif (source / name).is_dir():
            (target / name).mkdir(exist_ok=True)


def _unlink(path: Path) -> None:
    path.unlink(missing_ok=True)
