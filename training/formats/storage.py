"""Defines a runner's interface to the store, and implements it for a folder."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol, TypeVar

from .files import PARTIAL_SUFFIX, copy_file, replacing

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
TRANSFERS = 8
# How a network file system or a disk that has been unplugged fails.
_OUTAGES = errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.ENODEV


class Storage(Protocol):
    """Keys are relative and use slashes. A write is seen whole or not at all."""

    def url(self, key: str) -> str: ...

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, data: bytes) -> None: ...

    def upload(self, path: Path, key: str) -> None: ...

    def download(self, key: str, path: Path) -> None:
        """Copy a key to a file. Raise FileNotFoundError if the key is absent."""

    def children(self, prefix: str) -> list[str]:
        """Return the sorted names directly below `prefix`."""

    def sizes(self, prefix: str) -> dict[str, int]:
        """Return the sizes of all files below `prefix`, by their paths from there."""

    def delete(self, key: str) -> None:
        """Delete a file, or all below a prefix. Deleting what is absent succeeds."""

    def expect(self, sizes: dict[str, int]) -> None:
        """Hear of the keys that other nodes are writing. Only a store with no listing needs to."""
        return


def download_all(store: Storage, prefix: str, folder: Path) -> None:
    """Download those of the files below `prefix` that the folder lacks."""
    names = [name for name in store.sizes(prefix) if not (folder / name).exists()]
    in_parallel(lambda name: store.download(f"{prefix}/{name}", folder / name), names)


class FolderStorage(Storage):
    """A store in a folder. Once that has held anything, its absence counts as an outage."""

    def __init__(self, root: Path, is_mount: bool = False, is_in_use: bool = False) -> None:
        # A mounted bucket or volume stores a file when it is closed, and may refuse an fsync.
        self._root, self._durable = root, not is_mount
        self._is_in_use = is_in_use

    def url(self, key: str) -> str:
        return str(self._root / key)

    def read(self, key: str) -> bytes | None:
        with self._reaching(), suppress(FileNotFoundError, NotADirectoryError):
            try:
                return (self._root / key).read_bytes()
            except OSError as error:
                # On NFS, this is how a file fails that another machine has just replaced.
                if error.errno != errno.ESTALE:
                    raise
            return (self._root / key).read_bytes()
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._reaching(), replacing(self._root / key, durable=self._durable) as scratch:
            scratch.write_bytes(data)

    def upload(self, path: Path, key: str) -> None:
        with self._reaching():
            copy_file(path, self._root / key, self._durable)

    def download(self, key: str, path: Path) -> None:
        with self._reaching():
            copy_file(self._root / key, path)

    def children(self, prefix: str) -> list[str]:
        with self._reaching(), suppress(FileNotFoundError, NotADirectoryError):
            names = [path.name for path in (self._root / prefix).iterdir()]
            return sorted(name for name in names if not name.endswith(PARTIAL_SUFFIX))
        return []

    def sizes(self, prefix: str) -> dict[str, int]:
        top, found = self._root / prefix, {}
        with self._reaching():
            for parent, _, names in os.walk(top):
                for path in (Path(parent, name) for name in names):
                    with suppress(FileNotFoundError):
                        if not path.name.endswith(PARTIAL_SUFFIX):
                            found[path.relative_to(top).as_posix()] = path.stat().st_size
        return found

    def delete(self, key: str) -> None:
        path = self._root / key
        with self._reaching(), suppress(FileNotFoundError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _outage(self, why: str) -> Exception:
        return OSError(errno.ESTALE, f"The store {self._root} {why}")

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        # Before, or a write would make a new store. After, or a read would find nothing there.
        self._require_present()
        try:
            yield
        except OSError as error:
            self._require_present()
            if error.errno in _OUTAGES:
                raise self._outage(f"failed: {error.strerror}") from error
            raise
        self._require_present()

    def _require_present(self) -> None:
        try:
            with os.scandir(self._root) as entries:
                why = None if next(entries, None) else "it is empty"
        except OSError as error:
            why = error.strerror
        if why is None:
            self._is_in_use = self._durable
        elif self._is_in_use:
            raise self._outage(f"is away: {why}. Is its disk mounted?")


def in_parallel(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    with ThreadPoolExecutor(TRANSFERS) as pool:
        return list(pool.map(function, items))
