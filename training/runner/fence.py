"""Keeps an attempt that has been given up from writing over the work of its successor."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ..formats.launch import StoreKeys
from ..formats.storage import Storage
from .diagnosis import Failure

_CONFIRMED_SECONDS = 1.0


class FencedStorage(Storage):
    """A store of any kind, which takes no more changes once it names a later attempt as current."""

    def __init__(self, store: Storage, keys: StoreKeys, now: Callable[[], float]) -> None:
        self._store, self._keys, self._now = store, keys, now
        self._confirmed_at = float("-inf")

    def require_current(self) -> None:
        if abs((now := self._now()) - self._confirmed_at) >= _CONFIRMED_SECONDS:
            # An owner that has slept through its lease may name its own, earlier attempt too late.
            current = self._store.read(self._keys.current)
            if not current or _number(current.decode()) > _number(self._keys.attempt):
                raise Failure("A later attempt has taken this one's place")
            self._confirmed_at = now

    def write(self, key: str, data: bytes) -> None:
        self.require_current()
        self._store.write(key, data)

    def upload(self, path: Path, key: str) -> None:
        self.require_current()
        self._store.upload(path, key)

    def delete(self, key: str) -> None:
        self.require_current()
        self._store.delete(key)

    def url(self, key: str) -> str:
        return self._store.url(key)

    def read(self, key: str) -> bytes | None:
        return self._store.read(key)

    def download(self, key: str, path: Path) -> None:
        self._store.download(key, path)

    def children(self, prefix: str) -> list[str]:
        return self._store.children(prefix)

    def sizes(self, prefix: str) -> dict[str, int]:
        return self._store.sizes(prefix)

    def expect(self, sizes: dict[str, int]) -> None:
        self._store.expect(sizes)


def _number(attempt: str) -> int:
    return int(attempt.rpartition("/")[2])
