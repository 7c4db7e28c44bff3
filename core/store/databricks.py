"""Presents Unity Catalog volumes as a file system, at databricks://PROFILE@HOST/Volumes/..."""

from __future__ import annotations

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from databricks.sdk import WorkspaceClient, errors
from databricks.sdk.config import Config
from fsspec import AbstractFileSystem

# By default the SDK tries for five minutes.
_RETRY_SECONDS = 60


def workspace(host: str, profile: str) -> Any:
    """Return a workspace client. The SDK's usual sign-in supplies whatever is not given."""
    given = {key: value for key, value in {"host": host, "profile": profile}.items() if value}
    try:
        config = Config(**given, retry_timeout_seconds=_RETRY_SECONDS)
    except ValueError:
        if given.keys() != {"host"}:
            raise
        # Once it is given a host, the SDK does not read ~/.databrickscfg.
        config = Config(retry_timeout_seconds=_RETRY_SECONDS)
        if _domain(config.host) != _domain(host):
            raise
        config.profile = config.profile or "DEFAULT"
    return WorkspaceClient(config=config)


def _domain(host: str) -> str:
    return host.removeprefix("https://").rstrip("/")


class VolumeFileSystem(AbstractFileSystem):  # type: ignore[misc]
    protocol = "databricks"
    root_marker = "/"
    cachable = False

    def __init__(self, host: str = "", profile: str = "", **options: Any) -> None:
        super().__init__(**options)
        self._files = workspace(host, profile).files

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        is_url = path.startswith("databricks://")
        return ("/" + path.split("/", 3)[3] if is_url else path).rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(url: str) -> dict[str, str]:
        profile, _, host = url.split("/")[2].rpartition("@")
        return {"host": host, "profile": profile}

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        with _usual_errors():
            entries = list(self._files.list_directory_contents(self._strip_protocol(path)))
        listed = [
            {
                "name": entry.path.rstrip("/"),
                "type": "directory" if entry.is_directory else "file",
                "size": entry.file_size or 0,
                "mtime": entry.last_modified,
            }
            for entry in entries
        ]
        return listed if detail else [each["name"] for each in listed]

    def find(self, path: str, **_: Any) -> dict[str, Any]:
        """List all files below a path. Unlike fsspec, raise if a folder cannot be listed."""
        files: dict[str, Any] = {}
        with suppress(FileNotFoundError):
            for each in self.ls(path):
                is_folder = each["type"] == "directory"
                files |= self.find(each["name"]) if is_folder else {each["name"]: each}
        return files

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        with _usual_errors():
            try:
                self._files.get_directory_metadata(path)
            except (errors.NotFound, errors.BadRequest):
                file = self._files.get_metadata(path)
                size, stamp = int(file.content_length), file.last_modified
                return {"name": path, "type": "file", "size": size, "mtime": stamp}
        return {"name": path, "type": "directory", "size": 0}

    def cat_file(self, path: str, **_: Any) -> bytes:
        with self._download(path) as content:
            return content.read()

    def get_file(self, path: str, local: str, **_: Any) -> None:
        with self._download(path) as content, Path(local).open("wb") as file:
            shutil.copyfileobj(content, file)

    def pipe_file(self, path: str, data: bytes, **_: Any) -> None:
        with _usual_errors():
            self._files.upload(path, io.BytesIO(data), overwrite=True)

    def put_file(self, local: str, path: str, **_: Any) -> None:
        with _usual_errors():
            self._files.upload_from(path, local, overwrite=True)

    def rm_file(self, path: str) -> None:
        with _usual_errors():
            if self.isdir(path):
                self._remove_empty(path)
            else:
                self._files.delete(path)

    def open(self, path: str, mode: str = "rb", **_: Any) -> IO[bytes]:
        """Open a local copy for reading, since Parquet has to seek and a download cannot."""
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with self._download(path) as content:
            shutil.copyfileobj(content, copy)
        copy.seek(0)
        return copy

    def _remove_empty(self, folder: str) -> None:
        for inner in self.ls(folder, detail=False):
            self._remove_empty(inner)
        self._files.delete_directory(folder)

    @contextmanager
    def _download(self, path: str) -> Iterator[IO[bytes]]:
        with _usual_errors(), closing(self._files.download(path).contents) as content:
            yield content


@contextmanager
def _usual_errors() -> Iterator[None]:
    try:
        yield
    except errors.NotFound as error:
        raise FileNotFoundError(str(error)) from None
    except (errors.PermissionDenied, errors.Unauthenticated) as error:
        raise PermissionError(str(error)) from None
