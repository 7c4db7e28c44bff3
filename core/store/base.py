"""What every kind of store can do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path


class Store(ABC):
    """Keys are relative and use slashes. A write is seen whole or not at all."""

    location: str
    # How often a process may look for changes by others.
    poll_seconds: float

    def url(self, key: str) -> str:
        return f"{self.location}/{key}"

    @abstractmethod
    def read(self, key: str) -> bytes | None: ...

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is absent. Of several callers at once, one gets True."""

    @abstractmethod
    def upload(self, path: Path, key: str) -> None: ...

    @abstractmethod
    def fetched(self, key: str) -> AbstractContextManager[Path]:
        """A local file, not to be changed, with the key's content. Absent if the key is."""

    @abstractmethod
    def copy(self, source: str, key: str) -> None: ...

    @abstractmethod
    def children(self, prefix: str) -> list[str]:
        """The sorted names directly below `prefix`."""

    @abstractmethod
    def sizes(self, prefix: str) -> dict[str, int]:
        """All files below `prefix`, by their paths from there."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete a file, or all below a prefix. Deleting what is absent succeeds."""

    def take(self, path: Path, key: str) -> None:
        """Upload a file that is of no further use where it is."""
        self.upload(path, key)
        path.unlink()

    def signed_url(self, key: str) -> str | None:
        """An address from which a node can fetch the key with no credentials, if there is one."""
        return None
