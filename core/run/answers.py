"""Stores a model's held-out answers, so that the gate can compare models row by row."""

from __future__ import annotations

import json

from pydantic import BaseModel, Field

from gpuflow.core.store import Store, keys
from gpuflow.training.formats.files import dump_versioned

FORMAT = 1


class HeldOut(BaseModel):
    """The held-out labels and the models' answers, as class numbers or regression values."""

    labels: list[float]
    answers: list[float]
    # The answers of the champion that was scored in the same launch, if there was one.
    champion: list[float] = Field(default_factory=list)
    # Those of a language model's base, before it was tuned.
    base: list[float] = Field(default_factory=list)


def store_answers(store: Store, run_id: str, written: bytes) -> None:
    store.write(keys.of_run(run_id, keys.ANSWERS), dump_versioned(json.loads(written), FORMAT))


def find_answers(store: Store, run_id: str) -> HeldOut | None:
    return store.load(keys.of_run(run_id, keys.ANSWERS), HeldOut, FORMAT)
