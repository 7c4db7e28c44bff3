"""Opens a zip or tar file as a source."""

from __future__ import annotations

import lzma
import posixpath
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from gpuflow.core.job.data import Data
from gpuflow.core.progress import note
from gpuflow.data.source import Source, SourceFile
from gpuflow.training.formats.files import CHUNK_BYTES, FormatError
from gpuflow.training.formats.folders import is_clutter, is_image

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
_Member = tuple[str, int, IO[bytes]]


def is_archive(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


class Archive(Source):
    """An archive's files, unpacked under numbers so that no name in it can lead anywhere."""

    def __init__(self, packed: Source, scratch: Path, data: Data) -> None:
        self.location, self.is_remote, self._only = packed.location, False, None
        self._folder, self._encoding = Path(tempfile.mkdtemp(dir=scratch)), data.encoding
        found: dict[str, tuple[Path, SourceFile]] = {}
        note(f"Unpacking {self.location}")
        with packed.open(next(packed.files()).path) as raw:
            try:
                for number, (name, size, content) in enumerate(self._members(raw)):
                    path = posixpath.normpath(name.replace("\\", "/")).lstrip("/")
                    copy = self._folder / str(number)
                    found[path] = copy, SourceFile(path, size, self._unpack(content, size, copy))
            except _DAMAGE as error:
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

    def _members(self, raw: IO[bytes]) -> Iterator[_Member]:
        return self._of_zip(raw) if self.location.lower().endswith(".zip") else self._of_tar(raw)

    def _of_zip(self, raw: IO[bytes]) -> Iterator[_Member]:
        try:
            archive = zipfile.ZipFile(raw, metadata_encoding=self._encoding or "utf-8")
        except UnicodeDecodeError:
            raise FormatError(
                f"its files' names are not {self._encoding or 'UTF-8'}. Set data.encoding, such as "
                "to cp850 for a zip file from Windows in western Europe."
            ) from None
        members = [each for each in archive.infolist() if not each.filename.endswith(("/", "\\"))]
        self._require_room(sum(each.file_size for each in members))
        for member in members:
            try:
                content = archive.open(member)
            except RuntimeError:
                problem = "has a password, or an unusual compression. Unpack it yourself."
                raise FormatError(f"{member.filename} {problem}") from None
            yield member.filename, member.file_size, content

    def _of_tar(self, raw: IO[bytes]) -> Iterator[_Member]:
        with tarfile.open(fileobj=raw, encoding=self._encoding or "utf-8") as archive:
            for member in archive:
                try:
                    content = archive.extractfile(member)
                except (KeyError, RecursionError):
                    note(f"The link {member.name} is left out: it leads out of the archive")
                    continue
                if content:
                    size = content.seek(0, 2) if member.islnk() or member.issym() else member.size
                    content.seek(0)
                    yield member.name, size, content
            # tarfile takes a cut at a header for the end, which is a block of zeros.
            if archive.fileobj is raw:
                raw.seek(archive.offset)
                if raw.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise EOFError("it has no end mark")
            # A compressed one has its checksum there.
            while archive.fileobj.read(CHUNK_BYTES):
                pass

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
