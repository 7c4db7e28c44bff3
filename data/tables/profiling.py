"""Counts a table's values as it is read, stretch by stretch, so that the gate sees a change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuflow.core.registry.drift import break_within
from gpuflow.core.run.profile import BINS_IN_OCTAVE, GAP, ZERO, Column, Profile
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.booleans import are_booleans, truth_of

_STRETCHES, _FEWEST_ROWS = 12, 20
# A wider table is counted as a whole, or its counts would outgrow its rows.
_WIDEST = 300
# Beside the bins of sizes, which for 32-bit numbers lie within 600 of zero.
_GAP_CODE, _ZERO_CODE = 1000, 1001


class Profiler:
    """Counts one file's columns."""

    def __init__(self, rows: int, columns: int) -> None:
        self._rows = rows
        self._stretches = 1 if columns > _WIDEST else min(_STRETCHES, rows // _FEWEST_ROWS) or 1
        self._columns: dict[str, dict[str, Any]] = {}
        self._seen: Counter[str] = Counter()

    def see_numbers(self, name: str, values: Array) -> None:
        with np.errstate(divide="ignore", invalid="ignore"):
            sizes = np.floor(BINS_IN_OCTAVE * np.log2(np.abs(values)))
        codes = np.nan_to_num(sizes, nan=_GAP_CODE, neginf=_ZERO_CODE).astype(np.int16)
        self._see(name, "number", codes, {_GAP_CODE: GAP, _ZERO_CODE: ZERO})

    def see_dates(self, name: str, days: Array) -> None:
        self._see(name, "date", np.isnan(days).astype(np.int16), {0: "date", 1: GAP})

    def see_categories(self, name: str, codes: Array, categories: list[str]) -> None:
        if are_booleans(categories):
            categories = [each and str(truth_of(each)) for each in categories]
        self._see(name, "category", codes.astype(np.int32), dict(enumerate(categories)))

    def counted(self) -> dict[str, dict[str, Any]]:
        """Return each column's `kind`, and its counts for each of the `stretches`."""
        return self._columns

    def _see(self, name: str, kind: str, codes: Array, names: dict[int, str]) -> None:
        if name not in self._columns:
            self._columns[name] = {"kind": kind, "stretches": [{} for _ in range(self._stretches)]}
        first = self._seen[name]
        self._seen[name] += len(codes)
        for at, counts in enumerate(self._columns[name]["stretches"]):
            start, stop = (max(self._rows * n // self._stretches - first, 0) for n in (at, at + 1))
            if start < min(stop, len(codes)):
                found, rows = np.unique(codes[start:stop], return_counts=True)
                for code, number in zip(found.tolist(), rows.tolist(), strict=True):
                    key = names.get(code, str(code))
                    counts[key] = counts.get(key, 0) + number


def join_profiles(files: Sequence[dict[str, Any]]) -> Profile:
    """Join the files' counts, in their order. Each has its `columns`, and names its `label`."""
    profile, labels = Profile(columns={}), _stretches([f["columns"][f["label"]] for f in files])
    for name, first in files[0]["columns"].items():
        is_label = name == files[0]["label"]
        # A classifier's labels have checks of their own.
        if is_label and first["kind"] == "category":
            continue
        stretches = _stretches(
            [each["columns"][each["label"] if is_label else name] for each in files]
        )
        profile.columns[name] = Column(kind=first["kind"], counts=sum(stretches, Counter()))
        if text := break_within(name, first["kind"], stretches, labels):
            profile.breaks[name] = text
    return profile


def _stretches(files: list[dict[str, Any]]) -> list[Counter[str]]:
    """Return the files' stretches, with neighbours joined where there are very many."""
    found = [Counter(each) for file in files for each in file["stretches"]]
    step = -(-len(found) // (2 * _STRETCHES))
    return [sum(found[at : at + step], Counter()) for at in range(0, len(found), step)]
