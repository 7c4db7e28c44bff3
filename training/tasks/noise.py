"""Estimates by how much a score varies with the choice of the held-out samples."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..formats.arrays import Array

# Takes labels and answers.
Score = Callable[[Array, Array], float]

_RESAMPLES = 400
# A model that has learnt nothing gets past a test against guessing once in 200 times.
CHANCE, STANDARD_ERRORS = 0.005, 2.58


def standard_error(
    score: Score,
    labels: Sequence[float] | Array,
    answers: Sequence[float] | Array,
    others: Sequence[float] | Array | None = None,
) -> float:
    """Return the bootstrap's standard error of the score, or of its lead over `others`' score.

    Both are scored on the same resampled rows, so what they both get wrong adds no noise.
    """
    y, own = np.asarray(labels), np.asarray(answers)
    theirs = None if others is None else np.asarray(others)
    # Seeded, so that judging a run again gives the same verdict.
    dice, draws = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        rows = dice.integers(len(y), size=len(y))
        bar = 0 if theirs is None else score(y[rows], theirs[rows])
        draws.append(score(y[rows], own[rows]) - bar)
    return float(np.std(draws))
