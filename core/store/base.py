"""Defines the controller's interface to a store."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from gpuflow.core.errors import GpuflowError
from gpuflow.training.formats.files import (
    FormatError,
    copy_file,
    load_versioned,
)
from gpuflow.training.formats.grant import Grant, Scope
from gpuflow.training.formats.storage import Storage

_Model = TypeVar("_Model", bound=BaseModel)
NO_BUCKET = (
    "the store is a folder on this machine. Set store to an s3://, gs://, az:// or oci:// URL."
)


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
    def create_from(self, path: Path, key: str) -> bool:
        """Upload a file only if the key is absent. The file must not be changed afterwards."""

    @abstractmethod
    def fetched(self, key: str) -> AbstractContextManager[Path]:
        """Yield a read-only local file with the key's content. It is absent if the key is."""

    def download(self, key: str, path: Path) -> None:
        with self.fetched(key) as source:
            copy_file(source, path)

    def take(self, path: Path, key: str) -> None:
        """Upload a file that is of no further use where it is."""
        self.upload(path, key)
        path.unlink()

    def create_as_owner(self, key: str, data: bytes, confirm: Callable[[], None]) -> bool:
        """Create a file in a folder that a later owner of the run may delete and store anew.

        `confirm` raises if there is a later owner. This process may be paused just after that
        call, so a store that can should pick the folder first, and leave its replacement alone.
        """
        confirm()
        return self.create(key, data)

    def delete_as_owner(self, key: str, confirm: Callable[[], None]) -> None:
        """Delete a file or a folder, with the same care as `create_as_owner`."""
        confirm()
        self.delete(key)

    def size_of(self, key: str) -> int | None:
        """Return a file's size, or None if it is absent. This lists its folder."""
        folder, _, name = key.rpartition("/")
        return self.sizes(folder).get(name)

    def signed_url(self, key: str) -> str | None:
        """Return a URL from which a node can fetch the key with no credentials, if possible."""
        return None

    def grant(self, scope: Scope, until: float) -> Grant:
        """Return limited access for nodes, which may end before `until`. Raise if there is none."""
        raise GpuflowError(NO_BUCKET)

    def revoke(self, prefix: str) -> None:
        """Take back the grants to write below a prefix, where the cloud allows that."""
        return

    def hidden_costs(self) -> str | None:
        """Return what the store bills for that no listing shows, and how to stop that."""
        return None

    def load(self, key: str, kind: type[_Model], version: int, what: str = "") -> _Model | None:
        """Load a stored record, or None if it is absent. `version` is the newest known format."""
        if (data := self.read(key)) is None:
            return None
        what = f"{what} {self.url(key)}".strip()
        try:
            return kind.model_validate(load_versioned(data, version, what))
        except ValidationError as error:
            raise FormatError(f"{what} is damaged: {error}") from None
