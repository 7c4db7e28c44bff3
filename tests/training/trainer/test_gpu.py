import json

import pytest
import torch

from gpuflow.training.formats.spec import SPEC
from gpuflow.training.trainer import check
from support.ranks import Bench, Outcome, run_ranks

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "backend": "nccl"}


def test_the_check_names_every_gpu():
    assert len(check.check_gpus()) == torch.cuda.device_count()


@pytest.mark.parametrize("strategy", ["ddp", "average", "diloco"])
def test_two_ranks_that_share_a_gpu_match_the_cpu(tmp_path, strategy):
    bench, settings = Bench(tmp_path), {"strategy": strategy, "sync_every": 4, "lr": 0.01}
    on_gpu, on_cpu = bench.train(2, device="cuda", **settings), bench.train(2, **settings)
    torch.testing.assert_close(on_gpu.weights, on_cpu.weights, rtol=0, atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_over_nccl_learns_and_resumes(tmp_path, precision):
    bench = Bench(tmp_path)
    options = {**ON_GPU, "precision": precision, "lr": 0.01}
    options |= {"strategy": "average", "sync_every": 4, "checkpoint_steps": 15}
    resumed = bench.train(1, "cnn", bench.train(1, "cnn", **options).save(15), **options)
    assert resumed.confusion.trace() >= 95


def test_rows_held_on_the_gpu_and_rows_that_are_prefetched_train_alike(tmp_path):
    bench, options = Bench(tmp_path, train=12_000), {**ON_GPU, "batch_size": 128, "lr": 0.01}
    # With a single epoch, holding them would gain nothing.
    held, prefetched = (bench.train(1, epochs=n, max_steps=90, **options) for n in (2, 1))
    torch.testing.assert_close(held.weights, prefetched.weights, rtol=0, atol=0)


NO_WAITING = """
import torch
from gpuflow.training.trainer.loop import TrainingLoop
from gpuflow.training.trainer.models import cnn

def build(input_shape, num_classes):
    step = TrainingLoop._take_step

    def watched(self, *arguments):
        torch.cuda.set_sync_debug_mode("error" if self._state.tally.step > 10 else "default")
        step(self, *arguments)
        torch.cuda.set_sync_debug_mode("default")

    TrainingLoop._take_step = watched
    return cnn(input_shape, num_classes).to(memory_format=torch.channels_last)
"""


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "fp16", "clip_norm": 1, "strategy": "diloco", "sync_every": 40, "epochs": 3},
        {"precision": "bf16", "optimizer": {"name": "adamw"}, "lr": 0.001, "accumulate": 2},
    ],
)
@pytest.mark.parametrize("graphs", [True, False])
def test_no_step_makes_the_host_wait_for_the_gpu(tmp_path, settings, graphs):
    bench = Bench(tmp_path, train=6000)
    augment = ["crop", "flip", "vflip", "rotate", "color", "erase"]
    model = bench.users_model(NO_WAITING)
    # Equal batches, since each new shape is warmed up and captured.
    options = ON_GPU | settings | {"batch_size": 20, "cuda_graphs": graphs}
    assert bench.train(1, model, augment=augment, **options).codes == [0]


def test_a_compiled_model_learns_and_keeps_its_names(tmp_path):
    bench = Bench(tmp_path)
    compiled = bench.train(1, "cnn", compile=True, precision="bf16", lr=0.01, **ON_GPU)
    assert compiled.confusion.trace() >= 95
    assert "0.weight" in compiled.weights
    assert "replayed as CUDA graphs" in compiled.notes


def test_convolutions_train_under_torchs_ddp_as_on_the_cpu(tmp_path):
    bench = Bench(tmp_path, train=64)
    source = (
        "import torch\nfrom torch.nn import *\n"
        "layers = lambda: (Conv2d(1, 4, 3), Conv2d(4, 4, 1), Conv2d(4, 10, 26), Flatten())\n"
        "def build():\n"
        "    model = Sequential(Sequential(*layers()).to(memory_format=torch.channels_last))\n"
        "    model.ballast = Parameter(torch.zeros(7_000_000))\n"
        "    return model\n"
    )
    model = bench.users_model(source)
    on_gpu, on_cpu = bench.train(2, model, device="cuda"), bench.train(2, model)
    assert "exchanged during the backward pass" in on_gpu.notes
    torch.testing.assert_close(on_gpu.weights, on_cpu.weights, rtol=0, atol=1e-3)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_check_of_all_ranks_passes_over_nccl(tmp_path, compiles):
    (tmp_path / SPEC).write_text(json.dumps(ON_GPU | {"compiles": compiles}))
    outcome = Outcome(tmp_path, run_ranks(1, check.main, tmp_path))
    (measured,) = outcome.events("measured")
    assert len(measured["flops"]) == 1 and measured["flops"][0] > 0
    assert measured["triton"] == ("" if compiles else None)


def test_auto_is_the_best_precision_that_the_gpu_has(tmp_path):
    bench = Bench(tmp_path)
    best = "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"
    auto, named = (bench.train(1, precision=each, **ON_GPU) for each in ("auto", best))
    assert f"which here is {best}" in auto.notes
    torch.testing.assert_close(auto.weights, named.weights, rtol=0, atol=0)
