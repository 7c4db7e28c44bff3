"""Defines the interface of every table format, which yields batches of text cells."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.files import FormatError

MOST_COLUMNS = 100_000


def batch_rows(columns: int) -> int:
    """Return the rows per batch. It has a floor, as each column of a batch has a fixed cost."""
    return max(500_000 // columns, 200)


def check_width(path: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise FormatError(
            f"{path} has over {MOST_COLUMNS:,} columns, which is the limit. Use .npz."
        )


@dataclass(frozen=True)
class Batch:
    # As an editor or a spreadsheet numbers them.
    rows: Sequence[int]
    cells: dict[str, pa.Array]

    def only(self, wanted: Array) -> Batch:
        if wanted.all():
            return self
        cells = {name: each.filter(wanted) for name, each in self.cells.items()}
        return Batch(np.asarray(self.rows)[wanted].tolist(), cells)


class Table(Protocol):
    path: str
    columns: list[str]
    # The decimal mark to assume where the numbers themselves leave it open.
    usual_decimal: str | None
    # Those that are stored as numbers, to which no decimal mark applies.
    typed: Collection[str]

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]: ...


def folded(name: str) -> str:
    """Normalise a column's name, so that names match whatever their case and spacing."""
    return " ".join(clean(name).casefold().split())


def clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\u200b", "")).strip()


def trimmed(cells: pa.Array) -> pa.Array:
    if pc.all(pc.string_is_ascii(cells)).as_py():
        return pc.ascii_trim_whitespace(cells)
    coded = cells.dictionary_encode()
    distinct = pa.array(map(clean, coded.dictionary.to_pylist()), pa.string())
    return distinct.take(coded.indices)
