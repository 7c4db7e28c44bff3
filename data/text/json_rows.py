"""Reads JSON Lines, or a JSON list of rows, in bounded memory and with line numbers."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from gpuflow.data.text import is_json_lines
from gpuflow.training.formats.array_files import Opener
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.tokens import BadRow

MOST_ROW_CHARACTERS = 10_000_000
_BLOCK = 1 << 16
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)
_TOO_LONG = f"it has over {MOST_ROW_CHARACTERS:,} characters, which is the limit"


def read_json(open_file: Opener, path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Yield each row after its first line's number. A line that cannot be parsed is a BadRow."""
    with _text(open_file, path, encoding) as text:
        start = text.read(_BLOCK).lstrip()
    # People also save a list, or rows with line breaks in them, under the name of JSON Lines.
    is_spread = re.match(r"\[(?!\s*\{\s*\"(role|from)\")|\{\s*\n", start)
    with _text(open_file, path, encoding) as text:
        yield from _lines(text) if is_json_lines(path) and not is_spread else _values(text, path)


def _lines(text: IO[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: text.readline(MOST_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_ROW_CHARACTERS:
            yield number, BadRow(_TOO_LONG)
            while line and not line.endswith("\n"):
                line = text.readline(_BLOCK)
            continue
        # A file that was joined from others has their marks, and may lack a line break.
        at = _skip(line, 0)
        while at < len(line):
            try:
                value, at = _DECODER.raw_decode(line, at)
            except (ValueError, RecursionError) as error:
                value, at = BadRow(_not_json(error)), len(line)
            yield number, value
            at = _skip(line, at)


def _values(text: IO[str], path: str) -> Iterator[tuple[int, Any]]:
    """Yield the members of a list, or else values that follow one another."""
    buffer, at, line, in_list = "", 0, 1, False

    def read_on() -> bool:
        nonlocal buffer, at
        # Doubling keeps the time for a long row in proportion to it.
        more = text.read(max(_BLOCK, len(buffer) - at))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    while True:
        line += buffer.count("\n", at, at := _skip(buffer, at))
        if at == len(buffer):
            if read_on():
                continue
            if in_list:
                raise FormatError(f"{path}, line {line}: the list does not end. Is it cut off?")
            return
        if buffer[at] == ("]" if in_list else "["):
            at, in_list = at + 1, not in_list
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            stop = getattr(error, "pos", at)
            problem = f"{path}, line {line + buffer.count(chr(10), at, stop)}: {_not_json(error)}"
            is_cut = len(buffer) - stop < _BLOCK // 2 or "Unterminated" in str(error)
            if is_cut and len(buffer) - at > MOST_ROW_CHARACTERS:
                raise FormatError(f"{path}, line {line}: {_TOO_LONG} for one row") from None
            if is_cut and read_on():
                continue
            raise FormatError(problem) from None
        yield line, value
        line += buffer.count("\n", at, at := end)


def _skip(text: str, at: int) -> int:
    return cast(re.Match[str], _BETWEEN_ROWS.match(text, at)).end()


def _not_json(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply, or has too long a number"
    return f"it is not valid JSON: {error.msg.removesuffix(' at')} at character {error.colno}"


@contextmanager
def _text(open_file: Opener, path: str, encoding: str | None) -> Iterator[IO[str]]:
    try:
        with open_file(path) as raw:
            stream: Any = gzip.open(raw) if path.lower().endswith(".gz") else raw  # noqa: SIM115
            encoding = encoding or json.detect_encoding(stream.read(4))
            stream.seek(0)
            # A byte that cannot be read is then found in its row, whose line can be named.
            yield io.TextIOWrapper(stream, encoding, "surrogateescape")
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError) as error:
        raise FormatError(f"{path} is truncated or damaged ({error})") from None
