"""The store as a runner uses it, and its simplest form: a folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from .files import PARTIAL_SUFFIX, copy_file, replacing

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_TRANSFERS = 8


class Storage(Protocol):
    """Keys are relative and use slashes. A write is seen whole or not at all."""

    def url(self, key: str) -> str: ...

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, data: bytes) -> None: ...

    def upload(self, path: Path, key: str) -> None: ...

    def download(self, key: str, path: Path) -> None:
        """Raises FileNotFoundError if the key is absent."""

    def children(self, prefix: str) -> list[str]:
        """The sorted names directly below `prefix`."""

    def sizes(self, prefix: str) -> dict[str, int]:
        """All files below `prefix`, by their paths from there."""

    def delete(self, key: str) -> None:
        """Delete a file, or all below a prefix. Deleting what is absent succeeds."""

    def expect(self, sizes: dict[str, int]) -> None:
        """Hear of the keys that other nodes are writing. Only a store with no listing needs to."""
        return


def download_all(store: Storage, prefix: str, folder: Path) -> None:
    """Those of the files below `prefix` that the folder lacks."""
    names = [name for name in store.sizes(prefix) if not (folder / name).exists()]
    in_parallel(lambda name: store.download(f"{prefix}/{name}", folder / name), names)


class FolderStorage(Storage):
    def __init__(self, root: Path, is_mount: bool = False) -> None:
        # A mounted bucket or volume stores a file when it is closed, and may refuse an fsync.
        self._root, self._durable = root, not is_mount

    def url(self, key: str) -> str:
        return str(self._root / key)

    def read(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return (self._root / key).read_bytes()
        return None

    def write(self, key: str, data: bytes) -> None:
        with replacing(self._root / key, durable=self._durable) as scratch:
            scratch.write_bytes(data)

    def upload(self, path: Path, key: str) -> None:
        copy_file(path, self._root / key, self._durable)

    def download(self, key: str, path: Path) -> None:
        copy_file(self._root / key, path)

    def children(self, prefix: str) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            names = [path.name for path in (self._root / prefix).iterdir()]
            return sorted(name for name in names if not name.endswith(PARTIAL_SUFFIX))
        return []

    def sizes(self, prefix: str) -> dict[str, int]:
        top, found = self._root / prefix, {}
        for parent, _, names in os.walk(top):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    if not path.name.endswith(PARTIAL_SUFFIX):
                        found[path.relative_to(top).as_posix()] = path.stat().st_size
        return found

    def delete(self, key: str) -> None:
        path = self._root / key
        with suppress(FileNotFoundError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def in_parallel(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        return list(pool.map(function, items))
