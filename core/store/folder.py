"""A store in a folder."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuflow.core.errors import BadInput
from gpuflow.core.store.base import Store
from gpuflow.training.formats.files import flush_to_disk, partial_path, replacing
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

    def take(self, path: Path, key: str) -> None:
        with replacing(self._root / key) as scratch:
            shutil.move(path, scratch)

    @contextmanager
    def fetched(self, key: str) -> Iterator[Path]:
        yield self._root / key
