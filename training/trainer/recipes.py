"""Chooses the recipe for a job's model."""

from __future__ import annotations

import torch

from ..formats.events import Journal
from ..formats.shards import Dataset
from ..formats.spec import HF, TrainerSpec
from .recipe import Recipe
from .tensor_recipe import TensorRecipe


def recipe_for(
    spec: TrainerSpec, dataset: Dataset, device: torch.device, journal: Journal
) -> Recipe:
    if spec.architecture["name"].startswith(HF):
        # Not at the top, since only these jobs have transformers.
        from .text.recipe import TextRecipe

        return TextRecipe(spec, dataset, device, journal)
    return TensorRecipe(spec, dataset, device, journal)
