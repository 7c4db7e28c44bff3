"""Answers listings from memory for a node, which may not list the bucket."""

from __future__ import annotations

import threading

from ..formats.storage import Storage


class Unlisted(Storage):
    """Lists the run's keys from memory, which is exact, as only this attempt writes to them."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes, self._counting = sizes, threading.Lock()

    def expect(self, sizes: dict[str, int]) -> None:
        with self._counting:
            self._sizes = self._sizes | sizes

    def children(self, prefix: str) -> list[str]:
        return sorted({name.partition("/")[0] for name in self.sizes(prefix)})

    def sizes(self, prefix: str) -> dict[str, int]:
        top, known = f"{prefix}/", self._sizes.items()
        return {key.removeprefix(top): size for key, size in known if key.startswith(top)}

    def _at_or_below(self, key: str) -> set[str]:
        return {each for each in self._sizes if f"{each}/".startswith(f"{key}/")}

    def _forget(self, keys: set[str]) -> None:
        with self._counting:
            self._sizes = {key: size for key, size in self._sizes.items() if key not in keys}
