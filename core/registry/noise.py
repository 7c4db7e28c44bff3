"""Estimates by how much a score varies with the choice of the held-out samples."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gpuflow.training.formats.arrays import Array

# Takes labels and answers.
Score = Callable[[Array, Array], float]

_RESAMPLES = 400


def macro_f1(labels: Array, answers: Array) -> float:
    labels, answers = labels.astype(np.int64), answers.astype(np.int64)
    both = np.bincount(np.concatenate([labels, answers]))
    right = np.bincount(labels[labels == answers], minlength=len(both))
    return float((2 * right[both > 0] / both[both > 0]).mean())


def rmse(labels: Array, answers: Array) -> float:
    return float(np.sqrt(np.square(labels - answers).mean()))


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
