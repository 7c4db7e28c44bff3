"""Opens a zip or tar file as a source."""

from __future__ import annotations

import posixpath
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from gpuflow.core.job.data import Data
from gpuflow.core.progress import note
from gpuflow.data.source import Source, SourceFile
from gpuflow.training.formats.archives import DAMAGE, members_of
from gpuflow.training.formats.files import CHUNK_BYTES, FormatError
from gpuflow.training.formats.folders import is_clutter, is_image


class Archive(Source):
    """An archive's files, unpacked under numbers so that no name in it can lead anywhere."""

    def __init__(self, packed: Source, scratch: Path, data: Data) -> None:
        self.location, self.field = packed.location, packed.field
        self.is_remote, self._only = False, None
        self._folder, encoding = Path(tempfile.mkdtemp(dir=scratch)), data.encoding or "UTF-8"
        found: dict[str, tuple[Path, SourceFile]] = {}
        note(f"Unpacking {self.location}")
        with packed.open(next(packed.files()).path) as raw:
            members = members_of(raw, self.location, encoding, self._require_room, note)
            try:
                for number, (path, size, _, content) in enumerate(members):
                    copy = self._folder / str(number)
                    found[path] = copy, SourceFile(path, size, self._unpack(content, size, copy))
            except UnicodeDecodeError:
                raise FormatError(
                    f"its files' names are not {encoding}. Set data.encoding, such as to cp850 "
                    "for a zip file from Windows in western Europe."
                ) from None
            except DAMAGE as error:
                raise FormatError(f"it is truncated or damaged ({error}). Copy it again.") from None
        top = _top_folder(found, has_class_folders=not (data.labels or data.label))
        self._files = {path.removeprefix(top): each for path, each in found.items()}

    def files(self, leave_out: Collection[str] = ()) -> Iterator[SourceFile]:
        return (file._replace(path=path) for path, (_, file) in self._files.items())

    @contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        with self._files[path][0].open("rb") as file:
            yield file

    def read(self, path: str) -> bytes:
        return self._files[path][0].read_bytes()

    def _unpack(self, content: IO[bytes], size: int, copy: Path) -> str:
        """Unpack one file. Return its checksum, by which unchanged files skip sharding."""
        self._require_room(size)
        checksum = 0
        with copy.open("wb") as file:
            while chunk := content.read(CHUNK_BYTES):
                checksum = zlib.crc32(chunk, checksum)
                file.write(chunk)
        return str(checksum)

    def _require_room(self, size: int) -> None:
        if size > (free := shutil.disk_usage(self._folder).free):
            raise FormatError(
                f"unpacking it takes {size / 1e9:,.1f} GB more, and the disk that holds "
                f"GPUFLOW_HOME has {free / 1e9:,.1f} GB free"
            )


def _top_folder(paths: Collection[str], has_class_folders: bool) -> str:
    """Return the folder that holds the archive's samples, ignoring notes beside it."""
    files = [path for path in paths if not is_clutter(path)]
    samples = [path for path in files if has_class_folders and is_image(path)] or files
    common = posixpath.commonpath([posixpath.dirname(path) for path in samples] or [""])
    return common and f"{common}/"
