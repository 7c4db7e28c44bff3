"""Exports a model as a folder that needs no PEFT, and checks it against the stored model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...formats.files import FormatError
from ...formats.model import ModelDescription
from ..allocator import free_unused
from .loading import Loader
from .models import LanguageModel, TextModel

_PROBES = "Please tell me what you can do.", "My order 4711 came late, and I want my money back!"
_PROBE_TOKENS = 16
# The mean divergence between the two models' probabilities, in nats. Rounding to 16 bits stays
# well below it.
_TOLERANCE = 0.02


@torch.no_grad()
def export_merged(folder: Path, description: ModelDescription, into: Path) -> str:
    """Write the folder. Return how well its outputs agree, in words."""
    loader = Loader.for_use(description)
    model = loader.trained(folder.absolute()).eval()
    probes = _probes(model)
    expected = _log_probabilities(model, probes)
    # One model at a time is in memory.
    del model
    free_unused()
    model = loader.merged(folder.absolute())
    if isinstance(model, LanguageModel):
        # Its own method refuses the sampling settings that many published models have.
        generation = model.network.generation_config
        model.network.generation_config = type(generation)()
        model.network.save_pretrained(into)
        generation.to_json_file(into / "generation_config.json")
    else:
        model.network.save_pretrained(into)
    model.tokenizer.save_pretrained(into)
    del model
    free_unused()

    plain = replace(loader, architecture=loader.architecture | {"quantize": None})
    exported = plain.untuned(into).eval()
    if [_tokens(exported, each) for each in _PROBES] != [own[:size] for own, size in probes]:
        raise FormatError("the exported tokenizer or chat template gives other tokens")
    found = _log_probabilities(exported, probes)
    divergence = float((expected.exp() * (expected - found)).sum(1).mean().abs())
    if not divergence <= _TOLERANCE:
        raise FormatError(f"the exported model's outputs differ from its own by {divergence:.2g}")
    return f"Loaded again, its outputs diverge from the model's by {divergence:.1g} nats"


def _tokens(model: TextModel, text: str) -> list[int]:
    if isinstance(model, LanguageModel):
        return model.encoder.prompt({"prompt": text})
    return list(model.encode({"text": text}).tokens.tolist())


def _probes(model: TextModel) -> list[tuple[list[int], int]]:
    """Return prompts with the start of their answers, where tuning shows, and their lengths."""
    prompts = [_tokens(model, each) for each in _PROBES]
    if not isinstance(model, LanguageModel):
        return [(each, len(each)) for each in prompts]
    answers = (each["answer"] for each in model.answer(prompts, _PROBE_TOKENS))
    added = (model.tokenizer(each, add_special_tokens=False)["input_ids"] for each in answers)
    return [(own + more, len(own)) for own, more in zip(prompts, added, strict=True)]


def _log_probabilities(model: Any, probes: list[tuple[list[int], int]]) -> Tensor:
    rows = []
    for tokens, size in probes:
        logits = model.network(input_ids=torch.tensor([tokens])).logits.float()
        rows.append(logits[0, size - 1 :] if logits.ndim == 3 else logits)
    logits = torch.cat(rows)
    # A regression's one output is compared as a logit against 0.
    return torch.nn.functional.pad(logits, (0, int(logits.shape[1] == 1))).log_softmax(1)
