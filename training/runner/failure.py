"""Why an attempt ends early."""

from __future__ import annotations

import errno
import traceback
from typing import Any

from ..formats.events import Cause
from ..formats.files import FormatError, NewerFormatError, is_out_of_space


class Failure(Exception):
    def __init__(
        self, text: str, cause: Cause = "permanent", shards: list[str] | None = None
    ) -> None:
        super().__init__(text)
        self.cause, self.shards = cause, shards or []

    def fields(self) -> dict[str, Any]:
        return {"text": str(self), "cause": self.cause, "shards": self.shards}


def as_failure(error: BaseException, node: str) -> Failure:
    """Any error on a node, with the node's name."""
    if isinstance(error, Failure):
        return Failure(f"{node}: {error}", error.cause, error.shards)
    if isinstance(error, OSError) and is_out_of_space(str(error)):
        return Failure(f"{node}: a disk is full ({error}). Free some space.")
    # A mounted bucket reports a fault of its service as an I/O error.
    if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE):
        return Failure(f"{node}: {error}", "transient")
    if isinstance(error, OSError | FormatError | NewerFormatError):
        return Failure(f"{node}: {error}")
    return Failure(f"{node}: {''.join(traceback.format_exception(error))}")
