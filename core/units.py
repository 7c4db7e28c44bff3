"""Durations, sizes, counts and money in words."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpuflow.core.errors import BadInput

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"


def parse_duration(text: str) -> float:
    if not re.fullmatch(f"(?:{_AMOUNT})+", text.strip()):
        raise ValueError(f"should be a duration such as 90s, 30m or 1h30m, not {text!r}")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_AMOUNT, text))


def seconds_of(text: str, argument: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadInput(f"{argument}: {error}") from None


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"


def size(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.3g} TB"


def count(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


def dollars(amount: float | None) -> str:
    return "an unknown sum" if amount is None else f"${amount:,.2f}"


def listed(names: Sequence[str], most: int = 10) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def per_second(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
