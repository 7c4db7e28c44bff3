"""Reads the files given to `gpuflow predict` into batches for a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from gpuflow.core.errors import BadInput
from gpuflow.core.job.data import Data
from gpuflow.core.progress import note
from gpuflow.data.source import Source
from gpuflow.data.tables import tables_among
from gpuflow.training.formats.array_files import is_idx, read_samples
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.folders import is_clutter, is_image
from gpuflow.training.formats.parts import standard_layout
from gpuflow.training.formats.tokens import BadRow

_BATCH, _TABLE_BATCH = 64, 4096

# Each sample's file, its row if that holds several, and any cells that are kept; and the samples.
Inputs = tuple[list[tuple[Any, ...]], Any]


def read_inputs(
    location: str,
    preprocessing: dict[str, Any],
    data: Data,
    load: Callable[[Any], Any],
    skipped: list[str] | None = None,
    kept_columns: Sequence[str] = (),
) -> Iterator[Inputs]:
    """Yield batches to predict on. Unreadable files go into `skipped` if given, or else raise.

    `load` turns an image file's bytes, or a row of text, into a sample.
    """
    source = Source(location, "INPUT")
    paths = sorted(file.path for file in source.files() if not is_clutter(file.path))

    def shown(path: str) -> str:
        return location if source.is_one_file else f"{location.rstrip('/')}/{path}"

    @contextmanager
    def reading(path: str) -> Iterator[None]:
        try:
            yield
        except (FormatError, BadInput) as error:
            if skipped is None:
                remedy = "" if source.is_one_file else "\n--skip-unreadable passes over such files."
                named = "" if path in str(error) else f"{shown(path)} cannot be used: "
                raise BadInput(f"{named}{error}{remedy}") from None
            skipped.append(shown(path))
            note(f"Skipped {shown(path)}: {error}")

    if preprocessing["kind"] == "text":
        from gpuflow.data.text import row_files_among
        from gpuflow.data.text.inputs import read_prompts, read_texts
        from gpuflow.data.text.records import place

        def loaded_row(path: str, number: int, row: Any) -> Any:
            try:
                return load(row)
            except BadRow as problem:
                raise FormatError(f"{place(path, number)}: {problem}") from None

        read = read_prompts if preprocessing["generates"] else read_texts
        files = row_files_among(paths, source.is_one_file)
        for path in _at_least_one(files, location, "JSONL, JSON, Parquet or CSV files"):
            with reading(path):
                texts = read(source.open, path, preprocessing["column"], data, kept_columns)
                while found := list(islice(texts, _BATCH)):
                    names = [(shown(path), number, *cells) for number, _, cells in found]
                    yield names, [loaded_row(path, number, row) for number, row, _ in found]
        return
    if preprocessing["kind"] == "table":
        from gpuflow.data.tables.inputs import read_rows

        tables = tables_among(paths, source.is_one_file)
        for path in _at_least_one(tables, location, "CSV, Parquet or Excel tables"):
            with reading(path):
                columns = preprocessing["columns"]
                for rows, x, kept in read_rows(
                    source.open, path, columns, data, False, kept_columns
                ):
                    names = [(shown(path), *cells) for cells in zip(rows, *kept, strict=True)]
                    for at in range(0, len(x), _TABLE_BATCH):
                        part = slice(at, at + _TABLE_BATCH)
                        yield names[part], x[part]
        return
    takes_images = len(preprocessing["shape"]) == 3
    images = [path for path in paths if takes_images and is_image(path)]
    arrays = [] if preprocessing["kind"] == "images" else list(filter(_holds_samples, paths))
    wanted = "images" if preprocessing["kind"] == "images" else "arrays (.npy, .npz or IDX)"
    _at_least_one(images + arrays, location, wanted)
    for start in range(0, len(images), _BATCH):
        loaded = {}
        for path in images[start : start + _BATCH]:
            with reading(path):
                loaded[shown(path)] = load(source.read(path))
        if loaded:
            yield [(name, None) for name in loaded], np.stack(list(loaded.values()))
    for path in arrays:
        done = 0
        with reading(path):
            for chunk in read_samples(source.open, path):
                samples = _fitting(
                    standard_layout(chunk, path), preprocessing["source"], shown(path)
                )
                for x in np.split(samples, range(_BATCH, len(samples), _BATCH)):
                    yield [(shown(path), done + row) for row in range(len(x))], x
                    done += len(x)


def _holds_samples(path: str) -> bool:
    name = PurePosixPath(path).name.lower()
    return name.endswith((".npy", ".npz")) or (is_idx(path) and "images" in name)


def _at_least_one(paths: list[str], location: str, wanted: str) -> list[str]:
    if not paths:
        raise BadInput(f"{location}: this model takes {wanted}, and none was found")
    return paths


def _fitting(x: Array, trained_on: dict[str, Any], shown: str) -> Array:
    if list(x.shape[1:]) != trained_on["shape"] or x.dtype.name != trained_on["dtype"]:
        raise BadInput(
            f"{shown} holds {x.dtype.name} samples of shape {x.shape[1:]}, and the model was "
            f"trained on {trained_on['dtype']} of shape {tuple(trained_on['shape'])}"
        )
    return x
