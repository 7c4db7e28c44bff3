import pytest
import torch

from support.ranks import Bench

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "backend": "nccl"}
REPLAYED = "Steps are replayed as CUDA graphs"
# Each epoch ends with a short batch, which has its own graph from the fourth.
SETTINGS = {
    "epochs": 6,
    "lr": 0.01,
    "augment": ["crop", "flip", "erase"],
    "lr_schedule": {"name": "cosine", "warmup_steps": 8},
}
MODEL = """
import random, numpy, torch
from torch import nn

calls = 0

class Net(nn.Sequential):
    def forward(self, x):
        global calls
        {line}
        return super().forward(x)

def build():
    layers = nn.Linear(784, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10)
    model = Net(nn.Flatten(), *layers)
    model.steps, model.seen, model.dice = 0, [], numpy.random.default_rng(0)
    model.register_buffer("level", torch.zeros(()))
    random.seed(0)
    return model
"""


def with_and_without(bench, line="", ranks=1, **settings):
    """The run with graphs, which has to give the very weights of the one without."""
    model, options = bench.users_model(MODEL.format(line=line)), SETTINGS | ON_GPU | settings
    graphed, eager = (bench.train(ranks, model, cuda_graphs=on, **options) for on in (True, False))
    torch.testing.assert_close(graphed.weights, eager.weights, rtol=0, atol=0)
    assert "graphs" not in eager.notes
    return graphed


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, train=250)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "fp16", "clip_norm": 0.5, "augment": ["trivial", "rotate", "color"]},
        {"precision": "bf16", "optimizer": {"name": "adamw"}, "accumulate": 3},
        {"ranks": 2, "backend": "gloo", "precision": "fp16", "accumulate": 2, "clip_norm": 0.5},
        {"ranks": 2, "backend": "gloo", "strategy": "diloco", "sync_every": 5},
    ],
)
def test_graphs_train_as_eager_steps_do(bench, settings):
    assert with_and_without(bench, **settings).notes == REPLAYED


def test_a_resume_among_replayed_steps_is_exact(bench):
    model = bench.users_model(MODEL.format(line=""))
    options = SETTINGS | ON_GPU | {"precision": "fp16", "checkpoint_steps": 37}
    whole = bench.train(1, model, optimizer={"name": "adam"}, **options)
    resumed = bench.train(1, model, whole.save(37), optimizer={"name": "adam"}, **options)
    assert resumed.notes == REPLAYED
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_a_checkpoint_that_ends_during_a_capture_does_not_disturb_it(bench):
    line = "time.sleep(2 * torch.cuda.is_current_stream_capturing())"
    late = "import time; save = torch.save; torch.save = lambda *a: [time.sleep(1), save(*a)]"
    model = bench.users_model(MODEL.format(line=line) + late)
    outcome = bench.train(1, model, max_steps=8, checkpoint_steps=3, **ON_GPU)
    assert (outcome.codes, outcome.notes) == ([0], REPLAYED)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("x = x * 2 if x.mean() > 0 else x", "net.py:10 waits for the GPU"),
        ("x = x * random.random()", "draws random numbers on the CPU"),
        ("x = x * torch.rand(()).item()", "draws random numbers on the CPU"),
        ("x = x * self.dice.random()", "changes model.dice"),
        ("self.steps += 1; x = x / self.steps", "changes model.steps"),
        ("self.seen.append(0); x = x / len(self.seen)", "changes model.seen[2]"),
        ("calls += 1; x = x / calls", "changes gpuflow_users_model.calls"),
        ("self.level = self.level + 1", "changes model._buffers['level']"),
        ("torch.cuda.current_stream().record_event().synchronize()", "the capture failed"),
    ],
)
def test_what_a_replay_would_lose_keeps_the_steps_eager(bench, line, reason):
    notes = with_and_without(bench, line, precision="fp16").notes
    assert notes.startswith("Steps run eagerly") and reason in notes


def test_a_model_that_fills_most_of_the_memory_still_takes_its_short_batches(bench):
    limit = """
total = torch.cuda.mem_get_info()[1]
torch.cuda.set_per_process_memory_fraction(1.5e9 / total)
torch.cuda.mem_get_info = lambda: (1.5e9 - torch.cuda.memory_reserved(), 1.5e9)
"""
    source = MODEL.format(line="room = [x.new_empty(10_000_000) for _ in range(25)]") + limit
    outcome = bench.train(1, bench.users_model(source), **SETTINGS | ON_GPU)
    assert (outcome.codes, outcome.notes) == ([0], REPLAYED)


@pytest.mark.parametrize("name", ["resnet18", "convnext_tiny", "swin_t", "timm:resnet18"])
def test_published_models_are_captured(tmp_path, name):
    bench = Bench(tmp_path, train=128, shape=(3, 32, 32))
    outcome = bench.train(1, name, precision="bf16", lr=0.001, **ON_GPU)
    assert (outcome.codes, outcome.notes) == ([0], REPLAYED)
