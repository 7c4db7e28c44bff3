"""Tells the user's program on one node that it has to save and stop."""

from __future__ import annotations

import os
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..formats.launch import UserProgram
from .programs import STOP_VARIABLE
from .setup import mentions

# A signal would end these, and with them the program that they have started.
_SHELLS = {"sh", "bash", "dash", "zsh", "ash"}
_FILTERS = {"tee", "cat", "grep", "sed", "awk"}
_LARGEST_SOURCE_BYTES = 1 << 20


def heeds_notice(program: UserProgram, code: Path, sent: Iterable[str]) -> bool:
    """Return whether the program has asked for a signal, or its code names the stop file."""
    if program.stop_signal or STOP_VARIABLE in str([program.command, program.args]):
        return True
    files = (code / name for name in sent if (code / name).is_file())
    sources = (each for each in files if each.stat().st_size < _LARGEST_SOURCE_BYTES)
    return any(mentions(each, STOP_VARIABLE) for each in sources)


def send_signal(name: str, pids: Iterable[int]) -> None:
    """Signal these processes or, in place of a shell, the programs that it runs.

    Their own children, such as a DataLoader's workers, get nothing.
    """
    children, names = defaultdict(list), {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            start, _, rest = path.read_text(errors="replace").rpartition(") ")
            names[pid := int(path.parent.name)] = start.partition("(")[2]
            children[int(rest.split()[1])].append(pid)

    def programs(pid: int) -> Iterator[int]:
        if not _is_shell(pid):
            yield pid
        for child in children[pid] if _is_shell(pid) else ():
            yield from () if names[child] in _FILTERS else programs(child)

    for pid in (each for top in pids for each in programs(top)):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.Signals[name])


def _is_shell(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/exe").readlink().name in _SHELLS
    return False
