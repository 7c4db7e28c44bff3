"""An adapter on a base of 16 or of 4 bits. It needs no controller, so `make test-gpu` runs it."""

import pytest
import torch

pytest.importorskip("peft")

from support.language import TextBench, learnt, tickets, tiny_model

pytestmark = pytest.mark.slow

ROWS = tickets(16)


@pytest.mark.parametrize(
    ("device", "quantize", "precision", "strategy"),
    [
        ("cpu", "4bit", "fp32", "ddp"),
        ("cpu", None, "bf16", "fsdp"),
        pytest.param("cuda", "4bit", "auto", "ddp", marks=pytest.mark.gpu),
        pytest.param("cuda", None, "auto", "ddp", marks=pytest.mark.gpu),
        pytest.param("cuda", None, "fp16", "fsdp", marks=pytest.mark.gpu),
    ],
)
def test_an_adapter_learns_on_a_narrower_base(tmp_path, device, quantize, precision, strategy):
    base = tiny_model(tmp_path / "base", hidden_size=64, intermediate_size=128)
    bench = TextBench(tmp_path, base, ROWS, ROWS[:1], quantize=quantize)
    settings = {"optimizer": {"name": "adamw"}, "lr": 0.02, "epochs": 10, "strategy": strategy}
    outcome = bench.train(1, device=device, precision=precision, **settings)
    assert {each.dtype for each in learnt(outcome).values()} == {torch.float32}
    assert outcome.report["loss_sum"] < 0.6 * outcome.report["base"]["loss_sum"]
