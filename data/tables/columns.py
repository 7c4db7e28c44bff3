"""Decides how to read each surveyed column, and reads it so, for training and for a model."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.core.job.training import Data
from gpuflow.data.tables import numbers
from gpuflow.data.tables.files import Batch, Table, open_table
from gpuflow.data.tables.survey import MAX_CATEGORIES, ColumnSurvey, Sighting, find_column, survey
from gpuflow.training.formats.array_files import Opener
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.parts import CONTINUOUS_LABEL

_AS_TEXT = "add the column to data.categorical to take its values as they stand"
_AS_MISSING = "list it in data.missing to leave such rows out"
# Below this many values a column can be all different by chance.
_FEW = 20


@dataclass(frozen=True)
class NumberColumn:
    survey: ColumnSurvey
    decimal: str

    def read(self, batch: Batch) -> Array:
        cells = batch.cells[self.survey.name]
        blank = numbers.is_among(cells, numbers.BLANKS_AMONG_NUMBERS + self.survey.extra_blanks)
        values = numbers.parse_numbers(cells, blank, self.decimal)
        huge = Sighting()
        huge.see(np.abs(values) > np.finfo(np.float32).max, batch.rows, cells)
        if huge:
            raise self.survey.problem(huge, "is too large for a 32-bit number")
        # Adding zero makes -0 and 0 one value.
        return values.astype(np.float32) + np.float32(0)


@dataclass(frozen=True)
class CategoryColumn:
    survey: ColumnSurvey
    # The category of each spelling. A blank's is the empty text.
    meanings: dict[str, str]

    @property
    def categories(self) -> list[str]:
        return sorted(set(self.meanings.values()))

    def read(self, batch: Batch) -> Array:
        """Each cell's position in `categories`."""
        positions = {name: position for position, name in enumerate(self.categories)}
        lookup = np.array([positions[name] for name in self.meanings.values()], np.int32)
        spellings = pa.array(list(self.meanings), pa.string())
        return np.take(lookup, np.asarray(pc.index_in(batch.cells[self.survey.name], spellings)))


@dataclass(frozen=True)
class DecimalHints:
    """What is known of the decimal mark from outside a column, strongest first."""

    given: str | None
    other_columns: str | None
    usual: str | None

    @classmethod
    def of(cls, table: Table, surveys: Iterable[ColumnSurvey], given: str | None) -> DecimalHints:
        numeric = [survey for survey in surveys if not survey.text and not survey.is_typed]
        marks = {mark for survey in numeric for mark, seen in survey.only_with.items() if seen}
        return cls(given, marks.pop() if len(marks) == 1 else None, table.usual_decimal)


def feature_column(
    survey: ColumnSurvey, rows: int, decimal: DecimalHints, as_text: bool
) -> NumberColumn | CategoryColumn:
    if not as_text:
        filled = survey.numbers.count + survey.text.count
        if survey.dates.count > filled / 2:
            raise survey.problem(
                survey.dates, "is a date or time. Turn it into numbers, or add it to data.drop."
            )
        if survey.numbers.count + survey.amounts.count >= filled / 2:
            return number_column(survey, decimal)
        if rows > _FEW and len(survey.values) > 0.9 * rows:
            raise survey.problem(
                survey.text,
                "is text that differs in nearly every row, as an id or a name does. "
                f"Add the column to data.drop, or {_AS_TEXT}.",
            )
    if survey.overflowed:
        raise survey.problem(
            survey.text or survey.numbers,
            f"is one of over {MAX_CATEGORIES} categories. Add the column to data.drop.",
        )
    return _text_column(survey, as_text)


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
        raise survey.problem(first, f"is one of too many labels. {CONTINUOUS_LABEL}")
    if not numeric:
        return _text_column(survey, as_text)
    mark = number_column(survey, decimal).decimal
    spellings = pa.array(list(survey.values), pa.string())
    values = numbers.parse_numbers(spellings, ~numbers.is_number(spellings, mark), mark)
    odd = Sighting()
    odd.see(values != values.round(), list(survey.values.values()), spellings)
    if odd or len(values) > max(_FEW, rows / 5):
        raise survey.problem(
            odd or survey.numbers,
            f"is from a continuous label. {CONTINUOUS_LABEL} If these are classes, {_AS_TEXT}.",
        )
    names = (str(int(value)) for value in values)
    return CategoryColumn(survey, dict(zip(survey.values, names, strict=True)))


def category_of(cell: str, survey: ColumnSurvey) -> str:
    return "" if cell.lower() in numbers.BLANKS + survey.extra_blanks else cell


def _gist(text: str) -> str:
    """The word with its case, width, spacing and full stop removed."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".") or text


def _text_column(survey: ColumnSurvey, as_text: bool) -> CategoryColumn:
    meanings = {value: category_of(value, survey) for value in survey.values}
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


def read_rows(
    open_file: Opener, path: str, columns: list[dict[str, Any]], data: Data
) -> Iterator[tuple[Sequence[int], Array]]:
    """Batches of row numbers and rows. A category that training never saw becomes -1."""
    table = open_table(open_file, path, [column["name"] for column in columns], data.encoding)
    by_name = {find_column(table, column["name"], "the model"): column for column in columns}
    surveys, _ = survey(table, list(by_name), data)
    decimal = DecimalHints.of(table, surveys.values(), data.decimal)
    known = {
        name: {category: number for number, category in enumerate(column["categories"])}
        for name, column in by_name.items()
        if "categories" in column
    }
    numbers = {name: number_column(surveys[name], decimal) for name in by_name if name not in known}
    for batch in table.batches(list(by_name)):
        values = [
            numbers[name].read(batch)
            if name in numbers
            else [known[name].get(category_of(c, surveys[name]), -1) for c in cells.to_pylist()]
            for name, cells in batch.cells.items()
        ]
        yield batch.rows, np.column_stack(values).astype(np.float32)
