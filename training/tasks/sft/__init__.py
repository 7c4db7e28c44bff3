"""Implements supervised fine-tuning, in which a language model learns to write the answers.

A row's label is its number of trained tokens, and a model's answer is its summed loss on them. That
sum says how improbable the model finds the row's text, whatever its tokenizer. So the champion's is
divided by the new model's number of tokens, and the two can be compared.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

from ..base import Labels, Metrics, Outcome, Task, Totals

if TYPE_CHECKING:
    from ...formats.arrays import Array
    from ..objective import Objective

# Two trainings differ by about this share of the loss, however many rows score them.
_LEAST_MARGIN = 0.02
# Only a few dozen answers are sampled, and a small model now and then repeats itself.
_FINISHED_MARGIN = 0.25
# New topics raise a low loss many times over. Only a rise of this much suggests broken data.
_ALARMING_RISE = 1.0
# Its exponential still fits a float.
_HIGHEST_LOSS = 700


class Sft(Task):
    metrics = "loss", "perplexity", "token_accuracy", "finished"
    errors, main_metric = ("loss", "perplexity"), "loss"
    has_classes, generates, sgd_lr = False, True, 0.01
    floors: ClassVar = {"finished": (0.5, "the model does not end its answers")}
    train_defaults: ClassVar = {"lora": True, "batch_size": 8}
    prediction_columns: ClassVar = {"answer": "string", "finished": "boolean"}

    def objective(self, labels: Labels, device: Any, model: Labels | None = None) -> Objective:
        from .objective import NextToken

        return NextToken()

    def metrics_of(self, totals: Totals) -> dict[str, float]:
        loss = totals["loss_sum"] / totals["tokens"]
        metrics = {"loss": loss, "perplexity": math.exp(min(loss, _HIGHEST_LOSS))}
        # With another tokenizer, the share of right tokens is a share of something else.
        if totals["own_tokens"] == totals["tokens"]:
            metrics["token_accuracy"] = totals["right"] / totals["tokens"]
        return metrics | {name: totals[name] for name in ("finished",) if name in totals}

    def main_score(self, labels: Array, answers: Array) -> float:
        return float(answers.sum() / labels.sum())

    def margins(
        self, own: Metrics, champion: Metrics, noise: float, samples: int
    ) -> dict[str, float]:
        margins = {"loss": max(noise, _LEAST_MARGIN * champion["loss"])}
        both_answer = "finished" in own and "finished" in champion
        return margins | ({"finished": _FINISHED_MARGIN} if both_answer else {})

    def excuses_fall(self, recorded: Metrics, today: Metrics) -> bool:
        return today["loss"] - recorded["loss"] < _ALARMING_RISE

    def beats_baseline(self, known: Labels, outcome: Outcome) -> tuple[bool, str] | None:
        from ..noise import STANDARD_ERRORS, standard_error

        labels, answers, untuned = outcome.labels, outcome.answers, outcome.untuned
        own, base = self.main_score(labels, answers), self.main_score(labels, untuned)
        noise = STANDARD_ERRORS * standard_error(self.main_score, labels, answers, untuned)
        # Among very few rows nothing is beyond noise, so half of the loss is always enough.
        bar = max(base - noise, base / 2)
        if own < bar:
            return True, f"the untuned base: its loss is {own:.4g}, and that has {base:.4g}"
        return False, (
            f"the untuned base, whose loss is {base:.4g}: its loss is {own:.4g}, and has to be "
            f"under {bar:.4g}"
        )
