"""Finds the columns of a table that have changed far beyond chance."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

from gpuflow.core.run.profile import BINS_IN_OCTAVE, GAP, ZERO, Column, Profile, magnitude_of
from gpuflow.core.run.record import ColumnChange

# A change of so many standard errors comes about by chance less than once in a million times.
_STANDARD_ERRORS = 5
_FEWEST_ROWS = 10
# By what factor the typical value has to change: of new rows, and of all.
_NEW_SCALE, _WHOLE_SCALE = 5, 2
# By how much a share of the rows has to change.
_GAPS, _UNSEEN, _ONE_VALUE, _FAR_OUT = 0.2, 0.3, 0.5, 0.03
# Such columns change with time by their nature.
_CALENDAR = re.compile(
    r"(?<![a-z])(year|yr|quarter|month|week|wk|weekday|day|date|period|season|holiday|time|"
    r"timestamp|epoch|batch|snapshot|export|version|cohort)(?![a-z])"
)
_DURATION = re.compile(r"(?<![a-z])(per|last|past|this|spend|spent|total|response|wait)(?![a-z])")
_KINDS = {"number": "numbers", "category": "text", "date": "dates"}
_SHOWN_COLUMNS = 50


def drift_of(own: Profile, champions: Profile | None) -> dict[str, str]:
    """Return a sentence on each column that has drifted, by its name."""
    # What the champion's data had too was accepted with it.
    accepted = champions.breaks if champions else {}
    found = {name: text for name, text in own.breaks.items() if name not in accepted}
    for name, column in own.columns.items():
        before = champions.columns.get(name) if champions else None
        if before and (text := _since(name, before, column)):
            found[name] = text
    return found


def break_within(
    name: str, kind: str, stretches: Sequence[Counter[str]], labels: Sequence[Counter[str]]
) -> str | None:
    """Describe a change between a table's earlier and later rows, if it has one.

    `stretches` count the column's values for each stretch of rows, and `labels` the label's.
    """
    rows, found = [each.total() for each in stretches], {}
    head, tail = Counter[str](), sum(stretches, Counter[str]())
    head_labels, tail_labels = Counter[str](), sum(labels, Counter[str]())
    for cut in range(1, len(stretches)):
        head, tail = head + stretches[cut - 1], tail - stretches[cut - 1]
        head_labels, tail_labels = head_labels + labels[cut - 1], tail_labels - labels[cut - 1]
        # Rows that are sorted by their label differ for that reason.
        if _distance(head_labels, tail_labels) > _ONE_VALUE:
            return None
        places = f"the last {sum(rows[cut:]):,} rows", "the rows before"
        text = _gaps(head, tail, places)
        if kind == "number" and not _is_calendar(name):
            is_apart = max(_far_share(head, tail), _far_share(tail, head)) > _ONE_VALUE
            # A column that rises steadily ends far from where it began, and has no such step.
            is_step = _scale(stretches[cut - 1], stretches[cut], places, _NEW_SCALE)
            text = text or (
                _scale(head, tail, places, _NEW_SCALE) if is_apart and is_step else None
            )
        elif kind == "category" and not _is_calendar(name):
            is_mixed = min(len(_values(stretches[cut - 1])), len(_values(stretches[cut]))) > 1
            is_apart = _unseen_share(head, tail) > 0.8 and _unseen_share(tail, head) > 0.8
            text = text or (_categories(head, tail, places) if is_mixed and is_apart else None)
        if text:
            found[f"the column {name} {text}"] = _distance(head, tail)
    return max(found, key=found.__getitem__, default=None)


def side_by_side(
    own: Profile, champions: Profile | None, drifted: dict[str, str]
) -> list[ColumnChange]:
    """Describe the first columns for the report, beginning with those that have drifted."""
    names = sorted(own.columns, key=lambda name: name not in drifted)[:_SHOWN_COLUMNS]
    before = champions.columns if champions else {}
    return [
        ColumnChange(
            name=name,
            own=_summary(own.columns[name]),
            champions=_summary(before[name]) if name in before else None,
            has_drifted=name in drifted,
        )
        for name in names
    ]


def _since(name: str, before: Column, now: Column) -> str | None:
    old, new = Counter(before.counts), Counter(now.counts)
    places, factor = ("this data", "the champion's"), _WHOLE_SCALE
    if not old - new:
        # Rows were only added, so the difference of the counts describes just those.
        new, factor = new - old, _NEW_SCALE
        places = f"the {new.total():,} new rows", "the champion's data"
    text = _gaps(old, new, places)
    if now.kind != before.kind:
        text = text or f"holds {_KINDS[now.kind]}, and held {_KINDS[before.kind]} for the champion"
    elif now.kind == "number" and not _is_calendar(name):
        text = text or _scale(old, new, places, factor) or _far_out(old, new, places)
        text = text or _one_value(old, new, places, ZERO)
    elif now.kind == "category" and not _is_calendar(name):
        commonest = max(_values(new), key=new.__getitem__, default=GAP)
        text = text or _categories(old, new, places) or _one_value(old, new, places, commonest)
    return text and f"the column {name} {text}"


def _is_calendar(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return _CALENDAR.search(words) is not None and _DURATION.search(words) is None


def _gaps(old: Counter[str], new: Counter[str], places: tuple[str, str]) -> str | None:
    if not _differs(old[GAP], old.total(), new[GAP], new.total(), _GAPS):
        return None
    now, before = new[GAP] / new.total(), old[GAP] / old.total()
    return f"is empty in {now:.0%} of {places[0]}, and in {before:.0%} of {places[1]}"


def _scale(
    old: Counter[str], new: Counter[str], places: tuple[str, str], factor: float
) -> str | None:
    before, now = _sizes(old), _sizes(new)
    if min(before.total(), now.total()) < _FEWEST_ROWS:
        return None
    middles = _quantile(before, 0.5), _quantile(now, 0.5)
    if abs(middles[0] - middles[1]) < BINS_IN_OCTAVE * math.log2(factor):
        return None
    # Two humps can move a median far with few rows, so most rows must have changed sides.
    between = sum(middles) / 2
    above = [sum(n for at, n in each.items() if at > between) for each in (before, now)]
    if not _differs(above[0], before.total(), above[1], now.total(), _ONE_VALUE):
        return None
    return (
        f"has changed its scale: its typical size is {magnitude_of(middles[1]):.3g} in "
        f"{places[0]}, and {magnitude_of(middles[0]):.3g} in {places[1]}"
    )


def _far_out(old: Counter[str], new: Counter[str], places: tuple[str, str]) -> str | None:
    before, now = _sizes(old).total(), _sizes(new).total()
    usual, share = _far_share(old, old), _far_share(old, new)
    if share <= usual or not _differs(usual * before, before, share * now, now, _FAR_OUT):
        return None
    return (
        f"has changed its scale: in {places[0]}, {share:.0%} of its values are {_NEW_SCALE} times "
        f"beyond the range of {places[1]}"
    )


def _one_value(
    old: Counter[str], new: Counter[str], places: tuple[str, str], value: str
) -> str | None:
    before, now = _values(old), _values(new)
    if not _differs(before[value], before.total(), now[value], now.total(), _ONE_VALUE):
        return None
    return (
        f"is {value} in {now[value] / now.total():.0%} of {places[0]}, and in "
        f"{before[value] / before.total():.0%} of {places[1]}"
    )


def _categories(old: Counter[str], new: Counter[str], places: tuple[str, str]) -> str | None:
    before, now = _values(old), _values(new)
    # Good and Turing's estimate: new values turn up as often as values were seen just once.
    expected = sum(each == 1 for each in before.values())
    share = _unseen_share(old, new)
    if share * before.total() <= expected or not _differs(
        expected, before.total(), share * now.total(), now.total(), _UNSEEN
    ):
        return None
    example = max(now.keys() - before.keys(), key=lambda value: (now[value], value))
    return f"has values such as {example!r} in {share:.0%} of {places[0]}, and never in {places[1]}"


def _differs(before: float, of_before: int, now: float, of_now: int, least: float) -> bool:
    """Return whether two shares differ by `least`, and by far more than chance."""
    if min(of_before, of_now) < _FEWEST_ROWS:
        return False
    change, pooled = abs(now / of_now - before / of_before), (before + now) / (of_before + of_now)
    error = math.sqrt(pooled * (1 - pooled) * (1 / of_before + 1 / of_now))
    # That error is far too small where the change is a matter of a few rows.
    is_many = change * min(of_before, of_now) >= _FEWEST_ROWS
    return is_many and change >= least and change > _STANDARD_ERRORS * error


def _values(counts: Counter[str]) -> Counter[str]:
    return Counter({value: rows for value, rows in counts.items() if value != GAP})


def _sizes(counts: Counter[str]) -> Counter[int]:
    return Counter({int(at): rows for at, rows in counts.items() if at not in (GAP, ZERO)})


def _quantile(sizes: Counter[int], share: float) -> int:
    left = share * sizes.total()
    for at in sorted(sizes):
        left -= sizes[at]
        if left <= 0:
            break
    return at


def _far_share(old: Counter[str], new: Counter[str]) -> float:
    """Return the share of the new numbers that lie far outside the range of the old ones."""
    before, now = _sizes(old), _sizes(new)
    if not before or not now:
        return 0
    reach = BINS_IN_OCTAVE * math.log2(_NEW_SCALE)
    low, high = _quantile(before, 0.01) - reach, _quantile(before, 0.99) + reach
    return sum(rows for at, rows in now.items() if not low <= at <= high) / now.total()


def _unseen_share(old: Counter[str], new: Counter[str]) -> float:
    now = _values(new)
    return sum(rows for value, rows in now.items() if value not in old) / max(now.total(), 1)


def _distance(one: Counter[str], other: Counter[str]) -> float:
    """Return the share of rows that would have to change for both to have the same mix."""
    sizes = max(one.total(), 1), max(other.total(), 1)
    return sum(abs(one[key] / sizes[0] - other[key] / sizes[1]) for key in {*one, *other}) / 2


def _summary(column: Column) -> str:
    counts, parts = Counter(column.counts), []
    if column.kind == "category":
        common = _values(counts).most_common(3)
        parts += [f"{value} {rows / counts.total():.0%}" for value, rows in common]
    elif column.kind == "number" and (sizes := _sizes(counts)):
        low, middle, high = (magnitude_of(_quantile(sizes, at)) for at in (0.01, 0.5, 0.99))
        parts.append(f"about {middle:.3g} in size, from {low:.3g} to {high:.3g}")
    return ", ".join([*parts, f"{counts[GAP] / max(counts.total(), 1):.0%} empty"])
