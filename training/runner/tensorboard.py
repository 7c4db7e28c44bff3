"""Reads the scalars in a TensorBoard event file. A node may have neither TensorBoard nor protobuf.

The file is a series of TFRecords, each with an `Event` message. The numbers here are its fields'.
"""

from __future__ import annotations

import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

# A record's length and that one's checksum come before it, and its own checksum after it.
_HEAD, _TAIL = struct.Struct("<QI"), 4
# A larger record is a picture or a graph.
_LARGEST_BYTES = 1 << 20
_STEP, _SUMMARY, _VALUES = 2, 5, 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT = 1, 4
# By a tensor's dtype: how its number is packed, and the field that has it if `_CONTENT` has not.
_FLOATS = {1: (struct.Struct("<f"), 5), 2: (struct.Struct("<d"), 6)}


def scalars(file: BinaryIO) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the scalars from the file's position on, leaving it after the last whole record."""
    size = os.fstat(file.fileno()).st_size
    while (start := file.tell()) + _HEAD.size <= size:
        length = _HEAD.unpack(file.read(_HEAD.size))[0]
        if (end := start + _HEAD.size + length + _TAIL) > size:
            file.seek(start)
            return
        event = _fields(file.read(length) if length <= _LARGEST_BYTES else b"")
        file.seek(end)
        values = [
            _fields(each) for summary in event[_SUMMARY] for each in _fields(summary)[_VALUES]
        ]
        numbers = {tag: number for value in values for tag, number in _number(value)}
        yield next(iter(event[_STEP]), 0), numbers


def _number(value: dict[int, list[Any]]) -> Iterator[tuple[str, float]]:
    form, packed = _FLOATS[1][0], b"".join(value[_SIMPLE_VALUE])
    for tensor in map(_fields, value[_TENSOR]):
        if known := _FLOATS.get(next(iter(tensor[_DTYPE]), 0)):
            form, packed = known[0], b"".join(tensor[_CONTENT] or tensor[known[1]])
    if len(packed) == form.size:
        # A float32 has seven digits, and would print as 0.4000000059604645.
        number = form.unpack(packed)[0]
        shown = float(f"{number:.7g}") if form.size == 4 else number
        yield b"".join(value[_TAG]).decode(errors="replace"), shown


def _fields(message: bytes) -> dict[int, list[Any]]:
    """Parse a protobuf message into its fields by number, as integers or bytes."""
    fields, at = defaultdict[int, list[Any]](list), 0
    while at < len(message):
        key, at = _varint(message, at)
        length = {1: 8, 5: 4}.get(key & 7)
        if length is None:
            length, at = _varint(message, at)
        if key & 7 == 0:
            fields[key >> 3].append(length)
        else:
            fields[key >> 3].append(message[at : at + length])
            at += length
    return fields


def _varint(message: bytes, at: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(message[at : at + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, at + index + 1
    raise ValueError("a record is damaged")
