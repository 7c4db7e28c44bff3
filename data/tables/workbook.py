"""Reads a sheet of an Excel workbook."""

from __future__ import annotations

import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any

import openpyxl

from gpuflow.core.progress import note
from gpuflow.data.tables.layout import HEADER_ROWS, Body, header_rank
from gpuflow.data.tables.table import Batch, batch_rows, clean
from gpuflow.training.formats.array_files import Opener
from gpuflow.training.formats.files import FormatError

# Unpacked. That is about 25 million cells, which are held in memory.
MOST_BYTES = 1_000_000_000
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, SyntaxError, ValueError, OSError)
_MARKED_NUMBER = re.compile(r"[-+\d\s'.,]*\d[.,]\d[\d\s'.,]*")


class SheetTable:
    """A sheet of a workbook. It is read once and kept, as that takes 100 times as long as CSV."""

    usual_decimal: str | None = "."

    def __init__(
        self, open_file: Opener, path: str, known_columns: Collection[str], sheet: str | None
    ) -> None:
        self.path, self._open_file = path, open_file
        with self._workbook(formulas=False) as book:
            title, header, self.columns = self._find_header(book, known_columns, sheet)
            self._with_text: set[int] = set()
            self._batches = list(self._read(book[title], header))
            values = list(islice(_rows(book[title]), header + HEADER_ROWS))
        self._refuse_uncomputed(title, values)
        self.typed: Collection[str] = {
            name for at, name in enumerate(self.columns) if at not in self._with_text
        }

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        for batch in self._batches:
            yield Batch(batch.rows, {name: batch.cells[name] for name in columns})

    def _find_header(
        self, book: Any, known_columns: Collection[str], wanted: str | None
    ) -> tuple[str, int, list[str]]:
        """Return the header's sheet, its row and its column names."""
        sheets = [each for each in book.worksheets if each.title == wanted]
        if wanted and not sheets:
            names = ", ".join(book.sheetnames)
            raise FormatError(f"data.sheet: {self.path} has no {wanted}, but {names}")
        found = []
        for sheet in sheets or (each for each in book.worksheets if each.sheet_state == "visible"):
            rows = [[*map(_text, row)] for row in islice(_rows(sheet), HEADER_ROWS)]
            ranks = [header_rank(row, known_columns) for row in rows]
            if any(best := max(ranks, default=(0, 0))):
                at = ranks.index(best)
                found.append((best[0], sheet.title, at + 1, [*map(clean, rows[at])]))
        if not found:
            raise FormatError(f"{self.path} is empty")
        most = max(each[0] for each in found)
        first, *others = (each[1:] for each in found if each[0] == most)
        if others and most:
            raise FormatError(
                f"{self.path}: the sheets {first[0]} and {others[0][0]} could each be the table. "
                "Name one in data.sheet."
            )
        if len(found) > 1:
            note(f"{self.path}: reading the sheet {first[0]}. data.sheet overrides that")
        return first

    def _read(self, sheet: Any, header: int) -> Iterator[Batch]:
        body = Body(self.path, self.columns, "Give each column a name.")
        named, width = [*filter(None, self.columns)], len(self.columns)

        def taken() -> Iterator[tuple[int, list[str]]]:
            for number, values in islice(enumerate(_rows(sheet), 1), header, None):
                # A cell's place is certain here, so a note beside the table does no harm.
                values = values[:width]
                row = [*chain(map(_text, values), [""] * (width - len(values)))]
                if body.takes(number, row):
                    self._with_text.update(at for at, v in enumerate(values) if _is_marked(v))
                    yield number, row

        rows = taken()
        while batch := list(islice(rows, batch_rows(width))):
            yield body.batch(batch, named)
        body.end()

    def _refuse_uncomputed(self, title: str, values: list[tuple[Any, ...]]) -> None:
        """Refuse formulas that were saved without their values, which would be read as blanks."""
        with self._workbook(formulas=True) as book:
            pairs = zip(values, _rows(book[title]), strict=False)
            cells = [each for pair in pairs for each in zip(*pair, strict=False)]
        computed = [value is not None for value, cell in cells if str(cell).startswith("=")]
        if computed and not any(computed):
            raise FormatError(
                f"{self.path} has formulas without their values. Open it in Excel, and save it."
            )

    @contextmanager
    def _workbook(self, formulas: bool) -> Iterator[Any]:
        with self._open_file(self.path) as raw, warnings.catch_warnings():
            # Of styles and extensions, which have no bearing on the values.
            warnings.filterwarnings("ignore", module="openpyxl")
            try:
                if sum(each.file_size for each in zipfile.ZipFile(raw).infolist()) > MOST_BYTES:
                    raise FormatError(
                        f"{self.path} unpacks to over {MOST_BYTES / 1e9:g} GB, which is the limit "
                        "for a workbook. Save it as CSV."
                    )
                book = openpyxl.load_workbook(raw, read_only=True, data_only=not formulas)
                with closing(book):
                    yield book
            except FormatError:
                raise
            except _DAMAGE as error:
                problem = f"{self.path} is damaged, or is no Excel workbook ({error})"
                raise FormatError(f"{problem}. Save it as .xlsx or CSV.") from None


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    # The size that a file declares is often wrong.
    sheet.reset_dimensions()
    return map(tuple, sheet.iter_rows(values_only=True))


def _is_marked(value: object) -> bool:
    """Return whether this is a number stored as text, to which the job's decimal mark applies."""
    return isinstance(value, str) and _MARKED_NUMBER.fullmatch(value) is not None


def _text(value: object) -> str:
    """Return a cell's value as Excel would write it in a CSV."""
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else str(value)
