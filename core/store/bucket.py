"""Implements a store in a bucket or a Databricks volume, through fsspec."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from gpuflow.core import clock
from gpuflow.core.errors import GpuflowError, SignInLapsed, TryAgain, describe, is_disk_full
from gpuflow.core.home import scratch_folder
from gpuflow.core.renewal import renewal_for
from gpuflow.core.store.base import Store
from gpuflow.core.store.filesystems import ENDPOINT_SCHEMES, open_filesystem
from gpuflow.training.formats.grant import Grant, Scope
from gpuflow.training.formats.inputs import ReadAccess
from gpuflow.training.formats.storage import TRANSFERS, in_parallel

_SIGNED_SECONDS = 6 * 3600
# For a run with no deadline. S3 allows no more, and no other cloud's should lie about for longer.
_OPEN_GRANT_SECONDS = 36 * 3600


class BucketStore(Store):
    poll_seconds = 5.0

    def __init__(self, location: str, **options: Any) -> None:
        """Open a bucket's folder. `options` are for its file system."""
        self.location, self._options, self._has_failed = location, options, False
        self._scheme = location.partition("://")[0].replace("gcs", "gs")
        self._fs, self._root = open_filesystem(location, "store", **options)

    def read(self, key: str) -> bytes | None:
        with self._reaching(), suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._path(key)))
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._reaching():
            self._fs.pipe_file(self._path(key), data)

    def create(self, key: str, data: bytes) -> bool:
        try:
            with self._reaching():
                self._fs.pipe_file(self._path(key), data, mode="create")
        except TryAgain:
            # The refusal takes many forms, and may be of our own write, sent twice.
            if (found := self.read(key)) is None:
                raise
            return found == data
        return True

    def create_from(self, path: Path, key: str) -> bool:
        try:
            with self._reaching():
                self._fs.put_file(str(path), self._path(key), mode="create")
        except TryAgain:
            with self._reaching():
                if self._fs.exists(self._path(key)):
                    return False
            raise
        return True

    def upload(self, path: Path, key: str) -> None:
        with self._reaching():
            self._fs.put_file(str(path), self._path(key))

    @contextmanager
    def fetched(self, key: str) -> Iterator[Path]:
        with scratch_folder() as folder:
            path = folder / "file"
            with self._reaching():
                try:
                    self._fs.get_file(self._path(key), str(path))
                except FileNotFoundError:
                    path.unlink(missing_ok=True)
            yield path

    def children(self, prefix: str) -> list[str]:
        top = self._path(prefix)
        with self._reaching(), suppress(FileNotFoundError):
            names = {name.removeprefix(top).strip("/") for name in self._fs.ls(top, detail=False)}
            return sorted(names - {""})
        return []

    def sizes(self, prefix: str) -> dict[str, int]:
        top = self._path(prefix) + "/"
        with self._reaching():
            found = self._fs.find(top, detail=True)
        # Asked for what is below a file, s3fs answers with that file. A mount of the bucket makes
        # an empty object for each folder.
        below = {n: info for n, info in found.items() if n.startswith(top) and n[-1] != "/"}
        return {name.removeprefix(top): info["size"] for name, info in below.items()}

    def delete(self, key: str) -> None:
        # Not rm(), which would read brackets and stars in a user's file name as a pattern.
        below = [f"{key}/{name}" for name in self.sizes(key)]
        in_parallel(self._delete_one, below)
        # The key itself last: a file, or in a volume the folders that are now empty.
        self._delete_one(key)

    def delete_as_owner(self, key: str, confirm: Callable[[], None]) -> None:
        below = [f"{key}/{name}" for name in self.sizes(key)]
        batches = [below[at : at + TRANSFERS] for at in range(0, len(below), TRANSFERS)]
        for batch in (*batches, [key]):
            confirm()
            in_parallel(self._delete_one, batch)

    def _delete_one(self, key: str) -> None:
        with self._reaching(), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(key))

    def signed_url(self, key: str) -> str | None:
        if self._scheme == "gs":
            from gpuflow.core.store.gcs import token_url

            return token_url(self.url(key))
        if self._scheme in ("s3", *ENDPOINT_SCHEMES):
            bucket, _, name = self._path(key).partition("/")
            where = {"Bucket": bucket, "Key": name}
            return str(self._s3.generate_presigned_url("get_object", where, _SIGNED_SECONDS))
        with self._reaching():
            return str(self._fs.sign(self._path(key), expiration=_SIGNED_SECONDS))

    def grant(self, scope: Scope, until: float) -> Grant:
        until = until if math.isfinite(until) else clock.now() + _OPEN_GRANT_SECONDS
        if self._scheme in ENDPOINT_SCHEMES:
            raise GpuflowError(f"{self.location} has no way to give a node limited access.")
        if self._scheme == "s3":
            from gpuflow.core.store.s3 import federated_grant

            return federated_grant(self.location, scope, until)
        if self._scheme in ("oci", "az"):
            with self._reaching():
                return self._fs.grant(self._root, scope, until)  # type: ignore[no-any-return]
        from gpuflow.core.store.gcs import downscoped_grant

        return downscoped_grant(self._root, scope)

    def read_access(
        self, paths: Sequence[str], is_one_file: bool, seconds: int
    ) -> tuple[ReadAccess, bytes]:
        """Let nodes read these files in this folder. Return that, and any files' signatures."""
        only = paths[0] if is_one_file else None
        if self._scheme == "gs":
            from gpuflow.core.store.gcs import read_access

            return read_access(self._root, only), b""
        if self._scheme == "oci":
            with self._reaching():
                url = self._fs.reading_url(self._root, only, clock.now() + seconds)
            return ReadAccess(url), b""
        if self._scheme == "az":
            with self._reaching():
                return self._fs.read_access(self._root, paths, seconds)  # type: ignore[no-any-return]
        from gpuflow.core.store.s3 import presign

        return presign(self.location, paths, seconds)

    def revoke(self, prefix: str) -> None:
        if self._scheme == "oci":
            with self._reaching():
                self._fs.revoke(self._root, prefix)
        elif self._scheme == "gs":
            from gpuflow.core.store.gcs import unbind

            unbind(self._root, prefix)

    def hidden_costs(self) -> str | None:
        if self._scheme != "gs":
            return None
        from gpuflow.core.store.gcs import soft_delete_costs

        return soft_delete_costs(self._root.partition("/")[0])

    @cached_property
    def _s3(self) -> Any:
        from gpuflow.core.store.s3 import signing_client

        return signing_client(self.location)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            if self._has_failed:
                # A file system keeps the sign-in that it was opened with.
                options = self._options | {"skip_instance_cache": True}
                self._fs = open_filesystem(self.location, "store", **options)[0]
                self._has_failed = False
                self.__dict__.pop("_s3", None)
            yield
        except Exception as error:
            # Each SDK has its own errors for a network fault or an expired sign-in.
            if is_disk_full(error) or type(error) is GpuflowError:
                raise
            self._has_failed |= not isinstance(error, FileExistsError)
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> GpuflowError:
        store, said = f"The store {self.location}", describe(error)
        if renewal := renewal_for(said):
            return SignInLapsed(f"{store} refused access ({said.splitlines()[0]}). {renewal}")
        # gcsfs has no class for a 403.
        if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
            return GpuflowError(f"{store} refused access ({error}). Check your credentials.")
        return TryAgain(f"{store} failed: {said}")
