"""Implements the controller's store in a folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuflow.core.errors import BadInput, TryAgain
from gpuflow.core.store.base import Store
from gpuflow.training.formats.files import (
    PARTIAL_SUFFIX,
    flush_to_disk,
    partial_path,
    replacing,
)
from gpuflow.training.formats.storage import FolderStorage


class FolderStore(FolderStorage, Store):
    poll_seconds = 0.5
    is_folder = True

    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise BadInput(f"store: {root} is a file, not a folder")
        super().__init__(root)
        self.location = str(root)

    def create(self, key: str, data: bytes) -> bool:
        return self._create(key, lambda scratch: scratch.write_bytes(data))

    def create_as_owner(self, key: str, data: bytes, confirm: Callable[[], None]) -> bool:
        def write_and_confirm(scratch: Path) -> None:
            # Whoever deletes the folder after this deletes the scratch file too.
            scratch.write_bytes(data)
            confirm()

        try:
            return self._create(key, write_and_confirm)
        except FileNotFoundError:
            confirm()
            raise

    def create_from(self, path: Path, key: str) -> bool:
        def link_or_copy(scratch: Path) -> None:
            try:
                scratch.hardlink_to(path)
            except OSError:
                # The file is on another disk.
                shutil.copyfile(path, scratch)

        return self._create(key, link_or_copy)

    def _create(self, key: str, fill: Callable[[Path], object]) -> bool:
        path = self._root / key
        with self._reaching():
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = partial_path(path)
            try:
                fill(scratch)
                flush_to_disk(scratch)
                # A rename would replace the file, and O_EXCL would show it empty for a moment.
                path.hardlink_to(scratch)
            except FileExistsError:
                return False
            finally:
                scratch.unlink(missing_ok=True)
            flush_to_disk(path.parent)
        return True

    def delete_as_owner(self, key: str, confirm: Callable[[], None]) -> None:
        path = self._root / key
        with self._reaching(), suppress(FileNotFoundError):
            if not path.is_dir():
                return super().delete_as_owner(key, confirm)
            # A later owner removes this folder and makes another, which the handle does not reach.
            folder = os.open(path, os.O_RDONLY)
            try:
                confirm()
                # First, so that no earlier owner can complete what this one is about to delete.
                for entry in list(os.scandir(folder)):
                    if entry.name.endswith(PARTIAL_SUFFIX):
                        os.unlink(entry.name, dir_fd=folder)
                confirm()
                for entry in list(os.scandir(folder)):
                    remove = shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink
                    remove(entry.name, dir_fd=folder)
            finally:
                os.close(folder)
            with suppress(OSError):
                path.rmdir()

    def take(self, path: Path, key: str) -> None:
        with self._reaching(), replacing(self._root / key) as scratch:
            shutil.move(path, scratch)

    @contextmanager
    def fetched(self, key: str) -> Iterator[Path]:
        with self._reaching():
            yield self._root / key

    def _outage(self, why: str) -> Exception:
        return TryAgain(f"The store {self._root} {why}")
