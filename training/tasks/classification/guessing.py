"""Judges a classifier by its single answers, beside one that ignores its input."""

from __future__ import annotations

import math

import numpy as np

from ...formats.arrays import Array
from ..noise import CHANCE, STANDARD_ERRORS

_SIMULATIONS = 2000


def macro_f1(labels: Array, answers: Array) -> float:
    both = np.bincount(np.concatenate([labels, answers]))
    right = np.bincount(labels[labels == answers], minlength=len(both))
    return float((2 * right[both > 0] / both[both > 0]).mean())


def beats_commonest(
    names: list[str], labels: Array, answers: Array, auc: float | None
) -> tuple[bool, str]:
    """Compare the classes' mean recall with what answers that ignore the input can reach."""
    classes, sizes = np.unique(labels, return_counts=True)
    length = int(max(labels.max(), answers.max())) + 1
    right = np.bincount(labels[labels == answers], minlength=length)[classes]
    shares = np.bincount(answers, minlength=length)[classes] / len(answers)
    own, trivial = float((right / sizes).mean()), 1 / len(classes)

    lucky = np.random.default_rng(0).binomial(sizes, shares, (_SIMULATIONS, len(sizes))) / sizes
    # Among very few samples nothing is beyond luck, so half of the way to 1 is always enough.
    bar = min(max(float(np.quantile(lucky.mean(1), 1 - CHANCE)), trivial), (1 + trivial) / 2)
    guess = f"always saying {names[classes[sizes.argmax()]]}"
    if own > bar + 1e-9:
        return True, f"{guess}: its macro recall is {own:.4g}, and that has {trivial:.4g}"

    # A rare class may be found well by its probability, and yet never be the likelier of two.
    if auc:
        noise = STANDARD_ERRORS * math.sqrt((sizes.sum() + 1) / (12 * sizes.prod()))
        is_as_accurate = right.sum() >= sizes.max() - math.sqrt(sizes.min())
        if auc > 0.5 + noise and is_as_accurate and sizes.max() >= 2 * sizes.min():
            return True, f"{guess}: its auc is {auc:.4g}, and that has 0.5"
    return False, f"{guess}: its macro recall is {own:.4g}, and has to be over {bar:.4g}"
