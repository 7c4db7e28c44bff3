"""Has a language model answer some held-out prompts: the same ones for every model of a run."""

from __future__ import annotations

import time
from typing import Any

import torch.distributed as dist

from ...formats.events import Journal
from ...formats.tokens import Row, split_off_answer
from ...tasks.objective import from_all_ranks
from ..recipe import Written
from .feeder import TextFeeder
from .models import LanguageModel

_CANDIDATES, _SAMPLED, _SHOWN = 256, 32, 8
# Generating is slow, so rows whose answers have more characters are taken only for want of others.
_LONG_ANSWER = 1000
# An answer that has not ended at twice the longest reference, and so many tokens, is unfinished.
_SPARE_TOKENS = 32
_REPORT_SECONDS = 2.0
_SHOWN_CHARACTERS = 2000


def write_answers(
    model: LanguageModel, feeder: TextFeeder, journal: Journal, only_shown: bool
) -> Written:
    chosen = _prompts(feeder)
    longest = max(len(model.tokenizer(answer, verbose=False)["input_ids"]) for _, answer in chosen)
    # A document has no end that is due, so it is continued only for the report.
    if only_shown or "text" in chosen[0][0]:
        chosen = chosen[:_SHOWN]
    own = range(dist.get_rank(), len(chosen), dist.get_world_size())
    reported_at = time.monotonic()

    def beat() -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            journal.write("scoring")
            reported_at = time.monotonic()

    prompts = [model.encoder.prompt(chosen[at][0]) for at in own]
    answered = model.answer(prompts, 2 * longest + _SPARE_TOKENS, beat)
    found = dict(from_all_ranks(list(zip(own, answered, strict=True))))
    ends = [found[at]["finished"] for at, (row, _) in enumerate(chosen) if "text" not in row]
    shown = [_shown(*chosen[at], found[at]) for at in range(min(len(chosen), _SHOWN))]
    return Written(shown, {"finished": sum(ends) / len(ends)} if ends else {})


def _prompts(feeder: TextFeeder) -> list[tuple[Row, str]]:
    """Return rows without their answers, and those. Shards are shuffled, so the first will do."""
    first = range(feeder.ids.start, min(feeder.ids.stop, _CANDIDATES))
    pairs = [*map(split_off_answer, from_all_ranks(feeder.rows(first)))]
    pairs.sort(key=lambda each: ("text" in each[0], max(len(each[1]), _LONG_ANSWER)))
    short = sum(len(answer) <= _LONG_ANSWER for _, answer in pairs)
    return pairs[: min(max(short, _SHOWN), _SAMPLED)]


def _shown(row: Row, reference: str, answered: dict[str, Any]) -> dict[str, Any]:
    turns = [f"{each['role']}: {each['content']}" for each in row.get("messages", ())]
    if len(turns) == 1:
        turns = [row["messages"][0]["content"]]
    prompt = row.get("text") or row.get("prompt") or "\n".join(turns)
    return {
        "prompt": prompt[-_SHOWN_CHARACTERS:],
        "reference": reference[:_SHOWN_CHARACTERS],
        "answer": answered["answer"][:_SHOWN_CHARACTERS],
        "finished": answered["finished"],
    }
