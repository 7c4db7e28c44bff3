from base64 import b64decode
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics

from gpuflow.training.trainer.models import mlp
from support.ranks import Bench, blobs

pytestmark = pytest.mark.slow

GPU = pytest.param(1, {"device": "cuda", "backend": "nccl"}, marks=pytest.mark.gpu, id="gpu")
LONG = partial(pytest.param, marks=pytest.mark.long)
STOPPING = {"epochs": 40, "lr": 0.02, "early_stop": {"metric": "loss", "patience": 3}}
NORMED = """
from torch.nn import *
def build():
    return Sequential(Linear(20, 200), BatchNorm1d(200), ReLU(), Dropout(0.1), Linear(200, 2))
"""


def noisy(count, seed):
    """A model soon learns these by heart, and then gets worse."""
    dice = np.random.default_rng(seed)
    x = dice.normal(size=(count, 20)).astype(np.float32)
    return x, (x[:, 0] + dice.normal(size=count) > 0).astype(int)


def bench_with(folder, test_seed=2):
    folder.mkdir(exist_ok=True)
    parts = (101, 1, "validation"), (203, 0, "train"), (50, test_seed, "test")
    return Bench(folder, chunks=[(*noisy(count, seed), split) for count, seed, split in parts])


def outputs_of(bench, outcome, x, outputs):
    model = mlp([x.shape[1]], outputs)
    model.load_state_dict(outcome.weights)
    mean, std = (np.float32(bench.preprocessing[key]) for key in ("mean", "std"))
    return model(torch.tensor((x - mean) / std)).detach()


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(1, {}), (2, {"strategy": "diloco", "sync_every": 4}), LONG(3, {"strategy": "fsdp"}), GPU],
)
def test_it_stops_early_with_the_best_weights(tmp_path, ranks, settings):
    bench = bench_with(tmp_path)
    outcome = bench.train(ranks, **STOPPING | settings)
    losses = [each["loss"] for each in outcome.report["validation"]]
    best = outcome.report["best_epoch"]
    assert losses[best - 1] == min(losses) and len(losses) == best + 3 < 40
    assert f"Stopped early, after epoch {best + 3}" in outcome.notes
    x, y = noisy(101, 1)
    loss = torch.nn.functional.cross_entropy(outputs_of(bench, outcome, x, 2), torch.tensor(y))
    assert loss.item() == pytest.approx(min(losses), abs=1e-4)
    x, y = noisy(50, 2)
    right = (outputs_of(bench, outcome, x, 2).argmax(1).numpy() == y).mean()
    assert outcome.metrics["accuracy"] == right
    curve = [each["curves"]["val_loss"][0][1] for each in outcome.events("curves")]
    assert curve == losses


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        LONG(2, {}),
        LONG(2, {"strategy": "diloco", "sync_every": 4}),
        LONG(2, {"strategy": "fsdp"}),
        GPU,
    ],
)
def test_a_resume_stops_where_an_unbroken_run_does(tmp_path, ranks, settings):
    bench = bench_with(tmp_path)
    # Or each save would remove the one before.
    keeping = (
        "import gpuflow.training.trainer.checkpointing as c\nc.prune_saves = lambda *a, **k: 0"
    )
    model, options = bench.users_model(keeping + NORMED), STOPPING | settings
    whole = bench.train(ranks, model, checkpoint_steps=1, **options)
    ends = [each["step"] for each in whole.report["validation"]]
    # Just before the best validation, just after it, and just before the last.
    for step in (ends[-4], ends[-4] + 1, ends[-1]):
        resumed = bench.train(ranks, model, whole.save(step), **options)
        assert resumed.report["validation"] == whole.report["validation"]
        torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_a_resume_from_the_last_save_trains_no_further(tmp_path):
    bench = bench_with(tmp_path)
    whole = bench.train(1, **STOPPING)
    resumed = bench.train(2, restore=whole.save(whole.report["validation"][-1]["step"]), **STOPPING)
    assert not resumed.events("progress")
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_the_test_part_does_not_steer_training(tmp_path):
    one, other = (bench_with(tmp_path / str(seed), seed).train(1, **STOPPING) for seed in (2, 3))
    torch.testing.assert_close(one.weights, other.weights, rtol=0, atol=0)


