"""Loads a model with transformers, and gives it an adapter with PEFT."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from ...formats.files import FormatError
from ...formats.hub import fetch_model
from ...formats.model import BASE, ModelDescription
from ...formats.tokens import load_tokenizer
from .models import LanguageModel, TextClassifier, TextModel

# On the CPU, 32 bits are faster than 16. Above so many weights, memory matters more.
_MOST_WIDENED = 2_000_000_000

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# PEFT says this of GPT-2's layers, and then does the right thing.
warnings.filterwarnings("ignore", "fan_in_fan_out is set to False")


@dataclass(frozen=True)
class Loader:
    architecture: dict[str, Any]
    classes: list[str]
    max_length: int
    # None leaves the weights mapped from their files, to be sharded a block at a time.
    device: torch.device | None
    # The type of the weights that are not trained.
    frozen_type: torch.dtype

    @classmethod
    def of(
        cls, description: ModelDescription, device: torch.device | None, frozen_type: torch.dtype
    ) -> Loader:
        assert description.architecture is not None and description.preprocessing is not None
        max_length = description.preprocessing["max_length"]
        return cls(description.architecture, description.classes, max_length, device, frozen_type)

    @classmethod
    def for_use(cls, description: ModelDescription, device: str = "cpu") -> Loader:
        """Return the loader for predicting and exporting."""
        is_large = (description.architecture or {})["size"]["parameters"] > _MOST_WIDENED
        dtype = torch.bfloat16 if is_large else torch.float32
        return cls.of(description, torch.device(device), dtype)

    def to_train(self, folder: Path, adapter: Path | None = None) -> TextModel:
        """Load a model with trainable weights: all, a new adapter's, or those of `adapter`."""
        if not (lora := self.architecture["lora"]):
            return self._wrapped(self._network(folder, torch.float32)[0], None, folder)
        from peft import LoraConfig, PeftModel, get_peft_model

        network, new_layers = self._network(folder, self.frozen_type)
        if adapter:
            adapted: Any = PeftModel.from_pretrained(network, adapter, is_trainable=True)
            return self._wrapped(network, adapted, folder)
        # PEFT passes over a name that matches nothing, as long as another does.
        layers = [f".{name}" for name, _ in network.named_modules()]
        for target in lora["targets"] or ():
            if not any(name.endswith(f".{target}") for name in layers):
                raise SystemExit(f"train.lora.targets: the model has no layer {target}")
        config = LoraConfig(
            task_type="SEQ_CLS" if self.architecture["num_classes"] else "CAUSAL_LM",
            r=lora["rank"],
            lora_alpha=lora["alpha"],
            lora_dropout=lora["dropout"],
            target_modules=lora["targets"] or "all-linear",
            # They start at random, so the adapter is of no use without them.
            modules_to_save=new_layers or None,
        )
        return self._wrapped(network, get_peft_model(network, config), folder)

    def untuned(self, folder: Path) -> TextModel:
        network = self._network(folder, self.frozen_type)[0].requires_grad_(False)
        return self._wrapped(network, None, folder)

    def trained(self, folder: Path, find_base: Callable[[str], Path] = fetch_model) -> TextModel:
        """Load a model folder. `find_base` is asked for an adapter's base that is on the Hub."""
        if not self.architecture["lora"]:
            return self.untuned(folder)
        from peft import PeftModel

        network = self._base_of(folder, find_base)
        return self._wrapped(network, PeftModel.from_pretrained(network, folder), folder)

    def merged(self, folder: Path) -> TextModel:
        """Load a model folder with any adapter added into the weights, for export."""
        if not self.architecture["lora"]:
            return self.untuned(folder)
        from peft import PeftModel

        network = self._base_of(folder, fetch_model)
        if self.architecture["quantize"]:
            # The adapter has learnt beside the rounded weights, and rounding the sum would lose it.
            network = network.dequantize(self.frozen_type)
            network.is_loaded_in_4bit = False
        network = PeftModel.from_pretrained(network, folder).merge_and_unload()
        return self._wrapped(network, None, folder)

    def _base_of(self, folder: Path, find_base: Callable[[str], Path]) -> Any:
        base = folder / BASE if (folder / BASE).is_dir() else find_base(self.architecture["name"])
        return self._network(base, self.frozen_type)[0]

    def _network(self, folder: Path, dtype: torch.dtype) -> tuple[Any, list[str]]:
        """Return the network, and the names of the layers that its files have no weights for."""
        options: dict[str, Any] = {"dtype": "auto", **self.architecture["args"]}
        if self.device:
            options |= {"dtype": dtype, "device_map": {"": self.device}}
        if self.architecture["quantize"]:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=dtype,
                llm_int8_skip_modules=["lm_head", "pre_classifier", "classifier", "score"],
            )
        kind: Any = AutoModelForCausalLM
        if self.architecture["num_classes"]:
            kind, names = AutoModelForSequenceClassification, self.classes or ["value"]
            options |= {
                "id2label": dict(enumerate(names)),
                "label2id": {name: at for at, name in enumerate(names)},
                "problem_type": "single_label_classification" if self.classes else "regression",
                "ignore_mismatched_sizes": True,
            }
        network, found = kind.from_pretrained(
            folder, output_loading_info=True, trust_remote_code=False, **options
        )
        # On some CPUs, bitsandbytes would repack the weights for inference at the first scoring.
        for layer in network.modules():
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        absent = sorted({*found["missing_keys"], *(each[0] for each in found["mismatched_keys"])})
        in_body = [name for name in absent if name.startswith(f"{network.base_model_prefix}.")]
        unexpected = [name for name in in_body if "pooler" not in name]
        if lacking := unexpected if self.architecture["num_classes"] else absent:
            raise FormatError(f"the files of the model have no weights for {lacking[0]}")
        return network, sorted({name.rpartition(".")[0] for name in absent})

    def _wrapped(self, network: Any, adapted: Any, folder: Path) -> TextModel:
        tokenizer = load_tokenizer(folder)
        arguments = network, adapted, tokenizer, self.frozen_type, self.max_length
        if not self.architecture["num_classes"]:
            return LanguageModel(*arguments)
        # A language model may have no padding token, by which its classifier finds a text's end.
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        network.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        return TextClassifier(*arguments)
