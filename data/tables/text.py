"""Reads CSV and its kin."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import math
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import IO, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuflow.core.progress import note
from gpuflow.data.tables.layout import HEADER_ROWS, Body, header_rank
from gpuflow.data.tables.table import Batch, batch_rows, check_width, clean, trimmed
from gpuflow.training.formats.array_files import Opener
from gpuflow.training.formats.files import FormatError

MOST_LINE_CHARACTERS = 10_000_000
# About, for the size of a block.
_CELL_CHARACTERS = 8
_WIDE = 50
_DELIMITERS = (",", ";", "\t", "|")
# By how a byte order mark begins.
_MARKS = {
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8[:2]: "utf-8-sig",
}
_ACCENTED = "À-ÖØ-öø-ÿŒœŠšŽžŸ"
# Text in another encoding has such sequences when it is read as Windows-1252. Detectors need prose:
# on the labels of 25 Western tables, chardet misread 11 and charset-normalizer 17.
_NOT_WESTERN = re.compile(
    "[\ufffd\u0192\u02c6\u02dc\u2020\u2021\u2030\u2039\u203a\u201a¤¦¨¬¯\xb8]"
    rf"|[{_ACCENTED}]{{4}}|(?<![A-Za-z{_ACCENTED}])[{_ACCENTED}]{{2,}}(?![A-Za-z{_ACCENTED}])"
    rf"|[{_ACCENTED}][¡-©«¬±¶¼-¿\xd7÷•]|[¢-©¬®-±µ¶¼-¾\xd7÷•™][{_ACCENTED}]|[a-z][£¥³¹¿][a-z]"
    r"""|(?<![^,;|\t"\n])[\u2013\u2014\u2018\u2019“”•™ŒœŠšŽž][!-+./:<-{}~](?![^,;|\t"\r\n])"""
)


class TextTable:
    typed: Collection[str] = ()

    def __init__(
        self, open_file: Opener, path: str, known_columns: Collection[str], encoding: str | None
    ) -> None:
        self.path, self._open_file, self._encoding = path, open_file, encoding
        self._has_said = False
        with self._text() as text:
            lines = list(islice(self._lines(text, MOST_LINE_CHARACTERS), HEADER_ROWS))
        self._delimiter, self._header_line, self.columns = _find_header(lines, known_columns, path)
        self.usual_decimal = "." if self._delimiter == "," else None

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        remedy = f"Put quotes around values that contain {self._delimiter!r}."
        body, done = Body(self.path, self.columns, remedy), self._header_line
        places = {name: at for at, name in reversed(list(enumerate(self.columns)))}
        characters = _CELL_CHARACTERS * len(self.columns) * batch_rows(len(self.columns))
        with self._text() as text:
            lines = self._lines(text)
            for _ in range(done):
                next(lines)
            while block := self._decoded(text.read(characters)):
                block += self._line(text)
                count = block.count("\n") + block.count("\r") - block.count("\r\n")
                count += not block.endswith(("\n", "\r"))
                if (cells := self._regular(block, count)) and body.takes_all(cells):
                    numbers = range(done + 1, done + count + 1)
                    yield Batch(numbers, {name: trimmed(cells[places[name]]) for name in columns})
                else:
                    all_lines = chain(io.StringIO(block, newline=""), lines)
                    rows, count = self._irregular(all_lines, done, count)
                    if rows := [each for each in rows if body.takes(*each)]:
                        yield body.batch(rows, columns)
                done += count
        body.end()

    def _regular(self, block: str, lines: int) -> list[pa.Array] | None:
        """Parse a block into columns, or return None unless each line is a row of one width."""
        if f'{self._delimiter} "' in block or '  "' in block or '\n "' in f"\n{block}":
            return None
        content = block.encode()
        # For each column of plain strings, pyarrow reserves the size of the whole block.
        kind = pa.dictionary(pa.int32(), pa.string()) if len(self.columns) > _WIDE else pa.string()
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(content) + 1, autogenerate_column_names=True
                ),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter),
                pyarrow.csv.ConvertOptions(
                    column_types={f"f{at}": kind for at in range(len(self.columns) + 1)}
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != lines or table.num_columns > len(self.columns) + 1:
            return None
        columns = [each.combine_chunks().cast(pa.string()) for each in table.columns]
        longest = max(pc.max(pc.binary_length(each)).as_py() for each in columns)
        is_open = columns[-1][-1].as_py().endswith(("\n", "\r"))
        return None if is_open or longest > csv.field_size_limit() else columns

    def _irregular(
        self, lines: Iterable[str], before: int, at_least: int
    ) -> tuple[list[tuple[int, list[str]]], int]:
        """Parse rows one by one.

        Return them with their line numbers, and the lines read. pyarrow refuses rows of another
        width, such as comments. It misreads a space before a quote, and does not count lines.
        """

        def until_cut_off() -> Iterator[str]:
            yield from lines
            raise csv.Error("the file ends inside a cell")

        rows = []
        reader = csv.reader(until_cut_off(), delimiter=self._delimiter, skipinitialspace=True)
        while reader.line_num < at_least:
            number = before + reader.line_num + 1
            try:
                rows.append((number, next(reader)))
            except csv.Error as error:
                raise FormatError(f"{self.path}, row {number}: {error}. Is a quote open?") from None
        return rows, reader.line_num

    def _lines(self, text: IO[str], characters: float = math.inf) -> Iterator[str]:
        while characters > 0 and (line := self._line(text)):
            characters -= len(line)
            yield line

    def _line(self, text: IO[str]) -> str:
        if len(line := text.readline(MOST_LINE_CHARACTERS + 1)) > MOST_LINE_CHARACTERS:
            raise FormatError(
                f"{self.path} has a line of over {MOST_LINE_CHARACTERS:,} characters, "
                "which is the limit. Is it a table?"
            )
        return self._decoded(line)

    def _decoded(self, text: str) -> str:
        with suppress(UnicodeEncodeError):
            text.encode()
            return text
        # Excel saves a CSV in Windows-1252, in the Americas and in western Europe.
        western = text.encode(errors="surrogateescape").decode("cp1252", "replace")
        if odd := _NOT_WESTERN.search(western):
            raise FormatError(
                f"{self.path} is neither UTF-8 nor Western text in Windows-1252, in which it would "
                f"have {odd[0]!r}. Name its encoding in data.encoding, "
                "such as shift_jis, gbk or cp1251, or save it as UTF-8."
            )
        if not self._has_said:
            self._has_said = True
            note(f"{self.path} is read as Windows-1252. If it is not that, set data.encoding")
        return western

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        try:
            with self._open_file(self.path) as raw:
                stream = raw
                if _peek(raw) == b"\x1f\x8b":
                    stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw))
                encoding = _MARKS.get(_peek(stream)) or self._encoding or "utf-8"
                is_known = self._encoding or encoding == "utf-16"
                yield io.TextIOWrapper(
                    stream, encoding, "strict" if is_known else "surrogateescape", ""
                )
        except UnicodeDecodeError as error:
            remedy = "Correct data.encoding." if self._encoding else "Is it cut off?"
            raise FormatError(f"{self.path} is not {encoding} ({error.reason}). {remedy}") from None
        except (EOFError, zlib.error) as error:
            raise FormatError(f"{self.path} is truncated or damaged ({error})") from None


def _find_header(
    lines: list[str], known_columns: Collection[str], path: str
) -> tuple[str, int, list[str]]:
    """Return the delimiter, the number of the header's last line, and the column names."""
    if "\0" in "".join(lines):
        raise FormatError(f"{path} is not a text table. Save it as CSV in UTF-8.")
    best: tuple[tuple[int, int], str, int, list[str]] = ((0, 0), ",", 0, [])
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            for row in reader:
                check_width(path, len(row))
                if (rank := header_rank(row, known_columns)) > best[0]:
                    best = (rank, delimiter, reader.line_num, [*map(clean, row)])
    if not best[3]:
        raise FormatError(f"{path} is empty")
    return best[1:]


def _peek(stream: IO[bytes]) -> bytes:
    start = stream.read(2)
    stream.seek(0)
    return start