@pytest.mark.parametrize(("ranks", "settings"), [(2, {}), GPU])
def test_validation_alone_leaves_training_as_it_is(tmp_path, ranks, settings):
    bench = bench_with(tmp_path)
    model, options = bench.users_model(NORMED), {"epochs": 6, "max_steps": 30, **settings}
    watched = bench.train(ranks, model, **options)
    bench.dataset.validation.clear()
    torch.testing.assert_close(watched.weights, bench.train(ranks, model, **options).weights)
    assert watched.report["best_epoch"] is None and watched.report["validation"][-1]["step"] == 30


@pytest.mark.parametrize(("ranks", "settings"), [(3, {}), GPU])
def test_a_regression_is_scored_in_the_labels_units(tmp_path, ranks, settings):
    x = np.random.default_rng(0).normal(size=(1100, 4)).astype(np.float32)
    # Too far from zero for 32 bits.
    y = 1e9 + 5 * x[:, 0].astype(float) - 3 * abs(x[:, 1])
    chunks = [(x[:1000], y[:1000], "train"), (x[1000:], y[1000:], "test")]
    bench = Bench(tmp_path, chunks=chunks, regresses=True)
    outcome = bench.train(ranks, epochs=8, lr=0.02, **settings)
    outputs = outputs_of(bench, outcome, x[1000:], 1)[:, 0].double().numpy()
    pair = y[1000:], outputs * y[:1000].std() + y[:1000].mean()
    expected = {
        "mae": metrics.mean_absolute_error(*pair),
        "rmse": metrics.root_mean_squared_error(*pair),
        "r2": metrics.r2_score(*pair),
    }
    assert outcome.metrics == pytest.approx(expected, abs=1e-3) and expected["r2"] > 0.98
    assert sorted(label for label, _ in outcome.examples["scatter"]) == sorted(y[1000:])


@pytest.mark.parametrize(("ranks", "settings"), [(2, {}), GPU])
def test_class_weights_make_a_rare_class_count(tmp_path, ranks, settings):
    y = (np.arange(4000) % 25 == 0).astype(int)
    x = (np.random.default_rng(0).normal(size=(4000, 2)) + y[:, None]).astype(np.float32)
    bench = Bench(tmp_path, chunks=[(x[:3000], y[:3000], "train"), (x[3000:], y[3000:], "test")])
    options = {"epochs": 3, "lr": 0.005, "batch_size": 64, **settings}
    plain, balanced, named = (
        bench.train(ranks, class_weights=each, **options) for each in (None, "balanced", {"1": 24})
    )
    assert plain.report["class_counts"] == [2880, 120]
    assert plain.confusion[1, 1] < 5 and balanced.confusion[1, 1] > 24
    torch.testing.assert_close(named.weights, balanced.weights, rtol=0, atol=1e-3)


def test_very_many_classes_are_scored_with_no_matrix(tmp_path):
    x, y = np.zeros((5001, 2), np.float32), np.arange(5001)
    outcome = Bench(tmp_path, chunks=[(x, y, "train"), (x, y, "test")]).train(1, max_steps=1)
    assert "confusion" not in outcome.report and outcome.metrics["accuracy"] == 1 / 5001


@pytest.mark.parametrize(("ranks", "settings"), [(2, {}), GPU])
def test_the_most_confident_mistakes_come_with_their_pictures(tmp_path, ranks, settings):
    x, y = blobs(100, 1)
    y[[7, 60]] = 3
    bench = Bench(tmp_path, chunks=[(*blobs(640), "train"), (x, y, "test")])
    mistakes = bench.train(ranks, epochs=2, lr=0.01, **settings).examples["mistakes"]
    found = {
        (each["label"], each["predicted"]): b64decode(each["pixels"])[::3] for each in mistakes
    }
    assert found == {("3", "7"): x[7].tobytes(), ("3", "0"): x[60].tobytes()}
