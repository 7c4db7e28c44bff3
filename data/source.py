"""Lists and reads a folder or file of data, on this machine or in a bucket."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from gpuflow.core.errors import BadInput, GpuflowError, TryAgain, is_disk_full
from gpuflow.core.job.fields import is_url
from gpuflow.core.store.filesystems import open_filesystem, with_renewal
from gpuflow.training.formats.files import FormatError

# What each kind of file system reports that changes whenever a file's content does.
_STAMPS = ("ETag", "etag", "md5Hash", "crc32c", "generation", "mtime", "created")


class SourceFile(NamedTuple):
    path: str
    size: int
    stamp: str
    # In a bucket: what a download shows in its headers, for as long as the file is the same.
    tag: str = ""


class Source:
    def __init__(self, location: str, field: str = "data.source") -> None:
        self.location, self.field = location, field
        self.is_remote = is_url(location)
        self._fs, path = open_filesystem(location, field)
        try:
            info = self._fs.info(path)
        except FileNotFoundError:
            raise BadInput(f"{field}: {location} does not exist") from None
        except Exception as error:
            raise BadInput(f"{field}: {location} cannot be read: {with_renewal(error)}") from None
        is_folder = info["type"] == "directory" or (not self.is_remote and Path(path).is_dir())
        self._only = None if is_folder else posixpath.basename(path)
        self._root = (path.rstrip("/") or "/") if is_folder else posixpath.dirname(path)

    @property
    def is_one_file(self) -> bool:
        return self._only is not None

    def files(self, leave_out: Collection[str] = ()) -> Iterator[SourceFile]:
        """Yield every file, a folder at a time, except those in the folders of `leave_out`."""
        with self._reading(""):
            if self._only is not None:
                yield self._described(self._only)
            elif self.is_remote:
                yield from self._walk_bucket({self._fs._strip_protocol(each) for each in leave_out})
            else:
                yield from _walk_folder(self._root, "", {os.path.realpath(p) for p in leave_out})

    @contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        with self._reading(path):
            full = f"{self._root}/{path}"
            file = self._fs.open(full, "rb") if self.is_remote else Path(full).open("rb")  # noqa: SIM115
        with self._reading(path, OSError), file:
            yield file

    def read(self, path: str) -> bytes:
        with self._reading(path):
            full = f"{self._root}/{path}"
            return bytes(self._fs.cat_file(full)) if self.is_remote else Path(full).read_bytes()

    def _described(self, path: str) -> SourceFile:
        if self.is_remote:
            return _from_info(path, self._fs.info(f"{self._root}/{path}"))
        return _from_stat(path, Path(self._root, path).stat())

    def _walk_bucket(self, leave_out: set[str]) -> Iterator[SourceFile]:
        folders = [self._root]
        while folders:
            folder = folders.pop()
            for info in self._fs.ls(folder, detail=True):
                name = info["name"].rstrip("/")
                # Consoles make an empty object to stand for a folder.
                if name == folder or name in leave_out:
                    continue
                if info["type"] == "directory":
                    folders.append(name)
                else:
                    yield _from_info(name.removeprefix(self._root).lstrip("/"), info)

    @contextmanager
    def _reading(self, path: str, caught: type[Exception] = Exception) -> Iterator[None]:
        try:
            yield
        except (GpuflowError, FormatError):
            raise
        except caught as error:
            if is_disk_full(error):
                raise
            is_permanent = not self.is_remote or isinstance(
                error, PermissionError | FileNotFoundError
            )
            message = f"{self.field}: {path or self.location} cannot be read: {with_renewal(error)}"
            raise (BadInput if is_permanent else TryAgain)(message) from None


def _walk_folder(folder: str, prefix: str, leave_out: set[str]) -> Iterator[SourceFile]:
    real = os.path.realpath(folder)
    if prefix and real in leave_out:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                # Links are followed, but not back into a folder that we are inside.
                yield from _walk_folder(entry.path, f"{prefix}{entry.name}/", leave_out | {real})
            elif entry.is_file():
                yield _from_stat(prefix + entry.name, entry.stat())
            elif entry.is_symlink():
                yield SourceFile(prefix + entry.name, 0, "broken link")


def _from_stat(path: str, status: os.stat_result) -> SourceFile:
    return SourceFile(path, status.st_size, str(status.st_mtime_ns))


def _from_info(path: str, info: dict[str, Any]) -> SourceFile:
    stamp = next((info[key] for key in _STAMPS if info.get(key)), "")
    tag = info.get("generation") or info.get("ETag") or info.get("etag") or ""
    return SourceFile(path, info["size"] or 0, str(stamp), str(tag).strip('"'))
