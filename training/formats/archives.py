"""Reads the files in a zip or tar archive, and leaves it to the caller where they go."""

from __future__ import annotations

import lzma
import posixpath
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from gzip import BadGzipFile
from typing import IO, Any, NamedTuple

from .files import CHUNK_BYTES, FormatError

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# Reading an archive, or a member's content, raises one of these if it is damaged.
DAMAGE = zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, BadGzipFile, EOFError


class Member(NamedTuple):
    # It may begin with `..`.
    path: str
    size: int
    is_executable: bool
    content: IO[bytes]


def is_archive(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def members_of(
    raw: IO[bytes],
    name: str,
    encoding: str,
    require_room: Callable[[int], None],
    note: Callable[[str], None],
) -> Iterator[Member]:
    """Yield an archive's files. A link to one of them is a copy.

    `require_room` is given the size of all, if the archive says that beforehand.
    """
    is_zip = name.lower().endswith(".zip")
    for each in _of_zip(raw, encoding, require_room) if is_zip else _of_tar(raw, encoding, note):
        yield each._replace(path=posixpath.normpath(each.path.replace("\\", "/")).lstrip("/"))


def _of_zip(raw: IO[bytes], encoding: str, require_room: Callable[[int], None]) -> Iterator[Member]:
    # A node may have Python 3.10, which goes by the archive's own flag.
    names: dict[str, Any] = {"metadata_encoding": encoding} if sys.version_info[1] > 10 else {}
    archive = zipfile.ZipFile(raw, **names)
    members = [each for each in archive.infolist() if not each.filename.endswith(("/", "\\"))]
    require_room(sum(each.file_size for each in members))
    for member in members:
        try:
            content = archive.open(member)
        except RuntimeError:
            problem = "has a password, or an unusual compression. Unpack it yourself."
            raise FormatError(f"{member.filename} {problem}") from None
        is_executable = bool(member.external_attr >> 16 & 0o100)
        yield Member(member.filename, member.file_size, is_executable, content)


def _of_tar(raw: IO[bytes], encoding: str, note: Callable[[str], None]) -> Iterator[Member]:
    with tarfile.open(fileobj=raw, encoding=encoding) as archive:
        for member in archive:
            is_link = member.islnk() or member.issym()
            try:
                content = archive.extractfile(member)
            except (KeyError, RecursionError):
                note(f"The link {member.name} is left out: it leads out of the archive")
                continue
            if content:
                size = content.seek(0, 2) if is_link else member.size
                content.seek(0)
                yield Member(member.name, size, bool(member.mode & 0o100), content)
            elif is_link:
                note(f"The link {member.name} is left out: it leads to no file")
        # tarfile takes a cut at a header for the end, which is a block of zeros.
        if archive.fileobj is raw:
            raw.seek(archive.offset)
            if raw.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it has no end mark")
        # A compressed one has its checksum there.
        while archive.fileobj.read(CHUNK_BYTES):
            pass
