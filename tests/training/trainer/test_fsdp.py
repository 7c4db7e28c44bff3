import pytest
import torch
from torch import nn

from gpuflow.training.formats.model import DESCRIPTION, ModelDescription
from gpuflow.training.tasks.classification import Classification
from gpuflow.training.trainer.fsdp import blocks_of
from support.ranks import Bench

pytestmark = pytest.mark.slow

# The second layer is a block of its own, and the last has fewer rows than there are ranks.
MODEL = """
import torch, torch.distributed as dist
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        if hasattr(weight := self[3].weight, "to_local"):
            assert weight.to_local().numel() < 1.1 * weight.numel() / dist.get_world_size()
        return super().forward(x)

def build():
    wide = nn.Linear(64, 1025), nn.Tanh(), nn.Linear(1025, 1025), {extra}
    return Net(nn.Flatten(), *wide, nn.Linear(1025, 10), nn.PReLU())
"""
PLAIN, NOISY = MODEL.format(extra=""), MODEL.format(extra="nn.BatchNorm1d(1025), nn.Dropout(0.1)")
SETTINGS = {"epochs": 2, "lr": 0.01, "checkpoint_steps": 3, "clip_norm": 2}


@pytest.fixture
def bench(tmp_path):
    # On two ranks, one has a batch more than the other, in training and in scoring.
    return Bench(tmp_path, train=161, test=33, shape=(8, 8))


def losses(outcome):
    return {each["step"]: each["loss"] for each in outcome.events("progress")}


@pytest.mark.parametrize(
    "settings",
    [
        {"accumulate": 2},
        pytest.param({"optimizer": {"name": "adamw"}, "lr": 1e-4}, marks=pytest.mark.long),
    ],
)
def test_fsdp_gives_the_losses_and_weights_of_ddp(bench, settings):
    model, options = bench.users_model(PLAIN), SETTINGS | settings | {"checkpoint_steps": 1}
    fsdp, ddp = (bench.train(2, model, strategy=each, **options) for each in ("fsdp", "ddp"))
    assert len(losses(ddp)) >= 6
    assert losses(fsdp) == pytest.approx(losses(ddp), rel=1e-4, abs=1e-6)
    torch.testing.assert_close(fsdp.weights, ddp.weights, rtol=0, atol=1e-5)
    assert (fsdp.confusion == ddp.confusion).all()


def test_a_resume_is_exact_from_each_ranks_own_part(bench):
    model = bench.users_model(NOISY)
    options = SETTINGS | {"strategy": "fsdp", "optimizer": {"name": "adam"}, "lr": 1e-3}
    whole = bench.train(2, model, **options)
    resumed = bench.train(2, model, whole.save(3), **options)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    # Parameters and two moments, in four bytes each, of which a rank writes its half.
    half = 12 * sum(each.numel() for each in whole.weights.values()) / 2
    for saved in whole.events("saved"):
        assert sum(file["size"] for file in saved["files"]) == pytest.approx(half, rel=0.05)


@pytest.mark.long
def test_a_resume_from_two_ranks_on_three_goes_on_as_ddp_does(bench):
    model, weights = bench.users_model(PLAIN), []
    for strategy in ("fsdp", "ddp"):
        first = bench.train(2, model, strategy=strategy, max_steps=3, **SETTINGS)
        weights.append(bench.train(3, model, first.save(3), strategy=strategy, **SETTINGS).weights)
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def test_the_champion_is_divided_too_for_its_scores_and_a_warm_start(bench):
    model, classes = bench.users_model(PLAIN), bench.dataset.classes
    first = bench.train(2, model, strategy="fsdp", **SETTINGS)
    folder = first.attempt / "output"
    known = bench.architecture(model), classes, bench.preprocessing
    (folder / DESCRIPTION).write_bytes(ModelDescription("first", {}, None, *known).dump())
    spec = {"champion_dir": str(folder), "scores_champion": True, "starts_from_champion": True}
    second = bench.train(2, model, spec=spec, strategy="fsdp", max_steps=1, lr=1e-12)
    torch.testing.assert_close(second.weights, first.weights, rtol=0, atol=1e-8)
    assert Classification().class_scores(
        second.report["champion"]
    ) == Classification().class_scores(first.report)


def test_blocks_are_large_layers_that_are_called_and_share_no_weight():
    def large():
        return nn.Linear(1024, 1024, device="meta")

    model, tied = nn.Module(), nn.Sequential(large(), large())
    tied[1].weight = tied[0].weight
    inner = nn.ModuleList([large(), nn.Linear(8, 8)])
    model.layers, model.read_by_parent = nn.ModuleList([inner, tied, large()]), large()
    assert blocks_of(model) == [inner[0], tied, model.layers[2]]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_on_a_gpu_it_matches_ddp_and_resumes(bench, precision):
    model = bench.users_model(NOISY)
    options = SETTINGS | {"device": "cuda", "backend": "nccl", "precision": precision}
    whole = bench.train(1, model, strategy="fsdp", **options)
    resumed = bench.train(1, model, whole.save(3), strategy="fsdp", **options)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    ddp = bench.train(1, model, **options)
    torch.testing.assert_close(whole.weights, ddp.weights, rtol=0, atol=2e-3)


@pytest.mark.gpu
def test_two_ranks_that_share_a_gpu_match_the_cpu(bench):
    model, options = bench.users_model(PLAIN), SETTINGS | {"strategy": "fsdp"}
    on_gpu, on_cpu = (
        bench.train(2, model, device="cuda", **options),
        bench.train(2, model, **options),
    )
    torch.testing.assert_close(on_gpu.weights, on_cpu.weights, rtol=0, atol=1e-3)
