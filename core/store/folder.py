"""A store in a folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuflow.core.errors import BadInput
from gpuflow.core.store.base import Store
from gpuflow.training.formats.files import (
    PARTIAL_SUFFIX,
    flush_to_disk,
    partial_path,
    replacing,
)


class FolderStore(Store):
    poll_seconds = 0.5

    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise BadInput(f"store: {root} is a file, not a folder")
        self._root = root
        self.location = str(root)

    def read(self, key: str) -> bytes | None:
        try:
            return (self._root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, key: str, data: bytes) -> None:
        with replacing(self._root / key) as scratch:
            scratch.write_bytes(data)

    def create(self, key: str, data: bytes) -> bool:
        path = self._root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = partial_path(path)
        try:
            scratch.write_bytes(data)
            flush_to_disk(scratch)
            # Unlike a rename, a link fails if the name is taken; unlike O_EXCL, it is never empty.
            path.hardlink_to(scratch)
        except FileExistsError:
            return False
        finally:
            scratch.unlink(missing_ok=True)
        return True

    def upload(self, path: Path, key: str) -> None:
        with replacing(self._root / key) as scratch:
            shutil.copyfile(path, scratch)

    def take(self, path: Path, key: str) -> None:
        with replacing(self._root / key) as scratch:
            shutil.move(path, scratch)

    @contextmanager
    def fetched(self, key: str) -> Iterator[Path]:
        yield self._root / key

    def copy(self, source: str, key: str) -> None:
        self.upload(self._root / source, key)

    def children(self, prefix: str) -> list[str]:
        try:
            names = [path.name for path in (self._root / prefix).iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(name for name in names if not name.endswith(PARTIAL_SUFFIX))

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
