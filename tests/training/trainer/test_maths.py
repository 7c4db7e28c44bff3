import copy

import numpy as np
import pytest
import torch
from torch import nn

from gpuflow.training.formats.shards import even_bounds
from gpuflow.training.formats.spec import Settings
from gpuflow.training.trainer.models import build_model
from gpuflow.training.trainer.optimizers import Optimizer
from gpuflow.training.trainer.order import EpochPlan, Position
from gpuflow.training.trainer.samples import Samples
from support.ranks import (
    DEFAULTS,
    Bench,
    compare_ddp_kinds,
    compare_sums,
    outlive_a_peer,
    run_ranks,
)

pytestmark = pytest.mark.slow

PLAIN_SGD = {"name": "sgd", "momentum": 0}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"))


def assert_close(weights, expected):
    torch.testing.assert_close(weights, dict(expected), rtol=0, atol=1e-5)


def batches_by_step(bench, ranks, batch=16):
    """Each step's batch on each rank, normalised here and not by the trainer."""
    count, features = bench.dataset.samples("train"), bench.dataset.features
    samples = Samples(bench.dataset, "train", 0, count, bench.shards)
    plans = [EpochPlan(Position(), even_bounds(count, ranks), r, 0, batch, 1) for r in range(ranks)]
    for steps in zip(*plans, strict=True):
        arrays = (samples.arrays(step.batches[0]) for step in steps)
        mean, std = features["mean"][0], features["std"][0]
        yield [((torch.tensor(x).float() - mean) / std, torch.tensor(y)) for x, y in arrays]


def plain_model(bench, name="mlp", **sgd):
    torch.manual_seed(0)
    model = build_model(bench.architecture(name), bench.folder)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, **sgd)


def plain_step(model, optimizer, x, y, clip=None):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()


def one_process_on_joined_batches(bench, ranks, clip=None):
    model, optimizer = plain_model(bench, momentum=0.9)
    for batches in batches_by_step(bench, ranks):
        plain_step(model, optimizer, *map(torch.cat, zip(*batches, strict=True)), clip)
    return model.state_dict()


def test_the_mlp_is_784_500_100_10(bench):
    layers = [each for each in plain_model(bench)[0] if isinstance(each, nn.Linear)]
    assert [tuple(each.weight.shape) for each in layers] == [(500, 784), (100, 500), (10, 100)]


def test_ddp_on_two_ranks_matches_one_process_on_the_joined_batch(bench):
    outcome = bench.train(2)
    assert outcome.events("progress")[-1]["step"] == 20
    assert_close(outcome.weights, one_process_on_joined_batches(bench, 2))


def test_averaging_every_step_with_plain_sgd_matches_ddp(bench):
    averaged = bench.train(2, strategy="average", sync_every=1, optimizer=PLAIN_SGD)
    assert_close(averaged.weights, bench.train(2, optimizer=PLAIN_SGD).weights)


def test_averaging_is_the_mean_of_replicas_that_train_apart_buffers_included(bench):
    (bench.folder / "code").mkdir(exist_ok=True)
    (bench.folder / "code" / "net.py").write_text(
        "from torch.nn import *\n"
        "def build(): return Sequential(Flatten(), Linear(784, 10), BatchNorm1d(10))\n"
    )
    torch.manual_seed(0)
    replicas = [nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.BatchNorm1d(10)) for _ in "ab"]
    replicas[1].load_state_dict(replicas[0].state_dict())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in replicas]
    for step, batches in enumerate(batches_by_step(bench, 2), start=1):
        for replica, optimizer, batch in zip(replicas, optimizers, batches, strict=True):
            plain_step(replica, optimizer, *batch)
        if step % 6 == 0 or step == 20:
            first, second = (each.state_dict() for each in replicas)
            mean = {name: (first[name] + second[name]) / 2 for name in first}
            for replica in replicas:
                replica.load_state_dict(mean)
    outcome = bench.train(2, "net.py:build", strategy="average", sync_every=6)
    torch.testing.assert_close(
        outcome.weights, dict(replicas[0].state_dict()), rtol=1e-5, atol=1e-5
    )


def test_diloco_is_an_outer_nesterov_step_on_the_mean_change(bench):
    (agreed, _), *replicas = (plain_model(bench, momentum=0.9) for _ in range(3))
    outer = torch.optim.SGD(agreed.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    for step, batches in enumerate(batches_by_step(bench, 2), start=1):
        for replica, batch in zip(replicas, batches, strict=True):
            plain_step(*replica, *batch)
        if step % 8 == 0 or step == 20:
            models = agreed, *(model for model, _ in replicas)
            for own, first, second in zip(*(each.parameters() for each in models), strict=True):
                own.grad = (own - (first + second) / 2).detach()
            outer.step()
            for model in models[1:]:
                model.load_state_dict(agreed.state_dict())
    assert_close(bench.train(2, strategy="diloco", sync_every=8).weights, agreed.state_dict())


def test_ddp_with_channels_last_matches_plain_torch(tmp_path):
    bench = Bench(tmp_path, train=64, shape=(8, 8))
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "net.py").write_text(
        "import torch\nfrom torch.nn import *\n"
        "def build(): return Sequential(Conv2d(1, 3, 3), Conv2d(3, 10, 6), Flatten())\n"
        "def fast(): return build().to(memory_format=torch.channels_last)\n"
    )
    assert_close(bench.train(2, "net.py:fast").weights, bench.train(2, "net.py:build").weights)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"momentum": 0.5, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_optimizers_are_torchs_and_skip_what_has_no_gradient(kind, options, dtype):
    ours = nn.Linear(4, 3, dtype=dtype)
    torchs = copy.deepcopy(ours)
    settings = Settings(**DEFAULTS | {"optimizer": {"name": kind.lower(), **options}})
    reference = getattr(torch.optim, kind)(torchs.parameters(), lr=settings.lr, **options)
    for model, optimizer in ((ours, Optimizer(ours, settings)), (torchs, reference)):
        for step in range(4):
            model.zero_grad()
            (model.weight + (model.bias[0] if step % 2 else 1)).abs().square().sum().backward()
            optimizer.step()
    assert_close(ours.state_dict(), torchs.state_dict())


