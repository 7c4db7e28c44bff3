"""Decides whether machines may be destroyed. Teardown, recovery and the reaper all ask here.

A machine that could not be asked is never taken to hold nothing. At its own deadline nobody is
there to ask, so `keeps_disk_at_deadline` decides that case when training starts.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from gpuflow.core.errors import TryAgain
from gpuflow.core.progress import note
from gpuflow.core.run.cluster import Attempt


class HoldsOnlyCopy(TryAgain):
    """Machines stay, as they may hold a checkpoint or a model that the store lacks."""


@dataclass
class Holdings:
    """The work that an attempt may have left on its machines and nowhere else."""

    # Why the machines that answer could not store what they hold.
    unstored: str | None = None
    # For each machine that may still have its disk, why it could not be asked.
    unasked: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.unstored or self.unasked)

    def __str__(self) -> str:
        silent = (f"{name} could not be asked: {why}" for name, why in self.unasked.items())
        return "\n".join(filter(None, [self.unstored, *silent]))


def may_hold_only_copy(attempt: Attempt | None, is_store_there: bool) -> bool:
    """Return whether a machine of this attempt that does not answer has to be kept."""
    if attempt is None or attempt.purpose != "train" or attempt.is_saved:
        return False
    # Its peers have lost it too, so it is dead and not just out of our reach.
    if attempt.has_lost_node:
        return False
    # It stores each save by itself, and has done so for as long as it has lived.
    return not (attempt.is_unattended and is_store_there)


def keeps_disk_at_deadline(attempt: Attempt) -> bool:
    """Return whether the machines are to keep their disks, as they need us to store anything."""
    return may_hold_only_copy(attempt, is_store_there=True)


def require_expendable(holdings: Holdings, is_demanded: bool) -> None:
    """Raise HoldsOnlyCopy, unless nothing would be lost or `down` or a limit demands it."""
    if holdings and is_demanded:
        note(f"{holdings}\nAny checkpoint or model that only the nodes hold is lost")
    elif holdings:
        verb = "hold" if holdings.unstored else "may hold"
        raise HoldsOnlyCopy(
            f"{holdings}\nThe nodes {verb} the only copy of the last checkpoint or the model, so "
            "they stay. Once that is mended, `gpuflow reap` stores it and ends them."
        )
