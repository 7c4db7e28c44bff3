import pytest
import torch

from support.ranks import Bench

pytestmark = pytest.mark.slow

SETTINGS = {
    "epochs": 2,
    "sync_every": 4,
    "checkpoint_steps": 5,
    "lr": 0.01,
    "augment": ["erase"],
    "lr_schedule": {"name": "cosine", "warmup_steps": 3},
}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"), train=350, shape=(8, 8))


@pytest.mark.parametrize("strategy", ["ddp", "average", "diloco"])
def test_a_resume_on_three_ranks_is_exact(bench, strategy):
    whole = bench.train(3, "cnn", strategy=strategy, **SETTINGS)
    resumed = bench.train(3, "cnn", whole.save(5), strategy=strategy, **SETTINGS)
    assert resumed.events("saved")[0]["step"] == 10
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.parametrize(("strategy", "before", "after"), [("ddp", 2, 3), ("average", 3, 2)])
def test_a_resume_on_more_or_fewer_ranks_trains_on_each_sample_once(bench, strategy, before, after):
    first = bench.train(before, strategy=strategy, **SETTINGS)
    resumed = bench.train(after, restore=first.save(5), strategy=strategy, **SETTINGS)
    last = resumed.save(resumed.events("saved")[-1]["step"])
    assert torch.load(last / "rank-0.pt")["tally"]["samples"] == 2 * 350
    assert resumed.confusion.trace() >= 70


@pytest.mark.parametrize(("strategy", "every"), [("average", 4), ("diloco", 4), ("diloco", 11)])
def test_a_finished_run_resumes_to_the_same_model_without_a_step(bench, strategy, every):
    settings = SETTINGS | {"strategy": strategy, "sync_every": every}
    whole = bench.train(2, **settings)
    resumed = bench.train(2, restore=whole.save(22), **settings)
    assert not resumed.events("progress")
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_checkpoints_by_time_fall_on_the_same_steps_on_all_ranks(bench):
    saved = bench.train(2, strategy="average", checkpoint_seconds=1e-6).events("saved")
    steps = [[each["step"] for each in saved if each["rank"] == rank] for rank in (0, 1)]
    assert steps == [list(range(1, 12))] * 2


SLOW_DISK = """
import pathlib, time, torch

class Net(torch.nn.Linear):
    steps = 0

    def forward(self, x):
        Net.steps += 1
        return super().forward(x.flatten(1))

def slow_save(state, path, save=torch.save):
    while Net.steps < state["tally"]["step"] + 2:
        time.sleep(0.01)
    if {is_full}:
        raise OSError(28, "No space left on device")
    save(state, path)

def build():
    torch.save = slow_save
    return Net(64, 10)
"""


def test_training_goes_on_while_a_save_is_written_which_holds_its_own_step(bench):
    def train(is_full, **settings):
        (bench.folder / "code").mkdir(exist_ok=True)
        (bench.folder / f"code/net{is_full}.py").write_text(SLOW_DISK.format(is_full=is_full))
        return bench.train(1, f"net{is_full}.py:build", **settings)

    saved = torch.load(train(False, checkpoint_steps=5).save(5) / "rank-0.pt")["model"]
    torch.testing.assert_close(dict(saved), train(False, max_steps=5).weights, rtol=0, atol=0)
    assert train(True).codes == [1]
