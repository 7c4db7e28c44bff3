"""Names a process well enough that another one can prove it dead."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

_CLOCK_SLACK_SECONDS = 2.0


@dataclass(frozen=True)
class ProcessId:
    host: str
    # Equal only for processes that see the same process numbers.
    space: str
    pid: int
    seconds_after_boot: float

    @classmethod
    def own(cls) -> ProcessId:
        return cls(socket.gethostname(), _process_space(), os.getpid(), _start(psutil.Process()))

    def is_provably_alive(self) -> bool:
        return self.space == _process_space() and not self.is_provably_dead()

    def is_provably_dead(self) -> bool:
        if self.space != _process_space():
            return False
        try:
            process = psutil.Process(self.pid)
            reused = abs(_start(process) - self.seconds_after_boot) > _CLOCK_SLACK_SECONDS
            return reused or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            # /proc may be mounted to hide other users' processes, which a signal still finds.
            return not _accepts_signals(self.pid)
        except psutil.AccessDenied:
            return False


def _accepts_signals(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _start(process: psutil.Process) -> float:
    stat = Path(f"/proc/{process.pid}/stat")
    try:
        # Counted from boot, so that setting the clock does not change it.
        return int(stat.read_text().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    except (FileNotFoundError, ProcessLookupError):
        return process.create_time() - psutil.boot_time()


def own_boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return f"{socket.gethostname()}/{psutil.boot_time():.0f}"


def _process_space() -> str:
    namespace = Path("/proc/self/ns/pid")
    return f"{own_boot_id()}/{namespace.readlink() if namespace.is_symlink() else ''}"
