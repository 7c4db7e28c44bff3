"""Extends ocifs with exclusive creation, complete listings and signed URLs."""

from __future__ import annotations

import os
import posixpath
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import oci
from ocifs import OCIFileSystem

from gpuflow.training.formats.grant import Grant, Scope
from gpuflow.training.formats.storage import in_parallel


class BucketFileSystem(OCIFileSystem):  # type: ignore[misc]
    cachable = False

    def __init__(self, **options: Any) -> None:
        # By default, ocifs tries only a resource principal, and never ~/.oci/config.
        is_chosen = {"OCIFS_IAM_TYPE", "OCI_RESOURCE_PRINCIPAL_VERSION"} & os.environ.keys()
        if not is_chosen and "OCIFS_CONFIG_LOCATION" not in os.environ:
            options.setdefault("config", os.environ.get("OCI_CONFIG_FILE"))
        super().__init__(iam_type=None if is_chosen else "api_key", **options)
        self._grants: dict[str, tuple[float, str]] = {}

    def cat_file(self, path: str, start: Any = None, end: Any = None, **options: Any) -> bytes:
        if start is not None or end is not None:
            return bytes(super().cat_file(path, start, end, **options))
        with _usual_errors():
            return bytes(self.oci_client.get_object(*self._object(path)).data.content)

    def get_file(self, path: str, local: str, **_: Any) -> None:
        with _usual_errors():
            response = self.oci_client.get_object(*self._object(path))
            with Path(local).open("wb") as file:
                shutil.copyfileobj(response.data.raw, file)

    def pipe_file(self, path: str, data: bytes, mode: str = "overwrite", **_: Any) -> None:
        condition = {"if_none_match": "*"} if mode == "create" else {}
        with _usual_errors():
            self.oci_client.put_object(*self._object(path), data, **condition)

    def put_file(self, local: str, path: str, mode: str = "overwrite", **_: Any) -> None:
        condition = {"if_none_match": "*"} if mode == "create" else {}
        with _usual_errors():
            oci.object_storage.UploadManager(self.oci_client).upload_file(
                *self._object(path), local, **condition
            )

    def rm_file(self, path: str) -> None:
        with _usual_errors():
            self.oci_client.delete_object(*self._object(path))

    def find(self, path: str, **_: Any) -> dict[str, Any]:
        """List all files below a path. Unlike fsspec, raise if a folder cannot be listed."""
        namespace, bucket, key = self._object(path)
        with _usual_errors():
            listed = oci.pagination.list_call_get_all_results(
                self.oci_client.list_objects, namespace, bucket, prefix=f"{key}/", fields="size"
            )
        top = self._strip_protocol(path).partition("/")[0]
        return {f"{top}/{each.name}": {"size": each.size} for each in listed.data.objects}

    def sign(self, path: str, expiration: int = 100, **_: Any) -> str:
        """Return a URL that reads the file. One pre-authenticated request serves its folder."""
        folder, now = posixpath.dirname(path), time.time()
        if folder not in self._grants or self._grants[folder][0] < now + expiration / 2:
            url = self._preauthenticate(f"{folder}/", "AnyObjectRead", now + expiration)
            self._grants[folder] = now + expiration, url
        return self._grants[folder][1] + quote(self._object(path)[2])

    def grant(self, root: str, scope: Scope, until: float) -> Grant:
        """Grant access by one pre-authenticated request for each prefix of the scope."""
        access = dict.fromkeys(scope.readable, "AnyObjectRead")
        access |= dict.fromkeys(scope.writable, "AnyObjectReadWrite")
        top = quote(self._object(f"{root}/x")[2][:-1])
        urls = in_parallel(
            lambda start: self._preauthenticate(f"{root}/{start}", access[start], until) + top,
            access,
        )
        return Grant("oci", until, dict(zip(access, urls, strict=True)))

    def _preauthenticate(self, start: str, access: str, until: float) -> str:
        """Create a pre-authenticated request. Return the URL to append an object's name to."""
        namespace, bucket, prefix = self._object(f"{start}x")
        details = oci.object_storage.models.CreatePreauthenticatedRequestDetails(
            name="gpuflow",
            object_name=prefix[:-1],
            access_type=access,
            time_expires=datetime.fromtimestamp(until, UTC),
        )
        with _usual_errors():
            made = self.oci_client.create_preauthenticated_request(namespace, bucket, details).data
        return f"{self.oci_client.base_client.endpoint}{made.access_uri.partition('/o/')[0]}/o/"

    def _object(self, path: str) -> tuple[str, str, str]:
        bucket, namespace, key = self.split_path(path)
        return namespace, bucket, key


@contextmanager
def _usual_errors() -> Iterator[None]:
    try:
        yield
    except oci.exceptions.ServiceError as error:
        # A bucket that is "not found" may be one that is not ours to see.
        if error.code == "BucketNotFound" or error.status in (401, 403):
            raise PermissionError(error.message) from None
        if error.status == 404:
            raise FileNotFoundError(error.message) from None
        raise
