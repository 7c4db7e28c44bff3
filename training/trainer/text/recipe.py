"""Builds, feeds and saves the models of transformers."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...formats.memory import ModelSize, footprint
from ...formats.model import ModelDescription
from ...formats.shards import Split
from ...formats.tokens import BadRow, NoTemplate
from ..allocator import free_unused
from ..recipe import Recipe, Unfit, Written
from ..samples import Samples
from ..step import HALF_TYPES, asks_for_graphs
from .feeder import TextFeeder
from .loading import Loader
from .models import USUAL_PASS_TOKENS, LanguageModel, TextModel
from .sampling import write_answers
from .saving import add_base, save_model

# The estimate of the activations is rough, and allocators waste some.
_USABLE_SHARE = 0.75
_SHOWN_CHARACTERS = 300


class TextRecipe(Recipe):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        spec, settings = self.spec, self.spec.settings
        self._base = Path(spec.pretrained or "")
        self._loader = Loader(
            spec.architecture,
            self.dataset.classes,
            spec.preprocessing["max_length"],
            None if settings.strategy == "fsdp" else self.device,
            HALF_TYPES.get(settings.precision, torch.float32),
        )
        size = ModelSize(**spec.architecture["size"])
        self._needs = footprint(size, settings, spec.architecture, dist.get_world_size())
        self._memory = _memory_of(self.device)
        room = max(_USABLE_SHARE * self._memory - self._needs.fixed, 0)
        # A language model's passes can be as small as one row. A classifier's is a whole batch.
        rows = settings.batch_size if spec.architecture["num_classes"] else 1
        longest = self.dataset.features["longest"]
        fits = rows * longest * self._needs.kept <= room
        asked = settings.activation_checkpointing
        self._recomputes = not fits if asked is None else asked
        fitting = room / (self._needs.recomputed if self._recomputes else self._needs.kept)
        self._pass_tokens = max(longest, min(int(fitting), USUAL_PASS_TOKENS[self.device.type]))

    def new_model(self) -> nn.Module:
        if self.device.type == "cuda" and self._needs.fixed > self._memory:
            raise SystemExit(
                f"The weights and the optimizer need {self._needs.fixed / 1e9:.1f} GB, and this "
                f"GPU has {self._memory / 1e9:.1f} GB. Use train.lora with train.quantize: 4bit, "
                "or train.strategy: fsdp on more GPUs."
            )
        champion, has_adapter = self._warm_start(), self.spec.architecture["lora"]
        if has_adapter:
            model = self._loader.to_train(self._base, adapter=champion)
        else:
            model = self._loader.to_train(champion or self._base)
        trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        whole = self.spec.architecture["size"]["parameters"]
        self.note(f"Training {trained:,} weights" + (f", beside {whole:,}" if has_adapter else ""))
        if self._recomputes:
            model.network.activation_checkpointing_enable({"use_reentrant": False})
            self.note("Activations are computed again in the backward pass, to save memory")
        return model

    def feeder(self, model: nn.Module, split: Split, tokenises: bool = False) -> TextFeeder:
        assert isinstance(model, TextModel)
        if isinstance(model, LanguageModel) and not model.pass_tokens:
            model.pass_tokens = self._pass_tokens
            if self.spec.settings.packing and not model.start_packing() and split == "train":
                self.note("Rows are not packed, since in this model they would see each other")
        start, stop = self.spec.bounds[split][dist.get_rank() :][:2]
        samples = Samples(self.dataset, split, start, stop, Path(self.spec.shard_dir))
        feeder = TextFeeder(samples, model, self.spec.settings.batch_size, tokenises)
        if split == "train" and asks_for_graphs(self.spec.settings, self.device):
            assert isinstance(model, LanguageModel)
            if reason := model.why_no_flash_attention(self.dataset.features["longest"]):
                feeder.why_no_graphs = f"FlashAttention is not used ({reason})"
            elif self._recomputes:
                feeder.why_no_graphs = "activations are computed again"
        return feeder

    def describe(self, feeder: Any, row: int) -> dict[str, Any]:
        return {"sample": feeder.rows(feeder.ids[row : row + 1])[0]["text"][:_SHOWN_CHARACTERS]}

    def save(self, model: nn.Module, tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
        assert isinstance(model, TextModel)
        if dist.get_rank():
            deque(tensors, maxlen=0)
            return
        save_model(model, tensors, folder, self.spec.base_name)
        if model.has_adapter and self.spec.base_name.startswith("/"):
            add_base(self._base, folder)

    def champion(self, description: ModelDescription, folder: Path) -> nn.Module:
        def find_base(name: str) -> Path:
            if not self.spec.champions_base:
                raise Unfit(f"its base, {name}, could not be fetched")
            return Path(self.spec.champions_base)

        loader = Loader.of(description, self._loader.device, self._loader.frozen_type)
        if loader.device is None and loader.architecture["quantize"]:
            raise Unfit("it is quantized, and fsdp cannot divide such a model")
        return loader.trained(folder, find_base)

    def champions_feeder(self, model: nn.Module, description: ModelDescription) -> TextFeeder:
        feeder = self.feeder(model, "test", tokenises=True)
        # Ahead of scoring, in which a rank that failed alone would leave the others waiting.
        try:
            deque(feeder.fetch((np.array([each]), "") for each in feeder.ids), maxlen=0)
        except NoTemplate:
            raise Unfit("it has no chat template") from None
        except BadRow as problem:
            raise Unfit(f"it cannot take one of the held-out rows: {problem}") from None
        return feeder

    def untuned(self) -> nn.Module | None:
        if self.spec.architecture["num_classes"]:
            return None
        free_unused()
        return self._loader.untuned(self._base)

    def write(self, model: nn.Module, feeder: Any, only_shown: bool = False) -> Written:
        if not isinstance(model, LanguageModel):
            return Written()
        return write_answers(model, feeder, self.journal, only_shown)

    def _warm_start(self) -> Path | None:
        """Return the champion's folder, if training is to start from it and can."""
        spec = self.spec
        if not (spec.champion_dir and spec.starts_from_champion):
            return None
        description = ModelDescription.load(folder := Path(spec.champion_dir))
        theirs, own = description.architecture or {}, spec.architecture
        differences = {
            "train.task": description.task != spec.settings.task,
            "model.name, or revision of it": theirs.get("name") != own["name"],
            "train.lora": theirs.get("lora") != own["lora"],
            "set of classes": description.classes != self.dataset.classes,
        }
        if different := [name for name, differs in differences.items() if differs]:
            self.note(f"No warm start: the champion has another {different[0]}")
            return None
        if not spec.restored_ranks:
            self.note(f"Started from the champion's weights, of the run {description.run_id}")
        return folder


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    # Other ranks, and other programs, share the host's.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
