"""Tells from a metric's name which way is better, and how well it stands for a model."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

Better = Literal["higher", "lower"]

# Each list begins with those that are preferred as a model's main score.
_HIGHER = [
    "f1",
    "accuracy",
    "acc",
    "auc",
    "auroc",
    "auprc",
    "aucpr",
    "ap",
    "map",
    "miou",
    "iou",
    "jaccard",
    "dice",
    "bleu",
    "sacrebleu",
    "rouge",
    "rougel",
    "rougelsum",
    "chrf",
    "meteor",
    "em",
    "match",
    "mcc",
    "matthews",
    "kappa",
    "ndcg",
    "mrr",
    "r2",
    "pearson",
    "pearsonr",
    "spearman",
    "spearmanr",
    "psnr",
    "ssim",
    "reward",
    "top1",
    "top5",
    "precision",
    "recall",
    "sensitivity",
    "specificity",
]
_LOWER = [
    "wer",
    "cer",
    "eer",
    "rmse",
    "rmsle",
    "mae",
    "mse",
    "mape",
    "smape",
    "error",
    "err",
    "fid",
    "lpips",
    "brier",
    "ece",
    "perplexity",
    "ppl",
    "bpb",
    "bpc",
    "nll",
    "logloss",
    "crossentropy",
    "loss",
]
_HELD_OUT = {"eval", "val", "valid", "validation", "test", "dev"}
_TRAINING = {"train", "training"}
# With one of these, a name such as `loss_scale` is about a score, and is none.
_NO_SCORE = {"scale", "weight", "std", "stderr", "var", "threshold", "time", "runtime", "steps"}
_NO_SCORE |= {"delta", "diff", "change", "gain", "reduction", "improvement", "neg", "negative"}


def direction_of(name: str) -> Better | None:
    """Return which way the metric is better, or None if its name does not say."""
    words = _words(name)
    if words & _NO_SCORE:
        return None
    # Asked first, for names such as `top1_error` and `dice_loss`.
    if words & {*_LOWER}:
        return "lower"
    is_bare_score = words - _HELD_OUT - _TRAINING - {"best", "final"} == {"score"}
    return "higher" if words & {*_HIGHER} or is_bare_score else None


def is_loss(name: str) -> bool:
    return "loss" in _words(name) and direction_of(name) == "lower"


def main_metric(names: Iterable[str]) -> str | None:
    """Pick the score that best stands for a model: a held-out one, and a loss only at last."""

    def preference(name: str) -> tuple[bool, bool, int, int, str]:
        words = _words(name)
        if direction_of(name) == "lower":
            rank = len(_HIGHER) + min(_LOWER.index(word) for word in words & {*_LOWER})
        else:
            rank = min((_HIGHER.index(word) for word in words & {*_HIGHER}), default=len(_HIGHER))
        return bool(words & _TRAINING), not words & _HELD_OUT, rank, len(name), name

    return min(filter(direction_of, names), key=preference, default=None)


def _words(name: str) -> set[str]:
    """Split `val/topAcc@5` and the like. Each word also counts without its number, as `rouge1`."""
    apart = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower()
    apart = re.sub(r"cross[\W_]entropy", "crossentropy", apart)
    words = set(re.findall(r"[a-z]+\d*", apart))
    return words | {word.rstrip("0123456789") for word in words}
