"""What every kind of store can do: all that a runner's can, and what only the controller needs."""

from __future__ import annotations

import shutil
from abc import abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path

from gpuflow.training.formats.storage import Storage


class Store(Storage):
    location: str
    # How often a process may look for changes by others.
    poll_seconds: float
    is_folder = False

    def url(self, key: str) -> str:
        return f"{self.location}/{key}"

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is absent. Of several callers at once, one gets True."""

    @abstractmethod
    def fetched(self, key: str) -> AbstractContextManager[Path]:
        """A local file, not to be changed, with the key's content. Absent if the key is."""

    def download(self, key: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self.fetched(key) as source:
            shutil.copyfile(source, path)

    def take(self, path: Path, key: str) -> None:
        """Upload a file that is of no further use where it is."""
        self.upload(path, key)
        path.unlink()

    def signed_url(self, key: str) -> str | None:
        """An address from which a node can fetch the key with no credentials, if there is one."""
        return None
