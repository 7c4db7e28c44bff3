"""Profiles a table: how often each column has each category, or a number of each size."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, Field

from gpuflow.core.store import Store, keys
from gpuflow.training.formats.files import dump_versioned

FORMAT = 1
# A number is counted under floor(BINS_IN_OCTAVE * log2(abs(number))), but for these two.
BINS_IN_OCTAVE = 4
GAP, ZERO = "", "zero"


class Column(BaseModel):
    kind: Literal["number", "category", "date"]
    counts: dict[str, int]


class Profile(BaseModel):
    columns: dict[str, Column]
    # For each column whose later rows are unlike its earlier ones, a sentence that says how.
    breaks: dict[str, str] = Field(default_factory=dict)

    def dump(self) -> bytes:
        return dump_versioned(self.model_dump(), FORMAT)


def magnitude_of(size_bin: int) -> float:
    return float(2 ** ((size_bin + 0.5) / BINS_IN_OCTAVE))


def find_profile(store: Store, run_id: str) -> Profile | None:
    return store.load(keys.of_run(run_id, keys.PROFILE), Profile, FORMAT)
