"""Decides how to read each surveyed column, and reads it so."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.data.tables import dates, numbers
from gpuflow.data.tables.doubts import FEW, combined_label, free_text
from gpuflow.data.tables.survey import MAX_CATEGORIES, ColumnSurvey, Sighting
from gpuflow.data.tables.table import Batch, Table
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.booleans import merge_spellings
from gpuflow.training.formats.parts import CONTINUOUS_LABEL, MAX_NUMBERED_CLASSES

_AS_TEXT = "add the column to data.categorical to take its values as they stand"
_AS_MISSING = "list it in data.missing to leave such rows out"
_LARGEST_LABEL = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class NumberColumn:
    survey: ColumnSurvey
    decimal: str

    def exact(self, batch: Batch) -> Array:
        cells = batch.cells[self.survey.name]
        return numbers.parse_numbers(
            cells, numbers.is_among(cells, self.survey.blanks), self.decimal
        )

    def read(self, batch: Batch) -> Array:
        return self.narrowed(batch, self.exact(batch))

    def narrowed(self, batch: Batch, values: Array) -> Array:
        """Return the batch's exact values in 32 bits."""
        cells, huge = batch.cells[self.survey.name], Sighting()
        huge.see(np.abs(values) > np.finfo(np.float32).max, batch.rows, cells)
        if huge:
            raise self.survey.problem(huge, "is too large for a 32-bit number")
        # Adding zero makes -0 and 0 one value.
        return values.astype(np.float32) + np.float32(0)


@dataclass(frozen=True)
class DateColumn:
    survey: ColumnSurvey
    # None if it has no date whose order matters.
    day_first: bool | None
    # For a model whose training saw one time of day only: that time, in seconds.
    time_of_day: float | None = None

    def exact(self, batch: Batch) -> Array:
        """Return the dates in seconds since 1970."""
        cells = batch.cells[self.survey.name]
        coded, odd = cells.dictionary_encode(), Sighting()
        distinct = (dates.seconds_of(c, bool(self.day_first)) for c in coded.dictionary.to_pylist())
        seconds = np.fromiter(distinct, np.float64)[np.asarray(coded.indices)]
        blank = numbers.is_among(cells, self.survey.blanks)
        odd.see(np.isnan(seconds) & ~blank, batch.rows, cells)
        if odd:
            raise self.survey.problem(
                odd,
                "is no date or time that can be read. Write it as 2024-03-31, list it in "
                f"data.missing, add the column to data.drop, or {_AS_TEXT}.",
            )
        return np.where(blank, np.nan, seconds)

    def read(self, batch: Batch) -> Array:
        """Return the dates with one column for each of their parts, such as the month."""
        seconds = self.exact(batch)
        if self.time_of_day is not None:
            seconds = seconds - seconds % dates.DAY_SECONDS + self.time_of_day
        return np.column_stack([dates.part_of(seconds, part) for part in dates.PARTS])


@dataclass(frozen=True)
class CategoryColumn:
    survey: ColumnSurvey
    # The category of each spelling. A blank's is the empty text.
    meanings: dict[str, str]

    @property
    def categories(self) -> list[str]:
        return sorted(set(self.meanings.values()))

    def read(self, batch: Batch) -> Array:
        """Return each cell's position in `categories`."""
        positions = {name: position for position, name in enumerate(self.categories)}
        lookup = np.array([positions[name] for name in self.meanings.values()], np.int32)
        spellings = pa.array(list(self.meanings), pa.string())
        return np.take(lookup, np.asarray(pc.index_in(batch.cells[self.survey.name], spellings)))


Column = NumberColumn | DateColumn | CategoryColumn


@dataclass(frozen=True)
class DecimalHints:
    """The evidence for the decimal mark from outside a column, strongest first."""

    given: str | None
    other_columns: str | None
    usual: str | None

    @classmethod
    def of(cls, table: Table, surveys: Iterable[ColumnSurvey], given: str | None) -> DecimalHints:
        numeric = [survey for survey in surveys if not survey.text and not survey.is_typed]
        marks = {mark for survey in numeric for mark, seen in survey.only_with.items() if seen}
        return cls(given, marks.pop() if len(marks) == 1 else None, table.usual_decimal)


def feature_column(
    survey: ColumnSurvey, rows: int, decimal: DecimalHints, as_text: bool, day_first: bool | None
) -> Column:
    if not as_text:
        filled = survey.numbers.count + survey.text.count
        if survey.dates.count > filled / 2:
            return date_column(survey, day_first)
        if survey.numbers.count + survey.amounts.count >= filled / 2:
            return number_column(survey, decimal)
        if doubt := free_text(survey, rows):
            raise survey.problem(
                survey.text,
                f"{doubt}. Add the column to data.drop, learn from it with a train.script, or "
                f"{_AS_TEXT}.",
            )
    if survey.overflowed:
        raise survey.problem(
            survey.text or survey.numbers,
            f"is one of over {MAX_CATEGORIES} categories. Add the column to data.drop.",
        )
    return _text_column(survey, as_text)


def date_column(survey: ColumnSurvey, given: bool | None, usual: bool | None = None) -> DateColumn:
    """Settle whether the day comes first: as `given`, else as the dates show, else as `usual`."""
    seen = {True: survey.day_first, False: survey.month_first}
    day_first = given
    if day_first is None:
        day_first = seen[True].count > seen[False].count if any(seen.values()) else usual
    if day_first is None and survey.either_first:
        raise survey.problem(
            survey.either_first,
            "could have its day or its month first. Set data.day_first to true or false.",
        )
    if day_first is not None and (odd := seen[not day_first]):
        raise survey.problem(odd, f"is no date with the {'day' if day_first else 'month'} first.")
    return DateColumn(survey, day_first)


