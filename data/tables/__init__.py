"""Reads CSV, Parquet and Excel tables. Anything unclear is an error that names row and column."""

from __future__ import annotations

from collections.abc import Iterable

_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq")
# Beside other tables these are more likely notes.
WORKBOOKS = (".xlsx", ".xlsm")
# And so are these, in any folder.
_SUFFIXES_WHEN_NAMED = (".txt", ".data", ".dat", ".tab", ".psv", ".xls", ".ods")


def tables_among(paths: Iterable[str], named_alone: bool) -> list[str]:
    plain = _SUFFIXES + (_SUFFIXES_WHEN_NAMED if named_alone else ())
    found = sorted(path for path in paths if path.lower().endswith(plain + WORKBOOKS))
    return [path for path in found if path.lower().endswith(plain)] or found
