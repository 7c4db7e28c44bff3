"""Finds NaN and infinity in files of weights, with no torch and without running their pickles."""

from __future__ import annotations

import pickletools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..formats.files import FormatError
from ..formats.tensorfile import read_header

# For each type: its bytes, and the bits of the exponent among the highest 16.
_FLOATS = {"F16": (2, 0x7C00), "BF16": (2, 0x7F80), "F32": (4, 0x7F80), "F64": (8, 0x7FF0)}
_OF_TORCH = {"Half": "F16", "BFloat16": "BF16", "Float": "F32", "Double": "F64"}
_OF_NUMPY = {b"2": "F16", b"4": "F32", b"8": "F64"}
_CHUNK_BYTES = 1 << 24


def has_broken_weights(path: Path) -> bool:
    """Return whether a safetensors, torch.save or NumPy file has NaN or infinity in a tensor.

    Minus infinity is left alone, since masks are made of it, and so is a single number, such as
    the best loss so far. A file of any other format, or one that cannot be parsed, has neither.
    """
    try:
        return any(_is_broken(*tensor) for tensor in _tensors(path))
    except (FormatError, ValueError, KeyError, IndexError, zipfile.BadZipFile):
        return False


def _tensors(path: Path) -> Iterator[tuple[IO[bytes], str, int]]:
    """Yield a stream at the start of each tensor, with its type and its bytes."""
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            for extent in read_header(path).extents.values():
                file.seek(extent.start)
                yield file, extent.dtype, extent.stop - extent.start
        elif path.suffix == ".npy":
            yield _array(file, path.stat().st_size)
        elif zipfile.is_zipfile(file):
            yield from _members(zipfile.ZipFile(file))


def _members(archive: zipfile.ZipFile) -> Iterator[tuple[IO[bytes], str, int]]:
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            with archive.open(member) as stream:
                yield _array(stream, member.file_size)
        elif member.filename.endswith("/data.pkl"):
            for key, dtype in _storages(archive.read(member)).items():
                stored = archive.getinfo(f"{member.filename.removesuffix('.pkl')}/{key}")
                with archive.open(stored) as stream:
                    yield stream, dtype, stored.file_size


def _array(stream: IO[bytes], size: int) -> tuple[IO[bytes], str, int]:
    header = stream.readline(1 << 16)
    found = re.search(rb"'descr': '<f([248])'", header)
    return stream, _OF_NUMPY[found[1]] if found else "", size - len(header)


def _storages(pickled: bytes) -> dict[str, str]:
    """Return the type of each storage by its key.

    torch pickles a storage as the tuple ("storage", type, key, device, size), and a persistent id.
    """
    values: list[object] = []
    memo: dict[object, object] = {}
    found = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = values[-1]
        elif opcode.name in ("BINGET", "LONG_BINGET"):
            values.append(memo[argument])
        elif opcode.name == "STACK_GLOBAL":
            values[-2:] = [values[-1]]
        elif opcode.name == "BINPERSID":
            kind, key = str(values[-5]).rpartition(" ")[2], str(values[-4])
            found[key] = _OF_TORCH.get(kind.removesuffix("Storage"), "")
        elif opcode.name != "FRAME":
            values = [*values[-5:], argument]
    return found


def _is_broken(stream: IO[bytes], dtype: str, size: int) -> bool:
    width, exponent = _FLOATS.get(dtype, (size, 0))
    if size <= width:
        return False
    # Only numbers with such a highest byte need a closer look, and sound weights have none.
    highest = bytes(byte for byte in range(256) if byte & exponent >> 8 == exponent >> 8)
    suspect = re.compile(b"[" + re.escape(highest) + b"]")
    minus_infinity = (0x8000 | exponent).to_bytes(2, "little").rjust(width, b"\0")
    while size > 0 and (chunk := stream.read(min(size, _CHUNK_BYTES))):
        size -= len(chunk)
        tops = chunk[width - 1 :: width]
        for match in suspect.finditer(tops) if any(byte in tops for byte in highest) else ():
            number = chunk[match.start() * width : match.end() * width]
            is_special = int.from_bytes(number[-2:], "little") & exponent == exponent
            if is_special and number != minus_infinity:
                return True
    return False
