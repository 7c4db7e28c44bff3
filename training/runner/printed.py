"""Finds metrics in what the user's program prints, by the job's patterns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..formats.events import JournalTail

_STEP = "step"
_BATCH_BYTES = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class PrintedMetrics:
    def __init__(self, attempt: Path, patterns: Mapping[str, str], offset: int = 0) -> None:
        self._patterns = {name: re.compile(each) for name, each in patterns.items()}
        self._tail = JournalTail(attempt, offset)
        # Ranks may all print their own values, so each metric is taken from the lowest.
        self._ranks: dict[str, int] = {}
        self._last: dict[str, float] = {}

    def new_rows(self) -> Iterator[tuple[float | None, dict[str, float]]]:
        """Yield the values of each new line that has any, with the last step that was printed."""
        while self._patterns and (events := self._tail.new_events(_BATCH_BYTES)):
            for event in events:
                if event["kind"] == "restoring":
                    self._ranks, self._last = {}, {}
                elif event["kind"] == "log" and (row := self._row(event["text"], event["rank"])):
                    self._last |= row
                    yield self._last.get(_STEP), row

    def last_values(self) -> dict[str, float]:
        for _ in self.new_rows():
            pass
        return {name: value for name, value in self._last.items() if name != _STEP}

    def _row(self, line: str, rank: int | None) -> dict[str, float]:
        row, plain = {}, _COLOUR.sub("", line)
        for name, pattern in self._patterns.items():
            if (rank or 0) <= self._ranks.get(name, rank or 0) and (found := pattern.search(plain)):
                # A pattern such as (\S+) takes in what follows a number.
                with suppress(ValueError):
                    row[name] = float((found[1] or "").strip().rstrip(",;%)]}|").rstrip("."))
                    self._ranks[name] = rank or 0
        return row
