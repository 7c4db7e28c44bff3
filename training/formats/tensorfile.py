"""Reads and writes the safetensors layout with the standard library, which any node has.

To write a 1 GB shard, the safetensors library took 1 GB of memory, and this takes 2 MB.
"""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .files import CHUNK_BYTES, FormatError

ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
}
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class RawTensor:
    dtype: str
    shape: tuple[int, ...]
    content: bytes | memoryview | Path


@dataclass(frozen=True)
class Extent:
    """A tensor's type, shape and place, in bytes from the start of its file."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


@dataclass(frozen=True)
class Header:
    extents: dict[str, Extent]
    metadata: dict[str, str]


def write_tensors(
    path: Path, tensors: Mapping[str, RawTensor], metadata: Mapping[str, str]
) -> None:
    # Widest items first, so that every tensor is aligned for mapping.
    names = sorted(tensors, key=lambda name: (-ITEM_BYTES[tensors[name].dtype], name))
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name in names:
        tensor = tensors[name]
        stop = offset + math.prod(tensor.shape) * ITEM_BYTES[tensor.dtype]
        header[name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": (offset, stop),
        }
        offset = stop
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)
        for name in names:
            content = tensors[name].content
            if isinstance(content, Path):
                with content.open("rb") as source:
                    shutil.copyfileobj(source, file, CHUNK_BYTES)
            else:
                file.write(content)


def read_header(path: Path) -> Header:
    """Raise FormatError unless the file is exactly as long as its header says."""
    size = path.stat().st_size
    with path.open("rb") as file:
        base = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if base > size:
            raise FormatError(f"{path} is truncated or is not a safetensors file")
        encoded = file.read(base - _LENGTH_BYTES)
    try:
        header = json.loads(encoded)
        metadata = header.pop("__metadata__", None) or {}
        extents = {
            name: Extent(
                entry["dtype"],
                tuple(entry["shape"]),
                base + entry["data_offsets"][0],
                base + entry["data_offsets"][1],
            )
            for name, entry in header.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise FormatError(f"{path} is not a safetensors file") from None
    if max((extent.stop for extent in extents.values()), default=base) != size:
        raise FormatError(f"{path} is truncated")
    return Header(extents, metadata)
