"""Streams samples out of IDX and .npz files. Readers take open files, wherever those lie."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any, cast

import numpy as np

from .array_shards import rows_per_chunk
from .arrays import Array
from .files import FormatError
from .shards import Split

Opener = Callable[[str], AbstractContextManager[IO[bytes]]]
# Samples, their labels, and the split that the source gives them, if it gives one.
Chunk = tuple[Array, Array, "Split | None"]

_IDX_NAME = re.compile(r"(?:(.*)[-_])?(images|labels)[-.]idx\d[-.]\w+(\.gz)?", re.IGNORECASE)
_IDX_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NPZ_PAIRS = (("x", "y"), ("images", "labels"), ("features", "labels"), ("data", "target"))
_LARGEST_SAMPLE_BYTES = 1_000_000_000
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, struct.error)


def is_idx(path: str) -> bool:
    return _IDX_NAME.fullmatch(path.rpartition("/")[2]) is not None


def idx_pairs(paths: Iterable[str]) -> list[tuple[str, str]]:
    """Match each images file to its labels file. Of a file and its .gz twin, one is taken."""
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for path in sorted(paths):
        if match := _IDX_NAME.fullmatch(path.rpartition("/")[2]):
            key = (path.rpartition("/")[0], (match[1] or "").lower())
            groups.setdefault(key, {}).setdefault(match[2].lower(), path)
    for group in groups.values():
        for role in ("images", "labels"):
            if role not in group:
                (present,) = group.values()
                missing = re.sub(
                    r"(?i)(images|labels)([-.]idx)\d",
                    rf"{role}\g<2>{3 if role == 'images' else 1}",
                    present,
                )
                raise FormatError(f"{missing} is missing: {present} has no {role} file beside it")
    return [(group["images"], group["labels"]) for group in groups.values()]


def read_labelled(
    open_file: Opener,
    paths: Sequence[str],
    features: list[str] | None,
    label: str | None,
    validates: bool = False,
) -> Iterator[Chunk]:
    """Read samples and labels from a pair of IDX files, or from one .npz file."""
    if is_idx(paths[0]):
        return read_idx(open_file, *paths)
    return read_npz(open_file, paths[0], features[0] if features else None, label, validates)


def read_idx(open_file: Opener, images: str, labels: str) -> Iterator[Chunk]:
    with _reading(labels), open_file(labels) as raw:
        stream = _unzipped(raw)
        y = _joined(_rows(stream, *_idx_header(stream, labels), labels))
    with _reading(images), open_file(images) as raw:
        stream = _unzipped(raw)
        dtype, shape = _idx_header(stream, images)
        yield from _labelled(_rows(stream, dtype, shape, images), shape, y, None, images)


def read_npz(
    open_file: Opener, path: str, features: str | None, label: str | None, validates: bool
) -> Iterator[Chunk]:
    with _reading(path), open_file(path) as raw, zipfile.ZipFile(raw) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        for x_name, y_name, split in _npz_arrays(names, features, label, path):
            if split == "validation" and not validates:
                continue
            with archive.open(f"{y_name}.npy") as member:
                y = _joined(_npy_rows(member, f"{path}: array {y_name}")[1])
            with archive.open(f"{x_name}.npy") as member:
                where = f"{path}: array {x_name}"
                shape, rows = _npy_rows(member, where)
                yield from _labelled(rows, shape, y, split, where)


def read_samples(open_file: Opener, path: str) -> Iterator[Array]:
    """Read the samples of an IDX, .npy or .npz file, which need not have labels."""
    with _reading(path), open_file(path) as raw:
        if is_idx(path):
            stream = _unzipped(raw)
            yield from _rows(stream, *_idx_header(stream, path), path)
        elif path.lower().endswith(".npy"):
            yield from _npy_rows(raw, path)[1]
        else:
            archive = zipfile.ZipFile(raw)
            forms = [form.format(x) for x, _ in _NPZ_PAIRS for form in ("{}", "{}_test", "test_{}")]
            members = archive.namelist()
            found = [name for name in members if name[:-4].lower() in forms] or members
            if len(found) != 1:
                raise FormatError(f"{path} holds {', '.join(members)}. Name the samples x.")
            yield from _npy_rows(archive.open(found[0]), path)[1]


def _npz_arrays(
    names: list[str], features: str | None, label: str | None, path: str
) -> list[tuple[str, str, Split | None]]:
    actual = {name.lower(): name for name in names}
    for x, y in [(features, label)] if features and label else _NPZ_PAIRS:
        x, y = (features or x).lower(), (label or y).lower()

        def pair(part: str, x: str = x, y: str = y) -> tuple[str, str] | None:
            for form in ("{0}_{1}", "{1}_{0}") if part else ("{0}",):
                if form.format(x, part) in actual and form.format(y, part) in actual:
                    return actual[form.format(x, part)], actual[form.format(y, part)]
            return None

        if train := pair("train"):
            val = pair("val") or pair("valid")
            if (test := pair("test")) and val:
                # First, so that it is known by then that none need be taken from training.
                return [(*val, "validation"), (*train, "train"), (*test, "test")]
            test = test or val
            return [(*train, "train"), (*test, "test")] if test else [(*train, None)]
        if whole := pair(""):
            return [(*whole, None)]
    raise FormatError(
        f"{path} holds the arrays {', '.join(names) or '(none)'}. Name them x and y, or x_train, "
        "y_train, x_test and y_test, or give their names in data.features and data.label."
    )


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise FormatError(f"{path} is truncated or damaged ({error}). Copy it again.") from None


def _unzipped(raw: IO[bytes]) -> IO[bytes]:
    # Browsers unpack .gz files and keep the name, so the content decides.
    zipped = raw.read(2) == b"\x1f\x8b"
    raw.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if zipped else raw


def _idx_header(stream: IO[bytes], path: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    zero, code, dimensions = struct.unpack(">HBB", stream.read(4))
    if zero or code not in _IDX_TYPES or not dimensions:
        raise FormatError(f"{path} is not an IDX file")
    return np.dtype(_IDX_TYPES[code]), struct.unpack(f">{dimensions}I", stream.read(4 * dimensions))


def _npy_rows(member: IO[bytes], where: str) -> tuple[tuple[int, ...], Iterator[Array]]:
    npy = np.lib.format
    try:
        old = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(member)
    except ValueError as error:
        raise FormatError(f"{where} is not a NumPy array: {error}") from None
    if dtype.hasobject or not shape:
        raise FormatError(f"{where} holds Python objects or one value. Save a plain array.")
    if column_major:
        # Its rows are scattered through the file, so this one layout cannot be streamed.
        return shape, iter([_joined(_rows(member, dtype, shape[::-1], where)).T])
    return shape, _rows(member, dtype, shape, where)


def _rows(
    stream: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...], where: str
) -> Iterator[Array]:
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if row_bytes > _LARGEST_SAMPLE_BYTES:
        raise FormatError(
            f"{where}: a sample of shape {shape[1:]} is over 1 GB, which is the limit"
        )
    step = rows_per_chunk(row_bytes)
    for start in range(0, shape[0], step):
        count = min(step, shape[0] - start)
        data = stream.read(count * row_bytes)
        if len(data) < count * row_bytes:
            raise FormatError(
                f"{where} is truncated: it announces {shape[0]} items and holds "
                f"{start + len(data) // row_bytes}. Copy it again."
            )
        yield np.frombuffer(data, dtype).reshape(count, *shape[1:])
    # Reading to the end is what makes gzip and zip compare their checksums.
    if stream.read(1):
        raise FormatError(f"{where} is longer than its header says")


def _joined(chunks: Iterable[Array]) -> Array:
    return np.concatenate(list(chunks) or [np.empty(0, np.uint8)])


def _labelled(
    rows: Iterable[Array], shape: tuple[int, ...], y: Array, split: Split | None, where: str
) -> Iterator[Chunk]:
    if shape[0] != len(y):
        raise FormatError(f"{where} has {shape[0]} samples, but there are {len(y)} labels")
    start = 0
    for x in rows:
        yield x, y[start : start + len(x)], split
        start += len(x)