def test_accumulation_and_clipping_match_one_large_clipped_batch(bench):
    outcome = bench.train(2, batch_size=4, accumulate=4, clip_norm=0.5)
    assert_close(outcome.weights, one_process_on_joined_batches(bench, 2, clip=0.5))


def test_a_rank_that_runs_out_of_batches_neither_hangs_nor_skews_the_mean(tmp_path):
    bench = Bench(tmp_path, train=97, test=31)
    outcome = bench.train(3)
    assert_close(outcome.weights, one_process_on_joined_batches(bench, 3))
    assert outcome.confusion.sum(axis=1).tolist() == np.bincount(np.arange(31) % 10).tolist()


@pytest.mark.parametrize("strategy", ["ddp", "average"])
def test_ranks_with_no_data_take_part_and_each_sample_is_scored_once(tmp_path, strategy):
    bench = Bench(tmp_path, train=2, test=2, shape=(8, 8))
    outcome = bench.train(3, "cnn", strategy=strategy, epochs=2)
    assert outcome.codes == [0, 0, 0]
    assert outcome.confusion.sum(axis=1).tolist() == [1, 1]


@pytest.mark.parametrize("apart", [False, True])
def test_sums_are_gloos_whether_or_not_all_ranks_share_memory(apart):
    assert run_ranks(3, compare_sums, apart) == [0, 0, 0]


def test_a_rank_does_not_wait_in_shared_memory_for_one_that_has_ended():
    assert run_ranks(2, outlive_a_peer) == [0, 7]


def test_the_ddp_that_gpus_use_gives_the_gradients_of_the_cpus():
    assert run_ranks(2, compare_ddp_kinds) == [0, 0]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns_and_differs_from_full(tmp_path, precision):
    bench = Bench(tmp_path, shape=(4, 4))
    mixed, full = bench.train(1, precision=precision), bench.train(1)
    assert mixed.confusion.trace() >= 90
    assert not torch.equal(mixed.weights["1.weight"], full.weights["1.weight"])


def test_an_fp16_overflow_in_the_first_step_leaves_the_momentum_clean():
    model = nn.Linear(50, 50)
    optimizer = Optimizer(model, Settings(**DEFAULTS | {"precision": "fp16"}))
    model(torch.full((50,), torch.inf)).sum().backward()
    optimizer.step()
    assert not any(momentum.any() for (momentum,) in optimizer.state)


@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize("is_dense", [True, False])
def test_loss_scaling_does_what_torchs_grad_scaler_does(monkeypatch, clip_norm, is_dense):
    monkeypatch.setattr("gpuflow.training.trainer.optimizers._GROWTH_STEPS", 3)
    start = torch.randn(4, 8)
    ours, theirs = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    ours.weight.data = start.clone()[:, ::2] if not is_dense else start[:, ::2].clone().contiguous()
    theirs.weight.data = start[:, ::2].contiguous()
    changes = {"precision": "fp16", "clip_norm": clip_norm, "lr": 0.1}
    changes["optimizer"] = {"name": "sgd", "momentum": 0.9}
    optimizer = Optimizer(ours, Settings(**DEFAULTS | changes))
    reference = torch.optim.SGD(theirs.parameters(), 0.1, 0.9)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    for step in range(10):
        x = torch.randn(5, 4) * (torch.inf if step in (2, 7) else 1)
        ours.zero_grad()
        (ours(x).square().mean() * optimizer.loss_scale.value).backward()
        optimizer.step()
        reference.zero_grad()
        scaler.scale(theirs(x).square().mean()).backward()
        scaler.unscale_(reference)
        nn.utils.clip_grad_norm_(theirs.parameters(), clip_norm or 1e9)
        scaler.step(reference)
        scaler.update()
        assert optimizer.loss_scale.dump().items() <= scaler.state_dict().items()
    torch.testing.assert_close(ours.weight, theirs.weight, atol=1e-4, rtol=1e-4)


def test_a_users_model_may_have_lazy_layers(tmp_path):
    bench = Bench(tmp_path, shape=(4, 4))
    (tmp_path / "code").mkdir()
    source = "from torch.nn import *\ndef build(): return Sequential(Flatten(), LazyLinear(10))"
    (tmp_path / "code" / "net.py").write_text(source)
    assert bench.train(2, "net.py:build").weights["1.weight"].shape == (10, 16)


def test_a_loss_that_is_not_finite_stops_training_and_is_never_saved(bench):
    outcome = bench.train(1, lr=1e30, checkpoint_steps=5)
    assert outcome.codes == [1]
    assert not outcome.events("saved")


def test_on_the_cpu_auto_is_fp32(tmp_path):
    bench = Bench(tmp_path, shape=(4, 4))
    auto, unnamed = bench.train(1, precision="auto"), bench.train(1)
    assert (auto.notes, unnamed.notes) == ("train.precision is auto, which here is fp32", "")
    torch.testing.assert_close(auto.weights, unnamed.weights, rtol=0, atol=0)
