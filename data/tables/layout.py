"""Tells a table's header and rows from what people put around them: titles, notes and totals."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.data.tables.table import Batch, clean, folded, trimmed
from gpuflow.training.formats.files import FormatError

# The header has to be among these.
HEADER_ROWS = 100
_TOTAL = r"(?i:(grand |sub-?)?totals?:?|sum:?|summe:?|gesamt:?|average:?)"


def header_rank(row: Sequence[str], known_columns: Collection[str]) -> tuple[int, int]:
    """Rate a row as the header: by the known names in it, then by its filled cells."""
    names = [folded(cell) for cell in row]
    return len({*map(folded, known_columns)} & {*names}), sum(map(bool, names))


class Body:
    """Tells data rows from comments, footers and repeated headers, in one pass over a table."""

    def __init__(self, path: str, columns: list[str], remedy_if_wider: str) -> None:
        self._path, self._columns, self._remedy = path, columns, remedy_if_wider
        self._named = [name for name in columns if name]
        self._width = max(at for at, name in enumerate(columns, 1) if name)
        self._last, self._totals = (0, ""), 0

    def takes(self, number: int, row: list[str]) -> bool:
        first = next((cell for cell in map(str.strip, row) if cell.strip("\x1a")), "")
        if not first or self._is_header_or_comment(row, first):
            return False
        # With one delimiter too many, a row's cells may sit in the wrong columns.
        if len(row) < self._width or "".join(row[len(self._columns) :]).strip():
            cut_off = "Is the file cut off, or is this a note that should be deleted?"
            raise FormatError(
                f"{self._path}, row {number}: it has {len(row)} cells, and the header "
                f"{self._width}. {self._remedy if len(row) > self._width else cut_off}"
            )
        self._last = number, first
        self._totals += re.fullmatch(_TOTAL, first) is not None
        return True

    def takes_all(self, columns: Sequence[pa.Array]) -> bool:
        """Return whether all these rows are plainly data, so that none needs a closer look."""
        if len(columns) < self._width:
            return False
        if any(pc.max(pc.binary_length(each)).as_py() for each in columns[len(self._columns) :]):
            return False
        first = trimmed(columns[0])
        for cells in columns[1:]:
            if not pc.any(is_empty := pc.equal(first, "")).as_py():
                break
            first = pc.if_else(is_empty, trimmed(cells), first)
        is_odd = pc.match_substring_regex(first, rf"^(?:$|#|\x1a|{_TOTAL}$)")
        if pc.any(pc.or_(is_odd, pc.equal(first, self._named[0]))).as_py():
            return False
        self._last = 0, ""
        return True

    def batch(self, rows: Sequence[tuple[int, list[str]]], columns: Sequence[str]) -> Batch:
        places = {name: at for at, name in reversed(list(enumerate(self._columns)))}
        cells = {
            name: trimmed(pa.array([row[places[name]] for _, row in rows], pa.string()))
            for name in columns
        }
        return Batch([number for number, _ in rows], cells)

    def end(self) -> None:
        number, first = self._last
        if self._totals == 1 and re.fullmatch(_TOTAL, first):
            raise FormatError(f"{self._path}, row {number}: this is a row of totals. Delete it.")

    def _is_header_or_comment(self, row: list[str], first: str) -> bool:
        if first.startswith("#") and not "".join(row[1:]).strip():
            return True
        # Files that were joined end to end repeat their header.
        filled = (clean(cell) for cell in row if cell.strip())
        return clean(first) == self._named[0] and list(filled) == self._named
