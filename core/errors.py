"""Errors, named for what to do next. Each message gives the cause and the remedy."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

from gpuflow.training.formats.files import FormatError, NewerFormatError

if TYPE_CHECKING:
    from gpuflow.core.result import RunResult


class GpuflowError(Exception):
    """An error that stops the run, since trying again would fail the same way."""

    exit_code = 1
    # Set once the failure has been recorded for a run.
    result: RunResult | None = None


class BadInput(GpuflowError):
    """The job, its data or the command is wrong, and nothing was started."""

    exit_code = 2


class HasEnded(BadInput):
    """The run that a command was to follow is over."""


class NeedsNewRun(GpuflowError):
    """An error in the code that the run has stored, so a resume would fail too."""


class TryAgain(GpuflowError):
    """The same step may succeed in the same place."""


class SignInLapsed(TryAgain):
    """The user has to sign in again. Whatever is running goes on, and waits for that."""


class Unreachable(TryAgain):
    """A node does not answer. It may be the link that is at fault."""


class NodeLost(GpuflowError):
    """A node is gone or has restarted, and has to be provisioned again."""


class NoCapacity(GpuflowError):
    """This zone or cloud cannot supply the machines now, so the next one is tried."""


class MustEnd(GpuflowError):
    """The run must stop and keep no node: a limit is reached, or nothing would enforce it."""


class Superseded(GpuflowError):
    """Another process has taken the run over, and this one must touch nothing more."""


class Rejected(GpuflowError):
    """The model is stored, and has not passed the gate."""

    exit_code = 3


class MayBeRunning(GpuflowError):
    """Teardown could not confirm that everything has ended."""

    exit_code = 4


def is_expected(error: BaseException) -> bool:
    """Return whether the error's message says enough for a user, with no traceback."""
    return isinstance(error, GpuflowError | FormatError | NewerFormatError) or is_disk_full(error)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def describe(error: BaseException) -> str:
    if is_disk_full(error):
        return f"A disk is full ({error}). Free some space, then try again."
    return str(error) if is_expected(error) else f"{type(error).__name__}: {error}"
