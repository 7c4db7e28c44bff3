"""Estimates the memory that fine-tuning a transformer takes on one device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .spec import Settings

# A weight of 4 bits, with its share of its block's scale.
_QUANTIZED_BYTES = 0.53


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    layers: int
    width: int
    # The width inside a layer's feed-forward part.
    inner: int
    vocabulary: int

    @classmethod
    def of(cls, config: Any, parameters: int) -> ModelSize:
        """Take the sizes from a transformers configuration."""
        text = config.get_text_config()
        inner = getattr(text, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * text.hidden_size
        return cls(parameters, text.num_hidden_layers, text.hidden_size, inner, text.vocab_size)


@dataclass(frozen=True)
class Footprint:
    """The bytes that one rank needs. `fixed` is near the truth, and the others are rough."""

    # Weights, gradients and the optimizer's state.
    fixed: float
    # For each token of a pass: if activations are kept, and if they are computed again.
    kept: float
    recomputed: float


def footprint(
    size: ModelSize, settings: Settings, architecture: dict[str, Any], ranks: int
) -> Footprint:
    number = 4 if settings.precision == "fp32" else 2
    moments = 2 if settings.optimizer["name"] != "sgd" else bool(settings.optimizer["momentum"])
    copies = 2 + moments + (2 if settings.strategy == "diloco" else 0)
    if lora := architecture["lora"]:
        trained = lora["rank"] * size.layers * (10 * size.width + 3 * size.inner)
        frozen: float = size.parameters * number
        if architecture["quantize"]:
            embeddings = min(size.vocabulary * size.width, size.parameters)
            frozen = (size.parameters - embeddings) * _QUANTIZED_BYTES + embeddings * number
    else:
        trained, frozen = size.parameters, 0
    fixed = (frozen + 4 * copies * trained) / (ranks if settings.strategy == "fsdp" else 1)

    layer = (12 * size.width + 5 * size.inner) * number
    head = 0 if architecture["num_classes"] else size.vocabulary * number
    recomputed = size.layers * size.width * 4 + 2 * layer
    return Footprint(fixed, size.layers * layer + head, recomputed + head)
