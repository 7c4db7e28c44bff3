"""Reads a table file as batches of text cells."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from typing import IO, Protocol, cast

import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.core.progress import note
from gpuflow.training.formats.array_files import Opener
from gpuflow.training.formats.files import FormatError

_BATCH_CELLS = 100_000
_DELIMITERS = (",", ";", "\t", "|")
_SNIFFED_LINES = 100
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?|summe:?|gesamt:?|average:?", re.IGNORECASE)
# By how a byte order mark begins.
_MARKS = {
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8[:2]: "utf-8-sig",
}
_has_guessed = ContextVar("has_guessed", default=False)


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    _has_guessed.set(True)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# What is not UTF-8 was almost surely saved by Excel on Windows.
codecs.register_error("gpuflow-cp1252", _as_windows_1252)


@dataclass(frozen=True)
class Batch:
    # As an editor or a spreadsheet numbers them.
    rows: Sequence[int]
    cells: dict[str, pa.Array]


class Table(Protocol):
    path: str
    columns: list[str]
    # The decimal mark to assume where the numbers themselves leave it open.
    usual_decimal: str | None
    # Those that are stored as numbers, to which no decimal mark applies.
    typed: Collection[str]

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]: ...


def open_table(
    open_file: Opener, path: str, known_columns: Collection[str], encoding: str | None
) -> Table:
    """`known_columns` tell the header from any title rows above it."""
    with open_file(path) as file:
        magic = file.read(4)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise FormatError(f"{path} is a spreadsheet or an archive. Save it as CSV.")
    if magic == b"PAR1" or path.lower().endswith((".parquet", ".pq")):
        return ParquetTable(open_file, path)
    return TextTable(open_file, path, known_columns, encoding)


def folded(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return " ".join(_clean(name).casefold().split())


class TextTable:
    typed: Collection[str] = ()

    def __init__(
        self, open_file: Opener, path: str, known_columns: Collection[str], encoding: str | None
    ) -> None:
        self.path, self._open_file, self._encoding = path, open_file, encoding
        self._has_warned = False
        with self._text() as text:
            lines = list(islice(text, _SNIFFED_LINES))
        self._delimiter, self._header_line, self.columns = _find_header(lines, known_columns, path)
        self.usual_decimal = "." if self._delimiter == "," else None

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        positions = {name: self.columns.index(name) for name in columns}
        rows = self._rows()
        while batch := list(islice(rows, max(1, _BATCH_CELLS // len(self.columns)))):
            cells = {
                name: _trimmed(pa.array([row[at] for _, row in batch], pa.string()))
                for name, at in positions.items()
            }
            yield Batch([number for number, _ in batch], cells)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        width, last, totals = len(self.columns), (0, ""), 0
        while not self.columns[width - 1]:
            width -= 1
        with self._text() as text:
            body = islice(text, self._header_line, None)
            # pyarrow's reader refuses trailing delimiters, comments, and a space before a quote.
            reader = csv.reader(body, delimiter=self._delimiter, skipinitialspace=True)
            number = self._header_line + 1
            try:
                for row in reader:
                    first = next((cell for cell in map(str.strip, row) if cell.strip("\x1a")), "")
                    if first and not self._is_header_or_comment(row, first):
                        # With one delimiter too many, a row's cells may sit in the wrong columns.
                        if len(row) < width or "".join(row[len(self.columns) :]).strip():
                            raise self._wrong_width(number, len(row), width)
                        last = number, first
                        totals += _TOTAL.fullmatch(first) is not None
                        yield number, row
                    number = self._header_line + reader.line_num + 1
            except csv.Error as error:
                raise FormatError(f"{self.path}, row {number}: {error}. Is a quote open?") from None
        if totals == 1 and _TOTAL.fullmatch(last[1]):
            raise FormatError(f"{self.path}, row {last[0]}: this is a row of totals. Delete it.")

    def _is_header_or_comment(self, row: list[str], first: str) -> bool:
        if first.startswith("#") and not "".join(row[1:]).strip():
            return True
        # Files that were joined end to end repeat their header.
        named = [name for name in self.columns if name]
        return _clean(first) == named[0] and [_clean(cell) for cell in row if cell.strip()] == named

    def _wrong_width(self, number: int, cells: int, width: int) -> FormatError:
        remedy = (
            f"Put quotes around values that contain {self._delimiter!r}."
            if cells > width
            else "Is the file cut off, or is this a note that should be deleted?"
        )
        return FormatError(
            f"{self.path}, row {number}: it has {cells} cells, and the header {width}. {remedy}"
        )

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        try:
            with self._open_file(self.path) as raw:
                stream = raw
                if _peek(raw) == b"\x1f\x8b":
                    stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw))
                encoding = _MARKS.get(_peek(stream)) or self._encoding or "utf-8"
                errors = "strict" if self._encoding else "gpuflow-cp1252"
                _has_guessed.set(False)
                yield io.TextIOWrapper(stream, encoding, errors, newline="")
            if _has_guessed.get() and not self._has_warned:
                self._has_warned = True
                guess = f"{self.path} is not UTF-8, and is taken for Windows-1252"
                note(f"{guess}. If it is not, set data.encoding")
        except UnicodeDecodeError as error:
            problem = f"{self.path} is not {self._encoding} ({error.reason})"
            raise FormatError(f"{problem}. Correct data.encoding.") from None
        except (EOFError, zlib.error) as error:
            raise FormatError(f"{self.path} is truncated or damaged ({error})") from None


class ParquetTable:
    usual_decimal: str | None = "."

    def __init__(self, open_file: Opener, path: str) -> None:
        self.path, self._open_file = path, open_file
        with self._parquet() as file:
            self._fields = {_clean(field.name): field for field in file.schema_arrow}
        self.columns = list(self._fields)
        self.typed: Collection[str] = {
            name
            for name, field in self._fields.items()
            if pa.types.is_floating(field.type) or pa.types.is_decimal(field.type)
        }

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        stored = [self._fields[name].name for name in columns]
        with self._parquet() as file:
            first = 1
            for batch in file.iter_batches(max(1, _BATCH_CELLS // len(columns)), columns=stored):
                cells = {name: self._text(name, batch[self._fields[name].name]) for name in columns}
                yield Batch(range(first, first + len(batch)), cells)
                first += len(batch)

    def _text(self, name: str, values: pa.Array) -> pa.Array:
        """Typed columns go through the same rules as text, so both formats read alike."""
        try:
            return _trimmed(values.cast(pa.string()).fill_null(""))
        except pa.ArrowException:
            raise FormatError(
                f"{self.path}, column {name}: {values.type} is neither numbers nor text. "
                "Add it to data.drop."
            ) from None

    @contextmanager
    def _parquet(self) -> Iterator[pa.parquet.ParquetFile]:
        from pyarrow import parquet

        with self._open_file(self.path) as raw:
            try:
                yield parquet.ParquetFile(raw, buffer_size=1 << 16, pre_buffer=False)
            except pa.ArrowInvalid as error:
                raise FormatError(f"{self.path} is truncated or is not Parquet ({error})") from None


def _find_header(
    lines: list[str], known_columns: Collection[str], path: str
) -> tuple[str, int, list[str]]:
    """The delimiter, the header's last line and its names.

    The header is the first of the rows that have the most known names and then the most cells.
    """
    if "\0" in "".join(lines):
        raise FormatError(f"{path} is not a text table. Save it as CSV in UTF-8.")
    known = {folded(name) for name in known_columns}
    best: tuple[tuple[int, int], str, int, list[str]] = ((0, 0), ",", 0, [])
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                names = [_clean(cell) for cell in row]
                rank = len(known & {folded(name) for name in names}), sum(map(bool, names))
                if rank > best[0]:
                    best = (rank, delimiter, reader.line_num, names)
        except csv.Error:
            continue
    if not best[3]:
        raise FormatError(f"{path} is empty")
    return best[1:]


def _clean(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\ufeff", "").replace("\u200b", "")).strip()


def _trimmed(cells: pa.Array) -> pa.Array:
    if pc.all(pc.string_is_ascii(cells)).as_py():
        return pc.ascii_trim_whitespace(cells)
    return pa.array([_clean(cell) for cell in cells.to_pylist()], pa.string())


def _peek(stream: IO[bytes]) -> bytes:
    start = stream.read(2)
    stream.seek(0)
    return start
