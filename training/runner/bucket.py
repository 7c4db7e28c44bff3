"""Implements the store for a node that has been granted access to its bucket."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ..formats.events import Journal
from ..formats.grant import Grant
from ..formats.launch import Launch
from ..formats.storage import in_parallel
from .diagnosis import Failure
from .machine import NodeInfo
from .objects import Objects, Refused
from .outage import patiently
from .unlisted import Unlisted

_Result = TypeVar("_Result")
_TRIAL_TIMEOUT_SECONDS = 3
_RENEW_SECONDS = 2.0


class BucketStorage(Unlisted):
    def __init__(
        self, launch: Launch, host: NodeInfo, grant: Grant, location: str, sizes: dict[str, int]
    ) -> None:
        self._launch, self._host, self._keys = launch, host, launch.keys
        self._objects = Objects(grant, location, host.now)
        self._journal = Journal(host.attempt(launch.number))
        super().__init__(sizes)

    def try_out(self, key: str) -> None:
        """Write and read a key, to fail early if this node cannot use the bucket."""
        objects, usual = self._objects, self._objects.timeout
        objects.timeout = _TRIAL_TIMEOUT_SECONDS
        self.write(key, b"")
        objects.get(key)
        objects.timeout = usual

    def keep_renewing(self, ask_controller: Callable[[], Grant]) -> None:
        """Keep asking the controller for a new grant, while the grant ends before the run may."""
        while self._objects.grant.expires_at < self._launch.stop_at:
            time.sleep(
                max(_RENEW_SECONDS, (self._objects.grant.expires_at - self._host.now()) / 10)
            )
            with suppress(Failure):
                self._objects.grant = ask_controller()

    def url(self, key: str) -> str:
        return f"{self._objects.location}/{key}"

    def read(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._fetch(key, lambda: self._objects.get(key))
        return None

    def download(self, key: str, path: Path) -> None:
        self._fetch(key, lambda: self._objects.download(key, path))

    def write(self, key: str, data: bytes) -> None:
        self._objects.put(key, data)
        self.expect({key: len(data)})

    def upload(self, path: Path, key: str) -> None:
        self._objects.upload(path, key)
        self.expect({key: path.stat().st_size})

    def delete(self, key: str) -> None:
        if doomed := self._at_or_below(key):
            in_parallel(self._objects.delete, doomed)
            self._forget(doomed)

    def _fetch(self, key: str, work: Callable[[], _Result]) -> _Result:
        is_own = self._keys.scope.may_write(key)
        if is_own and key not in self._sizes:
            raise FileNotFoundError(f"{self.url(key)} is missing from the store")
        try:
            # The fence reads this before a write, whose caller decides how long to wait.
            if key == self._keys.current:
                return work()
            return patiently(work, self._launch, self._host, self._journal)
        except Refused as refusal:
            # To those who may not list, S3 does not admit that a key is absent.
            is_shard = key.startswith(f"{self._keys.shards}/")
            may_be_absent = refusal.status == 403 and is_shard and self._objects.grant.api == "s3"
            if refusal.status == 404 or may_be_absent:
                raise FileNotFoundError(f"{self.url(key)} is missing from the store") from None
            raise
