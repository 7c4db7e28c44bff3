import numpy as np
import pytest

from gpuflow.core import BadInput
from support.data import write_images

TABLE = "x,who,label\n" + "".join(f"{n},{n // 10},{n % 2}\n" for n in range(1000))
TENTH = {"validation": 0.1}


@pytest.fixture(params=["table", "arrays", "images", "sklearn:digits"])
def source(request, tmp_path):
    (folder := tmp_path / "data").mkdir()
    if request.param == "table":
        (folder / "t.csv").write_text(TABLE)
    elif request.param == "arrays":
        np.savez(folder / "a.npz", x=np.arange(1000.0), y=np.arange(1000) % 2)
    elif request.param == "images":
        write_images(folder, ["a", "b"], range(150))
    return request.param if ":" in request.param else folder


def test_it_comes_out_of_training_and_leaves_the_test_part(shard, source):
    before, after = shard(source), shard(source, split=TENTH)
    assert after.samples("test") == before.samples("test")
    assert sorted(after.samples("train") + after.samples("validation")) == before.samples("train")
    share = len(after.samples("validation")) / len(before.samples("train") + before.samples("test"))
    assert 0.06 < share < 0.14 and after.dataset.version != before.dataset.version
    assert shard(source, train={"early_stop": True}).dataset == after.dataset


def test_a_group_is_in_only_one_of_the_three(table):
    sharded = table(TABLE, split=TENTH | {"by": "who"})
    groups = [{*(sharded.read(at)[0][:, 0] // 10)} for at in ("train", "validation", "test")]
    assert all(groups) and sum(map(len, groups)) == 100


def test_a_val_part_is_used_beside_a_test_part_and_stands_for_it_otherwise(shard, tmp_path):
    write_images(tmp_path / "data/train", ["a", "b"], range(50))
    write_images(tmp_path / "data/val", ["a", "b"], range(50, 53))
    dataset = shard(tmp_path / "data", split=TENTH).dataset
    assert dataset.samples("test") == 6 and 0 < dataset.samples("validation") < 20
    write_images(tmp_path / "data/test", ["a", "b"], range(60, 64))
    dataset = shard(tmp_path / "data", split=TENTH).dataset
    assert [*map(dataset.samples, ("train", "validation", "test"))] == [100, 6, 8]


def test_so_are_the_val_arrays_of_an_npz(shard, tmp_path):
    sizes = {"train": 100, "val": 6, "test": 8}
    arrays = {f"{name}_{at}": np.arange(n) % 2 for at, n in sizes.items() for name in "xy"}
    np.savez(tmp_path / "a.npz", **arrays)
    dataset = shard(tmp_path / "a.npz", split=TENTH).dataset
    assert [*map(dataset.samples, ("train", "validation", "test"))] == [100, 6, 8]
    assert not shard(tmp_path / "a.npz").dataset.validation


def test_a_regressions_label_is_measured_on_training_rows_alone(table):
    rows = "".join(f'{n};"{n},5"\n' for n in range(200))
    sharded = table(
        f"x;label\n{rows}1;NA\n", train={"task": "regression"}, split=TENTH, missing="NA"
    )
    x, y = sharded.read("train")
    assert y == list(x[:, 0] + 0.5) and not sharded.dataset.classes
    assert sharded.dataset.features["target"] == pytest.approx(
        {"mean": np.mean(y), "std": np.std(y)}
    )


@pytest.mark.parametrize(
    ("content", "job", "message"),
    [
        (
            TABLE + "1,1,\n",
            {"train": {"task": "regression"}},
            "row 1002, column label: '' is no label",
        ),
        (TABLE + "1,1,$5\n", {"train": {"task": "regression"}}, "'.5' is no number"),
        (TABLE.replace(",0\n", ",1\n"), {"train": {"task": "regression"}}, "every label .* is 1,"),
        (TABLE, {"split": {"validation": 1e-6}}, "no sample falls to validation"),
        (TABLE, {"split": {"validation": 0.8}}, "leave nothing to train on"),
        (TABLE, {"train": {"early_stop": "rmse"}}, "classification has loss, .* no rmse"),
        (TABLE, {"train": {"early_stop": True}, "split": {"validation": 0}}, "above 0"),
        (TABLE, {"train": {"class_weights": {2: 5}}}, "has no class '2'"),
        (TABLE, {"train": {"class_weights": "auto"}}, "should be balanced"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_what_cannot_work_is_refused(table, content, job, message):
    with pytest.raises(BadInput, match=message):
        table(content, **job)
