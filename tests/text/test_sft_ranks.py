"""Fine-tuning on real ranks: accumulation, the strategies, resuming, and the model folder."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from gpuflow.training.formats.tokens import TRAINED
from gpuflow.training.trainer.text import saving
from gpuflow.training.trainer.text.loading import Loader
from support import ranks
from support.language import LORA, TextBench, learnt, tickets, tiny_model
from support.watched_ranks import counting_what_is_sent, watching_memory

pytestmark = pytest.mark.slow

# Answers of very different lengths, with which a mean of means is far from the mean.
ROWS = [
    {"prompt": row["messages"][0]["content"], "completion": "team " * (1 + at % 5 * 4)}
    for at, row in enumerate(tickets(32))
]
HELD_OUT = tickets(3, seed=1)
SGD = {"optimizer": {"name": "sgd", "momentum": 0}, "lr": 0.1}


@pytest.fixture
def bench(tmp_path, base):
    return TextBench(tmp_path, base, ROWS, HELD_OUT)


def mean_loss(network, encoder, rows):
    total, tokens = 0, 0
    for ids, marks in map(encoder.encode, rows):
        inputs = torch.tensor(ids).long()[None]
        labels = inputs.masked_fill(torch.tensor(marks & TRAINED) == 0, -100)
        count = (labels != -100).sum()
        total, tokens = (
            total + network(input_ids=inputs, labels=labels).loss * count,
            tokens + count,
        )
    return total / tokens


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"batch_size": 32}),
        (1, {"batch_size": 1, "accumulate": 32}),
        (2, {"batch_size": 16}),
        (2, {"batch_size": 1, "accumulate": 16, "packing": False}),
        pytest.param(
            3, {"batch_size": 4, "accumulate": 3, "strategy": "fsdp"}, marks=pytest.mark.models
        ),
    ],
)
def test_a_step_is_that_of_the_mean_over_all_tokens_however_the_rows_are_divided(
    tmp_path, base, ranks, settings
):
    bench = TextBench(tmp_path, base, ROWS, HELD_OUT[:2], lora=None)
    outcome = bench.train(ranks, **SGD, **settings)
    network = AutoModelForCausalLM.from_pretrained(base)
    untuned = mean_loss(network, bench.encoder, HELD_OUT[:2]).item()
    mean_loss(network, bench.encoder, ROWS).backward()
    expected = {name: each - 0.1 * each.grad for name, each in network.named_parameters()}
    torch.testing.assert_close(learnt(outcome), expected)

    stored = AutoModelForCausalLM.from_pretrained(outcome.attempt / "output")
    loss, report = mean_loss(stored, bench.encoder, HELD_OUT[:2]).item(), outcome.report
    assert outcome.metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert report["base"]["loss_sum"] / report["base"]["tokens"] == pytest.approx(untuned, rel=1e-5)
    tokens = sum(len(bench.encoder.encode(row).tokens) for row in ROWS)
    assert report["tokens_per_second"] / report["samples_per_second"] == pytest.approx(tokens / 32)


@pytest.mark.models
def test_an_adapter_resumes_to_the_same_bits_and_on_other_ranks_and_loads_with_peft(bench):
    settings = {"optimizer": {"name": "adamw"}, "lr": 0.01, "epochs": 2}
    whole = bench.train(2, **settings)
    first = bench.train(2, max_steps=3, **settings).save(3)
    state = torch.load(first / "rank-0.pt")["model"]
    assert state and all(".lora_" in name for name in state)
    resumed = bench.train(2, restore=first, **settings)
    torch.testing.assert_close(learnt(resumed), learnt(whole), atol=0, rtol=0)
    alone = bench.train(1, restore=first, batch_size=16, **settings)
    torch.testing.assert_close(learnt(alone), learnt(whole), atol=1e-4, rtol=1e-3)
    assert alone.examples["written"] == whole.examples["written"]

    stored = AutoPeftModelForCausalLM.from_pretrained(whole.attempt / "output")
    loss = mean_loss(stored, bench.encoder, HELD_OUT).item()
    assert whole.metrics["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("strategy", ["average", pytest.param("diloco", marks=pytest.mark.models)])
def test_only_the_adapter_crosses_the_link(bench, monkeypatch, strategy):
    monkeypatch.setattr(ranks, "main", counting_what_is_sent)
    outcome = bench.train(2, strategy=strategy, sync_every=4, batch_size=2, **SGD)
    adapter = sum(each.nbytes for each in learnt(outcome).values())
    sent = json.loads((outcome.attempt / "sent.json").read_text())
    # Once at the start, and twice in the eight steps.
    assert [size for size in sent if size > 100] == [adapter] * 3


@pytest.mark.models
def test_with_fsdp_no_rank_ever_holds_the_whole_model(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 24, "hidden_size": 256, "intermediate_size": 4096}
    base = tiny_model(tmp_path / "base", dtype=torch.bfloat16, initializer_range=0.02, **sizes)
    rows = [{"prompt": "a", "completion": "team"}] * 4
    monkeypatch.setattr(ranks, "main", watching_memory)
    outcome = TextBench(tmp_path, base, rows, rows[:1]).train(4, strategy="fsdp", **SGD)
    assert learnt(outcome)
    peaks = [int(each.read_text()) for each in outcome.attempt.glob("peak-*")]
    # In the 32 bits in which it is used.
    assert len(peaks) == 4 and max(peaks) < 2 * (base / "model.safetensors").stat().st_size


def test_large_weights_are_written_in_parts_that_transformers_loads(tmp_path, monkeypatch):
    architecture = {"args": {}, "num_classes": 0, "lora": None, "quantize": None}
    loader = Loader(architecture, [], 256, torch.device("cpu"), torch.float32)
    model = loader.to_train(tiny_model(tmp_path / "tied", "gpt2"))
    monkeypatch.setattr(saving, "_FILE_BYTES", 100_000)
    saving.save_model(model, iter(model.state_dict().items()), tmp_path / "parts", "")
    assert len(list(tmp_path.glob("parts/*.safetensors"))) > 2
    stored = AutoModelForCausalLM.from_pretrained(tmp_path / "parts")
    torch.testing.assert_close(stored.state_dict(), model.network.state_dict())
    # Its base would stop only at the end of a document.
    assert model.tokenizer.decode(stored.generation_config.eos_token_id) == "</s><|im_end|>"


@pytest.mark.parametrize("lora", [LORA, None])
@pytest.mark.models
def test_fsdp_stops_early_and_resumes_on_other_ranks_as_ddp_does(tmp_path, lora):
    base = tiny_model(tmp_path / "base", intermediate_size=8192, initializer_range=0.05)
    # Training soon makes this answer less likely, so an early epoch is the best.
    other = [ROWS[0] | {"completion": "team order"}]
    bench = TextBench(tmp_path, base, ROWS[:8], ROWS[:1], other, lora=lora)
    settings = SGD | {"lr": 0.5, "epochs": 5, "early_stop": {"metric": "loss", "patience": 9}}
    expected = bench.train(1, **settings)
    assert expected.report["best_epoch"] < 5
    first = bench.train(2, strategy="fsdp", batch_size=4, max_steps=4, **settings).save(4)
    resumed = bench.train(1, strategy="fsdp", restore=first, **settings)
    torch.testing.assert_close(learnt(resumed), learnt(expected), atol=1e-4, rtol=1e-3)
