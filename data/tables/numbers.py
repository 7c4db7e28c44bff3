"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5 and 1 234,5."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.training.formats.arrays import Array

# In any column these mean that there is no value.
BLANKS = ("", "n/a", "#n/a", "nan", "null", "<na>", "\\n")
DASHES = "-", "--", "\u2013", "\u2014"
# These may be real categories, such as North America, so they are blanks only among numbers.
BLANKS_AMONG_NUMBERS = (*BLANKS, "na", "none", "?", ".", *DASHES)

_GAPS = " '\u00a0\u202f\u2019"
_SIGN = "[-+\u2212]?"


def _number_pattern(decimal: str, thousands: str) -> str:
    mark = re.escape(decimal)
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}{_GAPS}]\d{{3}})+"
    return rf"^{_SIGN}(?:(?:\d+|{grouped})(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?$"


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_EITHER_WAY = rf"^{_SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}$"


def contains(cells: pa.Array, text: str) -> Array:
    return _mask(pc.match_substring(cells, text))


def matches(cells: pa.Array, pattern: str) -> Array:
    return _mask(pc.match_substring_regex(cells, pattern))


def is_among(cells: pa.Array, words: tuple[str, ...]) -> Array:
    return _mask(pc.is_in(pc.utf8_lower(cells), pa.array(words, pa.string())))


def plain_numbers(cells: pa.Array, blank: Array) -> Array | None:
    """Parse the cells if all are blank or in a program's notation, and else return None."""
    try:
        text = pc.if_else(pa.array(blank), "nan", cells) if blank.any() else cells
        values = np.asarray(text.cast(pa.float64()).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        return None
    return values if (np.isfinite(values) | blank).all() else None


def is_number(cells: pa.Array, decimal: str) -> Array:
    return matches(cells, _PATTERNS[decimal])


def is_ambiguous(cells: pa.Array) -> Array:
    """Mark the cells, such as 1,234, whose value depends on which mark is the decimal one."""
    return matches(cells, _EITHER_WAY)


def parse_numbers(cells: pa.Array, blank: Array, decimal: str) -> Array:
    """Parse cells that are all numbers or blank. Blanks become NaN."""
    if decimal == "." and (values := plain_numbers(cells, blank)) is not None:
        return values
    text = pc.if_else(pa.array(blank), "nan", cells)
    text = pc.replace_substring_regex(text, f"^\\+|[{',' if decimal == '.' else '.'}{_GAPS}]", "")
    text = pc.replace_substring(pc.replace_substring(text, "\u2212", "-"), ",", ".")
    return np.asarray(text.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _mask(flags: pa.Array) -> Array:
    return np.asarray(flags.to_numpy(zero_copy_only=False), bool)
