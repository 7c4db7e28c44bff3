"""Finds the columns that would be read, and would teach a model nothing or the wrong thing."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.data.tables.survey import ColumnSurvey, Sighting
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.files import FormatError

# Below this many values a column can be all different, or in order, by chance.
FEW = 20
_ID_NAME = re.compile(
    r"(?<![a-z])(id|uid|key|serial)$|^id(?![a-z])|(user|customer|order|item|row)id$"
)
# These are also the names of measurements, so they count only for a column that counts.
_COUNTER_NAME = re.compile(r"(?<![a-z])(idx|index|row|rownum|no|nr|num|number|#)\.?$")
_PROSE_WORDS, _PROSE_VALUES = 4, 50
_LABEL_SEPARATORS = re.compile(r"\s*[,;|+/&]\s*|\s+")


def free_text(survey: ColumnSurvey, rows: int) -> str | None:
    """Say why a column of text is no set of categories, if it is none."""
    distinct = len(survey.values)
    words = sum(len(value.split()) for value in survey.values) / max(distinct, 1)
    if words >= _PROSE_WORDS and distinct > min(max(_PROSE_VALUES, rows / 10), survey.most_values):
        return "is free text, and each sentence would be a category of its own"
    if (rows > FEW and distinct > 0.9 * rows) or distinct > max(5 * FEW, rows / 2):
        return "is text that differs in nearly every row, as an id or a name does"
    return None


class IdFinder:
    """Watches a column of numbers for the signs of an id, which can give the label away."""

    def __init__(self, survey: ColumnSurvey) -> None:
        self._survey, self._rows, self._is_whole = survey, 0, True
        self._last: Array = np.empty(0)
        self._rises = self._falls = True
        self._low, self._high, self._sum = np.inf, -np.inf, 0.0

    def see(self, values: Array) -> None:
        self._is_whole = self._is_whole and bool((values == values.round()).all())
        if self._is_whole and len(values):
            steps = np.diff(np.concatenate([self._last, values]))
            self._rises &= bool((steps > 0).all())
            self._falls &= bool((steps < 0).all())
            self._low, self._high = min(self._low, values.min()), max(self._high, values.max())
            self._rows, self._sum = self._rows + len(values), self._sum + values.sum()
            self._last = values[-1:]

    def problem(self, is_sorted_by_label: bool) -> FormatError | None:
        survey, rows = self._survey, self._rows
        if not self._is_whole or rows <= FEW:
            return None
        is_shuffled_count = self._high - self._low + 1 == rows and (
            self._sum == rows * (self._low + self._high) / 2
        )
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", survey.name).lower()
        is_varied = len(survey.values) > min(max(FEW, rows / 10), survey.most_values)
        is_in_order = self._rises or self._falls
        is_id = is_varied and _ID_NAME.search(name)
        is_counter = (is_in_order or is_shuffled_count) and _COUNTER_NAME.search(name)
        if not (is_id or is_counter or (is_in_order and is_sorted_by_label)):
            return None
        return survey.problem(
            survey.numbers,
            "looks like an id or a row's number, from which a model would learn only the order of "
            "the rows. Add the column to data.drop or, if it is a feature, list it in "
            "data.features.",
        )


class LabelRuns:
    """Watches whether the rows of one label stand together."""

    def __init__(self) -> None:
        self._rows = self._runs = 0

    def see(self, cells: pa.Array) -> None:
        self._rows += len(cells)
        self._runs += 1 + (pc.sum(pc.not_equal(cells[1:], cells[:-1])).as_py() or 0)

    def are_sorted(self, classes: int) -> bool:
        return 1 < classes < self._rows / 4 and self._runs <= 2 * classes + self._rows / 1000


def combined_label(survey: ColumnSurvey) -> Sighting:
    """Find a label that is made of other labels, as `rust scab` is of `rust` and `scab`."""
    seen: dict[frozenset[str], str] = {}
    for value, row in sorted(survey.values.items(), key=lambda item: item[1]):
        parts = frozenset(filter(None, _LABEL_SEPARATORS.split(value)))
        is_reordered = seen.setdefault(parts, value) != value
        if len(parts) > 1 and (is_reordered or all(part in survey.values for part in parts)):
            return Sighting(1, row, value)
    return Sighting()
