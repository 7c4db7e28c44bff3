"""Builds tiny models of transformers, and trains them with no controller."""

import json
import runpy
import shutil
from dataclasses import asdict
from functools import cache
from pathlib import Path
from random import Random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from gpuflow.training.formats.memory import ModelSize
from gpuflow.training.formats.shards import SPLITS, Dataset
from gpuflow.training.formats.text_shards import TextShardWriter
from gpuflow.training.formats.tokens import Encoder, load_tokenizer
from gpuflow.training.trainer.text.loading import Loader
from gpuflow.training.trainer.weights import read_weights
from support.ranks import Bench

CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LORA = {"rank": 4, "alpha": 8, "dropout": 0, "targets": None}
_ticket = runpy.run_path(Path(__file__).parents[2] / "examples/chat/write_tickets.py")["ticket"]
_SMALL = {"num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 4}
_DECODER = _SMALL | {
    "intermediate_size": 96,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}
_CONFIGS = {
    "llama": _DECODER,
    "gpt2": _SMALL | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    # Each token sees only the few before it.
    "mistral": _DECODER | {"sliding_window": 5},
    # Its logits are capped after the output layer.
    "gemma2": _DECODER | {"head_dim": 12, "sliding_window": 5, "final_logit_softcapping": 2.0},
    # It is recurrent.
    "mamba": {"num_hidden_layers": 2, "hidden_size": 48, "state_size": 4},
    "distilbert": _SMALL | {"hidden_dim": 96, "initializer_range": 0.02},
}


def tickets(count, seed=0):
    dice = Random(seed)
    return [_ticket(dice) for _ in range(count)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@cache
def _byte_pairs(size):
    pairs = Tokenizer(models.BPE())
    pairs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pairs.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    texts = [f"{t['role']}\n{t['content']}" for row in tickets(200) for t in row["messages"]]
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    pairs.train_from_iterator(texts, trainer)
    return pairs.to_str()


def tiny_tokenizer(template=CHATML, special=("<|im_start|>", "<|im_end|>"), size=480, **named):
    """It puts its start token before a plain text, and ends a document otherwise than a turn."""
    named = {"bos_token": "<s>", "eos_token": "</s>", **named}
    pairs = Tokenizer.from_str(_byte_pairs(size))
    pairs.add_special_tokens([*named.values(), *special])
    start = named["bos_token"], pairs.token_to_id(named["bos_token"])
    pairs.post_processor = processors.TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
    return transformers.TokenizersBackend(tokenizer_object=pairs, chat_template=template, **named)


def tiny_model(folder, kind="llama", tokenizer=None, dtype=torch.float32, **sizes):
    tokenizer = tokenizer or tiny_tokenizer()
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    # With the usual, smaller weights, an adapter could not move the logits far enough.
    fields = {"max_position_embeddings": 256, "initializer_range": 0.2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), **ends | fields | _CONFIGS[kind] | sizes
    )
    torch.manual_seed(0)
    family = transformers.AutoModel if kind == "distilbert" else transformers.AutoModelForCausalLM
    transformers.logging.disable_progress_bar()
    family.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder, lora=None, packs=True, pass_tokens=150, frozen_type=torch.float32):
    architecture = {"args": {}, "num_classes": 0, "lora": lora, "quantize": None}
    model = Loader(architecture, [], 256, torch.device("cpu"), frozen_type).to_train(folder)
    model.pass_tokens = pass_tokens
    if packs:
        model.start_packing()
    return model.train()


class TextBench(Bench):
    task = "sft"

    def __init__(self, folder, base, train, test, validation=(), lora=LORA, quantize=None):
        self.folder, self.shards, self.base = folder, folder / "shards", base
        self.shards.mkdir(parents=True)
        self.lora, self.quantize = lora, quantize
        self.preprocessing = {"kind": "text", "max_length": 2048, "column": None, "generates": True}
        self.encoder, shards, longest = Encoder(load_tokenizer(base), 2048), {}, 0
        for split, rows in zip(SPLITS, (train, test, validation), strict=True):
            writer = TextShardWriter(folder, split == "test", "int32")
            for row in rows:
                writer.add(row, encoded := self.encoder.encode(row), encoded.trained)
                longest = max(longest, len(encoded.tokens))
            written = list(writer.finish({"classes": []}))
            writer.close()
            shards[split] = [shard for shard, _ in written]
            for shard, path in written:
                shutil.move(path, self.shards / shard.name)
        self.dataset = Dataset("text", "rows", "1", [], [], [], {"longest": longest})
        self.dataset = self.dataset.with_shards(shards)

    def architecture(self, model):
        parameters = sum(each.stat().st_size for each in self.base.glob("*.safetensors")) // 4
        size = asdict(ModelSize.of(transformers.AutoConfig.from_pretrained(self.base), parameters))
        tuning = {"lora": self.lora, "quantize": self.quantize}
        return {"name": "hf:./base@1", "args": {}, "num_classes": 0, "size": size, **tuning}

    def train(self, ranks, spec=None, **settings):
        own = {"pretrained": str(self.base), "base_name": str(self.base), **(spec or {})}
        return super().train(ranks, spec=own, **{"cuda_graphs": False, "batch_size": 8} | settings)


def learnt(outcome):
    """The adapter's weights, or else the model's."""
    assert not any(outcome.codes)
    files = (outcome.attempt / "output").glob("*.safetensors")
    return {name: each for file in files for name, each in read_weights(file).items()}
