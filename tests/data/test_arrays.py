import numpy as np
import pytest
import safetensors.numpy

from gpuflow.core import BadInput
from gpuflow.training.formats.files import sha256_of
from gpuflow.training.formats.shards import even_bounds, overlapping
from support.data import write_idx


def rows(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)


@pytest.mark.parametrize("zipped", [False, True])
def test_idx_files_keep_their_samples_and_split(shard, tmp_path, zipped):
    train, test = write_idx(tmp_path / "idx", zipped)
    result = shard(tmp_path / "idx")
    assert (result.samples("train"), result.samples("test")) == (train, test)
    pixels = result.read("train")[0]
    assert result.dataset.features["mean"] == pytest.approx([pixels.mean()])
    assert result.dataset.features["std"] == pytest.approx([pixels.std()])


def test_shards_are_standard_files_with_the_manifests_checksums(shard):
    result = shard("sklearn:digits")
    for each in result.dataset.train:
        assert sha256_of(result.folder / each.name) == each.sha256
        assert safetensors.numpy.load_file(result.folder / each.name)["x"].shape == (
            (each.rows, 1, 8, 8)
        )


def test_each_node_needs_only_its_own_shards(shard):
    dataset = shard("sklearn:digits").dataset
    bounds = even_bounds(dataset.samples("train"), 2)
    first, second = (set(overlapping(dataset.train, *bounds[r : r + 2])) for r in (0, 1))
    assert len(first & second) <= 1 < len(first - second)


def test_unchanged_data_is_not_read_again_and_a_lost_shard_is_made_again(shard, reads, tmp_path):
    write_idx(tmp_path / "idx")
    first = shard(tmp_path / "idx")
    reads.clear()
    assert (shard(tmp_path / "idx").dataset, reads) == (first.dataset, [])
    (first.folder / first.dataset.test[0].name).write_bytes(b"torn")
    assert shard(tmp_path / "idx").samples("test") == write_idx(tmp_path / "other")[1]
    assert {name[:4] for name in reads} == {"t10k"}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", ["train-images-idx3-ubyte", "t10k-labels-idx1-ubyte"])
@pytest.mark.parametrize("keep", [0, 6, -5])
def test_a_truncated_idx_file_is_named(shard, tmp_path, zipped, name, keep):
    write_idx(tmp_path / "idx", zipped)
    path = tmp_path / "idx" / (name + ".gz" * zipped)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(BadInput, match=f"{path.name} is truncated"):
        shard(tmp_path / "idx")


def test_a_missing_idx_file_is_named(shard, tmp_path):
    write_idx(tmp_path / "idx")
    (tmp_path / "idx" / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(BadInput, match="train-labels-idx1-ubyte is missing"):
        shard(tmp_path / "idx")


def test_torchvision_sources_use_their_own_split_and_class_order(shard, home):
    train, _ = write_idx(home / "downloads" / "FashionMNIST" / "FashionMNIST" / "raw")
    result = shard("torchvision:FashionMNIST")
    assert result.dataset.classes[:2] == ["T-shirt/top", "Trouser"]
    assert result.samples("train") == [(x, result.dataset.classes[int(y)]) for x, y in train]


def test_cifar_is_stored_with_channels_first(shard, home, monkeypatch):
    import pickle

    from torchvision.datasets import CIFAR10, cifar

    folder = home / "downloads" / "CIFAR10" / CIFAR10.base_folder
    folder.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8)
    for name, _ in CIFAR10.train_list + CIFAR10.test_list:
        (folder / name).write_bytes(pickle.dumps({"data": pixels, "labels": [0, 1]}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["ship", "cat"]}))
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    result = shard("torchvision:CIFAR10")
    assert result.dataset.features["shape"] == [3, 32, 32]
    assert result.samples("test") == sorted(zip(map(bytes, pixels), ["ship", "cat"], strict=True))


@pytest.mark.parametrize(
    "arrays",
    [
        lambda x, y: {"X": x, "y": y[:, None].astype(float)},
        lambda x, y: {"images": np.asfortranarray(x), "labels": y.astype(str)},
        lambda x, y: {"x_train": x.astype(">f8"), "y_train": np.eye(3)[y]},
    ],
)
def test_npz_files_as_people_save_them(shard, tmp_path, arrays):
    x, y = rows(90), np.arange(90) % 3
    np.savez(tmp_path / "plain.npz", x=x, y=y)
    np.savez_compressed(tmp_path / "other.npz", **arrays(x, y))
    assert shard(tmp_path / "other.npz").samples("test") == shard(tmp_path / "plain.npz").samples(
        "test"
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": rows(9), "b": np.arange(9)}, "holds the arrays a, b"),
        ({"x": rows(9), "y": np.arange(8)}, "9 samples, but there are 8 labels"),
        ({"x": rows(9), "y": np.arange(9) / 2}, "continuous.*train.task"),
        ({"x": rows(9) * np.nan, "y": np.arange(9)}, "NaN"),
        ({"x": rows(9), "y": np.array([None] * 9)}, "Python objects"),
        ({"x": rows(9), "y": np.zeros(9)}, "only class"),
    ],
)
def test_unusable_npz_files_are_refused(shard, tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(BadInput, match=message):
        shard(tmp_path / "data.npz")


def test_the_held_out_part_stays_put_as_data_grows(shard, tmp_path):
    x, y = rows(2000), np.arange(2000) % 4
    np.savez(tmp_path / "data.npz", x=x[:1000], y=y[:1000])
    before = shard(tmp_path / "data.npz")
    np.savez(tmp_path / "data.npz", x=x[::-1], y=y[::-1])
    after = shard(tmp_path / "data.npz")
    assert before.dataset.version != after.dataset.version
    for split in ("train", "test"):
        assert set(before.samples(split)) < set(after.samples(split))
    assert 350 < after.dataset.samples("test") < 450


@pytest.mark.parametrize("labels", [np.arange(8000) // 2000, np.arange(8000) % 4])
@pytest.mark.parametrize("ranks", [2, 3, 40])
def test_sorted_or_periodic_data_gives_every_rank_a_fair_mix(shard, tmp_path, labels, ranks):
    np.savez(tmp_path / "data.npz", x=rows(8000), y=labels)
    result = shard(tmp_path / "data.npz")
    counts = result.class_counts_by_rank(ranks)
    assert sum(each.total() for each in counts) == result.dataset.samples("train")
    for each in counts:
        assert all(0.14 < each[name] / each.total() < 0.36 for name in "0123")
