"""Extends ocifs with session tokens, exclusive creation, complete listings and signed URLs."""

from __future__ import annotations

import os
import posixpath
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import oci
from ocifs import OCIFileSystem

from gpuflow.core.cloud_settings import oci_settings
from gpuflow.core.store.oci_sign_in import remembered_sign_in, sign_in
from gpuflow.training.formats.grant import Grant, Scope
from gpuflow.training.formats.storage import in_parallel

# A pre-authenticated request's name is this, and the folder of the run that it is for.
_NAME = "gpuflow "
_OCIFS_VARIABLES = "OCIFS_IAM_TYPE", "OCIFS_CONFIG_LOCATION", "OCIFS_CONFIG_PROFILE"


class BucketFileSystem(OCIFileSystem):  # type: ignore[misc]
    cachable = False

    def __init__(self, url: str, place: Mapping[str, Any] | None = None, **options: Any) -> None:
        """Sign in for a URL's bucket: as in `place`, or as its job's target did, or as usual."""
        self._grants: dict[str, tuple[float, str]] = {}
        has_principal = "OCI_RESOURCE_PRINCIPAL_VERSION" in os.environ
        if not place and (has_principal or os.environ.keys() & _OCIFS_VARIABLES):
            is_chosen = has_principal or "OCIFS_IAM_TYPE" in os.environ
            if not is_chosen and "OCIFS_CONFIG_LOCATION" not in os.environ:
                options["config"] = os.environ.get("OCI_CONFIG_FILE")
            super().__init__(iam_type=None if is_chosen else "api_key", **options)
            return
        wanted = place or remembered_sign_in(url)
        usual = oci_settings(wanted.get("profile"))
        # A bucket lies in one region: the profile's, or else the target's.
        regions = [wanted["region"]] if place else [usual["region"], wanted.get("region")]
        *earlier, last = [*dict.fromkeys(filter(None, regions))] or [None]
        for region in (*earlier, last):
            auth = wanted.get("auth") or usual["auth"]
            config, signer = sign_in(usual | {"auth": auth, "region": region})
            super().__init__(config, signer, **options)
            if region == last or self._has_bucket(url):
                break

    @staticmethod
    def _get_kwargs_from_urls(url: str) -> dict[str, Any]:
        return {"url": url}

    def _has_bucket(self, url: str) -> bool:
        try:
            self.oci_client.list_objects(*self._object(url)[:2], limit=1)
        except oci.exceptions.ServiceError as error:
            if error.status != 404:
                raise
            return False
        return True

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
            url = self._preauthenticate(f"{folder}/", "AnyObjectRead", now + expiration, "")
            self._grants[folder] = now + expiration, url
        return self._grants[folder][1] + quote(self._object(path)[2])

    def grant(self, root: str, scope: Scope, until: float) -> Grant:
        """Grant access by one pre-authenticated request for each prefix of the scope."""
        access = dict.fromkeys(scope.readable, "AnyObjectRead")
        access |= dict.fromkeys(scope.writable, "AnyObjectReadWrite")
        top = quote(self._object(f"{root}/x")[2][:-1])
        own = posixpath.commonprefix(scope.writable)

        def url_for(start: str) -> str:
            return self._preauthenticate(f"{root}/{start}", access[start], until, own) + top

        return Grant("oci", until, dict(zip(access, in_parallel(url_for, access), strict=True)))

    def reading_url(self, folder: str, only: str | None, until: float) -> str:
        """Return a folder's URL, below which its files can be read, or only one of them."""
        access = "AnyObjectRead" if only is None else "ObjectRead"
        url = self._preauthenticate(f"{folder}/{only or ''}", access, until, "input")
        return url + quote(self._object(f"{folder}/x")[2][:-1])

    def revoke(self, root: str, prefix: str) -> None:
        """Delete the requests of the grants to write below a prefix, and their open uploads."""
        namespace, bucket, top = self._object(f"{root}/x")
        client, top, listed = self.oci_client, top[:-1], oci.pagination.list_call_get_all_results
        with _usual_errors():
            where = {"object_name_prefix": top} if top else {}
            for each in listed(
                client.list_preauthenticated_requests, namespace, bucket, **where
            ).data:
                if each.name.startswith(_NAME + prefix):
                    client.delete_preauthenticated_request(namespace, bucket, each.id)
            for each in listed(client.list_multipart_uploads, namespace, bucket).data:
                if each.object.startswith(top + prefix):
                    client.abort_multipart_upload(namespace, bucket, each.object, each.upload_id)

    def _preauthenticate(self, start: str, access: str, until: float, owner: str) -> str:
        """Create a pre-authenticated request. Return the URL to append an object's name to."""
        namespace, bucket, prefix = self._object(f"{start}x")
        details = oci.object_storage.models.CreatePreauthenticatedRequestDetails(
            name=_NAME + owner,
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
            raise PermissionError(f"{error.code}: {error.message}") from None
        if error.status == 404:
            raise FileNotFoundError(error.message) from None
        raise
