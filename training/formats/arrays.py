"""Reads and writes safetensors files as NumPy arrays."""

from __future__ import annotations

import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .tensorfile import RawTensor, read_header

Array = NDArray[Any]

_DTYPES = {
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
    "U64": "uint64",
    "F32": "float32",
    "F64": "float64",
}


def as_raw(array: Array) -> RawTensor:
    flat = np.ascontiguousarray(array).reshape(-1)
    code = next(code for code, name in _DTYPES.items() if name == array.dtype.name)
    return RawTensor(code, array.shape, flat.view(np.uint8).data)


def map_arrays(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """Memory-map a file's arrays read-only, and return them with its metadata."""
    header = read_header(path)
    with path.open("rb") as file:
        content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    arrays = {
        name: content[extent.start : extent.stop].view(_DTYPES[extent.dtype]).reshape(extent.shape)
        for name, extent in header.extents.items()
    }
    return arrays, header.metadata