def target_column(survey: ColumnSurvey, decimal: DecimalHints) -> NumberColumn:
    """Return the label column of a regression. Raise if it holds text."""
    if survey.text:
        raise survey.problem(
            survey.text,
            f"is no number, and train.task is regression. Correct it, or {_AS_MISSING}.",
        )
    return number_column(survey, decimal)


def read_labels(column: NumberColumn | CategoryColumn, batch: Batch) -> Array:
    """Return the batch's class numbers or, for regression, its values."""
    if isinstance(column, CategoryColumn):
        return column.read(batch)
    values, odd = column.exact(batch), Sighting()
    odd.see(~(np.abs(values) < _LARGEST_LABEL), batch.rows, batch.cells[column.survey.name])
    if odd:
        raise column.survey.problem(odd, f"is no label. Fill or delete the row, or {_AS_MISSING}.")
    return values


def number_column(survey: ColumnSurvey, decimal: DecimalHints) -> NumberColumn:
    if survey.text:
        raise survey.problem(
            survey.text,
            "is not a plain number, in a column of numbers. Correct it, list it in data.missing, "
            f"or {_AS_TEXT}.",
        )
    if survey.is_typed:
        return NumberColumn(survey, ".")
    dot, comma = survey.only_with["."], survey.only_with[","]
    mark = decimal.given or ("," if comma.count > dot.count else "." if dot else None)
    if mark and (odd := comma if mark == "." else dot):
        raise survey.problem(odd, f"is not a number with {mark!r} as its decimal mark. Correct it.")
    mark = mark or decimal.other_columns
    if mark is None and survey.ambiguous:
        if decimal.usual is None or decimal.usual not in survey.ambiguous.value:
            raise survey.problem(
                survey.ambiguous,
                "could have a decimal mark or a thousands mark. Set data.decimal to '.' or ','.",
            )
        mark = decimal.usual
    return NumberColumn(survey, mark or ".")


def label_column(
    survey: ColumnSurvey, rows: int, decimal: DecimalHints, as_text: bool
) -> CategoryColumn:
    # Their rows are left out.
    survey.values = {
        v: row for v, row in survey.values.items() if v.lower() not in survey.extra_blanks
    }
    numeric = not as_text and survey.numbers.count > 9 * survey.text.count
    blanks = numbers.BLANKS_AMONG_NUMBERS if numeric else (*numbers.BLANKS, "?")
    for value, row in sorted(survey.values.items(), key=lambda item: item[1]):
        if value.lower() in blanks:
            raise survey.problem(
                Sighting(1, row, value), f"is no label. Fill or delete the row, or {_AS_MISSING}."
            )
    # Among codes such as EU and AS it is one more.
    is_code = all(len(value) == 2 and value.isupper() for value in survey.values)
    if "NA" in survey.values and not (as_text or is_code):
        raise survey.problem(
            Sighting(1, survey.values["NA"], "NA"),
            f"may be a class, or R's word for no value. Either {_AS_MISSING}, or {_AS_TEXT}.",
        )
    if survey.overflowed:
        first = survey.text or survey.numbers
        raise survey.problem(
            first, f"is one of over {MAX_NUMBERED_CLASSES:,} labels. {CONTINUOUS_LABEL}"
        )
    if not numeric and not as_text and (combined := combined_label(survey)):
        raise survey.problem(
            combined,
            "is made of other labels, and the built-in trainer gives each sample just one. Bring a "
            f"train.script for several or, if each combination is a class, {_AS_TEXT}.",
        )
    if not numeric:
        return _text_column(survey, as_text)
    mark = number_column(survey, decimal).decimal
    spellings = pa.array(list(survey.values), pa.string())
    values = numbers.parse_numbers(spellings, ~numbers.is_number(spellings, mark), mark)
    odd = Sighting()
    odd.see(values != values.round(), list(survey.values.values()), spellings)
    if odd or len(values) > max(FEW, rows / 5):
        raise survey.problem(
            odd or survey.numbers,
            f"is from a continuous label. {CONTINUOUS_LABEL} If these are classes, {_AS_TEXT}.",
        )
    names = (str(int(value)) for value in values)
    return CategoryColumn(survey, dict(zip(survey.values, names, strict=True)))


def category_of(cell: str, survey: ColumnSurvey) -> str:
    return "" if cell.lower() in numbers.BLANKS + survey.extra_blanks else cell


def _gist(text: str) -> str:
    """Return the word with its case, width, spacing and final full stop removed."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".") or text


def _text_column(survey: ColumnSurvey, as_text: bool) -> CategoryColumn:
    meanings = {value: category_of(value, survey) for value in survey.values}
    if not as_text:
        merged = merge_spellings(sorted(meanings.values()))
        meanings = {value: merged[meaning] for value, meaning in meanings.items()}
    spellings: dict[str, str] = {}
    for value, row in sorted(survey.values.items(), key=lambda item: item[1]):
        first = spellings.setdefault(_gist(meanings[value]), meanings[value])
        if first != meanings[value] and not as_text:
            raise survey.problem(
                Sighting(1, row, value),
                f"is also spelt {first!r}, in row {survey.values[first]}. "
                f"Use one spelling, or {_AS_TEXT}.",
            )
    return CategoryColumn(survey, meanings)
