"""Fine-tuning with FlashAttention and CUDA graphs, beside plain steps in 32 bits."""

import pytest
import torch

pytest.importorskip("peft")

from support.language import LORA, TextBench, learnt, tickets, tiny_model

pytestmark = pytest.mark.gpu

REPLAYED = "Steps are replayed as CUDA graphs"
SIZES = {"hidden_size": 64, "initializer_range": 0.05}
# With SGD, an error in the gradients shows in the weights in proportion.
SETTINGS = {"device": "cuda", "lr": 0.02, "epochs": 2, "precision": "bf16", "cuda_graphs": True}


def bench_of(folder, kind="llama", rows=75, sizes=None, **options):
    base = tiny_model(folder / "base", kind, **SIZES | (sizes or {}))
    return TextBench(folder, base, tickets(rows), tickets(1), **options)


def change_in(outcome, start):
    # PEFT rounds an adapter's random half to the base's type, so that does not start alike.
    weights, names = learnt(outcome), (name for name in sorted(start) if "lora_A" not in name)
    return torch.cat([(weights[name] - start[name]).flatten() for name in names])


@pytest.mark.parametrize(
    ("kind", "lora", "ranks", "settings"),
    [
        ("llama", LORA, 1, {}),
        ("llama", LORA, 1, {"cuda_graphs": False}),
        ("llama", LORA, 1, {"precision": "fp16", "clip_norm": 1}),
        ("llama", LORA, 2, {"batch_size": 3, "accumulate": 2}),
        ("llama", None, 1, {}),
        ("gpt2", LORA, 1, {}),
    ],
)
def test_it_learns_what_plain_steps_do(tmp_path, kind, lora, ranks, settings):
    bench, options = bench_of(tmp_path, kind, lora=lora), SETTINGS | settings
    start = learnt(bench.train(1, lr=0, max_steps=1))
    fast = bench.train(ranks, **options)
    plain = bench.train(ranks, **options | {"precision": "fp32", "cuda_graphs": False})
    assert (REPLAYED in fast.notes) == options["cuda_graphs"] and "eagerly" not in fast.notes
    found, expected = change_in(fast, start), change_in(plain, start)
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_a_batch_of_several_passes_is_replayed(tmp_path):
    bench, options = bench_of(tmp_path, rows=1000), SETTINGS | {"batch_size": 300}
    start = learnt(bench.train(1, lr=0, max_steps=1))
    fast, eager = (bench.train(1, **options | {"cuda_graphs": on}) for on in (True, False))
    assert REPLAYED in fast.notes and "eagerly" not in fast.notes
    found, expected = change_in(fast, start), change_in(eager, start)
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_a_resume_among_replayed_steps_draws_the_same_dropout(tmp_path):
    bench = bench_of(tmp_path, lora=LORA | {"dropout": 0.3})
    whole = bench.train(1, checkpoint_steps=7, **SETTINGS)
    resumed = bench.train(1, restore=whole.save(7), **SETTINGS)
    assert REPLAYED in resumed.notes
    torch.testing.assert_close(learnt(resumed), learnt(whole), rtol=0, atol=1e-3)


def test_a_base_of_4_bits_is_replayed(tmp_path):
    outcome = bench_of(tmp_path, sizes={"intermediate_size": 128}, quantize="4bit").train(
        1, **SETTINGS
    )
    assert REPLAYED in outcome.notes and "eagerly" not in outcome.notes
    assert outcome.report["loss_sum"] < outcome.report["base"]["loss_sum"]


@pytest.mark.parametrize(
    ("kind", "sizes", "settings", "reason"),
    [
        ("mistral", {}, {}, "longer than the model's window"),
        ("mamba", {}, {}, "not packed"),
        ("llama", {"hidden_size": 48}, {}, "multiple of 8"),
        ("llama", {}, {"precision": "fp32"}, "fp32"),
        ("llama", {}, {"activation_checkpointing": True}, "computed again"),
    ],
)
def test_what_cannot_be_replayed_learns_in_eager_steps(tmp_path, kind, sizes, settings, reason):
    outcome = bench_of(tmp_path, kind, 24, sizes).train(1, **SETTINGS | settings)
    (said,) = (line for line in outcome.notes.splitlines() if "graphs" in line)
    assert said.startswith("Steps run eagerly") and reason in said
    assert outcome.report["loss_sum"] < outcome.report["base"]["loss_sum"]
