"""Warns of held-out classes that training never sees, as `Cat` beside `cat` would be."""

from __future__ import annotations

from collections.abc import Iterable

from gpuflow.core.progress import note
from gpuflow.training.formats.shards import Split

_NAMED = 10


def warn_of_test_only_classes(classes: Iterable[tuple[str, Split | None]]) -> None:
    """Takes each class with each split that the source gives it, None standing for either."""
    pairs = set(classes)
    test_only = sorted({name for name, _ in pairs} - {name for name, at in pairs if at != "test"})
    if test_only:
        names = ", ".join(map(repr, test_only[:_NAMED])) + ", ..." * (len(test_only) > _NAMED)
        note(f"Warning: these classes are only in the held-out data, and cannot be learnt: {names}")
