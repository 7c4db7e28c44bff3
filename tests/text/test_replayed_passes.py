"""What a CPU can show of train.cuda_graphs. Real graphs are in tests/training/trainer."""

import pytest
import torch

from gpuflow.training.trainer.text import loss
from gpuflow.training.trainer.text.packing import Buckets
from support import ranks
from support.language import LORA, TextBench, learnt, load, tickets, tiny_model
from support.replay import flash_attention, main_with_stand_ins


def packing(folder, kind="llama"):
    base = tiny_model(folder, kind, hidden_size=64)
    return load(base, LORA, pass_tokens=1000, frozen_type=torch.bfloat16)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_padded_pass_reads_no_value_on_the_host(tmp_path, monkeypatch, kind):
    # A tensor on the meta device has no values, and goes through torch's own operator.
    model = packing(tmp_path, kind).to("meta")
    monkeypatch.setitem(loss._CHUNK, "meta", 1 << 20)
    (exact,) = model.passes([model.encode(row) for row in tickets(3)])
    model(Buckets().fill(exact).with_offsets())[0, 0].backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)


def test_flash_attention_is_taken_only_if_it_runs_and_changes_nothing(tmp_path, monkeypatch):
    model = packing(tmp_path)
    assert "'CPU' backend" in model.why_no_flash_attention(100)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_attention)
    assert model.why_no_flash_attention(100) is None
    assert model.training and all(each.grad is None for each in model.parameters())
    assert "window" in packing(tmp_path / "windowed", "mistral").why_no_flash_attention(100)

    def across_rows(*tensors, cum_seq_q, **options):
        return flash_attention(*tensors, cum_seq_q=cum_seq_q[[0, -1]], **options)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", across_rows)
    assert model.why_no_flash_attention(100) == "it changes the model's outputs"


@pytest.mark.slow
def test_padded_passes_learn_what_exact_ones_do(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "main", main_with_stand_ins)
    base = tiny_model(tmp_path / "base", initializer_range=0.05)
    # Steps have several passes, and the last leaves one rank with no rows.
    bench = TextBench(tmp_path, base, tickets(49), tickets(1))
    options = {"precision": "bf16", "lr": 0.02, "batch_size": 3, "accumulate": 2}
    replayed, eager = (bench.train(2, cuda_graphs=on, **options) for on in (True, False))
    assert "eagerly" not in replayed.notes and 3 <= replayed.notes.count("Captured") <= 6
    # That half of an adapter starts at zero.
    found, expected = (
        torch.cat([value.flatten() for name, value in learnt(each).items() if "lora_B" in name])
        for each in (replayed, eager)
    )
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
def test_batches_of_arrays_get_a_graph_for_each_shape(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "main", main_with_stand_ins)
    bench = ranks.Bench(tmp_path, train=70)
    replayed, eager = (bench.train(1, cuda_graphs=on, epochs=5) for on in (True, False))
    assert replayed.notes == "Captured\nCaptured"
    torch.testing.assert_close(replayed.weights, eager.weights, rtol=0, atol=0)
