"""Dates and times as people write them, and the numbers that a model gets for one."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
from dateutil import parser

from gpuflow.training.formats.arrays import Array

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]{0,6}\.?"
# What may be meant as one.
DATE = (
    r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:\b|T\d)|^\d{1,2}:\d\d\b"
    rf"|^\d{{1,2}}[- ][A-Za-z]{{3,9}}[- ]\d{{2,4}}$|^\d\d?[- ]{_MONTH}[- ]\d{{2,4}} \d"
    rf"|^{_MONTH} \d\d?,? \d{{4}}\b"
)
DAY_FIRST = r"^(?:1[3-9]|2\d|3[01])[-/]\d\d?[-/]\d\d"
MONTH_FIRST = r"^\d\d?[-/](?:1[3-9]|2\d|3[01])[-/]\d\d"
EITHER_FIRST = r"^\d\d?[-/]\d\d?[-/]\d\d"

DAY_SECONDS = 86400
_CYCLES = {"year": 365.2425, "week": 7, "day": 1}
PARTS = ("days", *(f"{cycle}_{wave}" for cycle in _CYCLES for wave in ("sin", "cos")))

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY_AND_TIME = re.compile(r"(.*?)[T ,]*((?<!\d)\d\d?:\d\d.*)?", re.DOTALL)
# dateutil would also take a lone number, or a year of one digit.
_DAY = re.compile(
    r"(?P<year_first>\d{4}[-/.]\d\d?(?:[-/.]\d\d?)?)|\d\d?[-/.]\d\d?[-/.](?:\d\d){1,2}"
    rf"|(?:\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )(?:\d\d){{1,2}}"
)


def seconds_of(cell: str, day_first: bool) -> float:
    """Parse a date or time into seconds since 1970, in UTC by default. Return NaN if it is none."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(cell)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds()
    day, time = _DAY_AND_TIME.fullmatch(cell).groups("")  # type: ignore[union-attr]
    if not (match := _DAY.fullmatch(day)) and (day or not time):
        return np.nan
    is_day_first = bool(match and not match["year_first"]) and (day_first or "." in day)
    return _parsed(day, is_day_first) + _parsed(time, False)


def part_of(seconds: Array, part: str) -> Array:
    days = seconds / DAY_SECONDS
    if part == "days":
        return np.asarray(days)
    cycle, _, wave = part.partition("_")
    angle = 2 * np.pi * (days / _CYCLES[cycle] % 1)
    return np.asarray(np.sin(angle) if wave == "sin" else np.cos(angle))


# Days and times of day recur, and dateutil is slow.
@lru_cache(maxsize=200_000)
def _parsed(text: str, day_first: bool) -> float:
    if not text:
        return 0
    try:
        moment = parser.parse(text, default=_EPOCH, dayfirst=day_first, tzinfos=_zone)
        return (moment - _EPOCH).total_seconds()
    except (ValueError, OverflowError):
        return np.nan


def _zone(name: str | None, offset: int | None) -> int:
    """Return the offset alone, since names such as CST stand for several time zones."""
    return offset or 0
