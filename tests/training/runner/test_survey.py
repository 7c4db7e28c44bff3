import numpy as np
import pytest

from gpuflow.core import GpuflowError
from gpuflow.core.job.data import Data
from gpuflow.infra.attempts.on_nodes import _joined, _shards_by_node
from gpuflow.training.formats.parts import Part
from gpuflow.training.runner.survey import survey
from gpuflow.training.trainer.samples import Samples
from support.data import write_idx, write_images


def surveyed(folder, **data):
    return survey(str(folder), f"{folder}-shards", Data(**data).model_dump())


def parts_of(*folders):
    return {f.name: [Part.from_dict(part) for part in surveyed(f)["parts"]] for f in folders}


def test_each_nodes_arrays_are_one_range_and_a_shared_test_set_counts_once(tmp_path):
    for name, count in (("a", 30), ("b", 50)):
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "train.npz", x=np.full((count, 2), count), y=[name] * count)
        np.savez(tmp_path / name / "test.npz", x=np.eye(2), y=["a", "b"])
    parts = parts_of(tmp_path / "a", tmp_path / "b")
    dataset = _joined("arrays", "here", parts, _shards_by_node(parts))
    assert (dataset.samples("train"), dataset.samples("test")) == (80, 2)
    x, y = Samples(dataset, "train", 30, 80, tmp_path / "b-shards").arrays(np.arange(30, 80))
    assert (set(x.flat), set(y)) == ({50}, {1})


def test_copies_of_the_same_training_data_are_refused(tmp_path):
    for name in "ab":
        write_idx(tmp_path / name)
    with pytest.raises(GpuflowError, match="a and b hold the same training data"):
        _shards_by_node(parts_of(tmp_path / "a", tmp_path / "b"))


def test_an_unreadable_image_is_named_or_skipped(tmp_path):
    folder = write_images(tmp_path / "images", "ab", range(5))
    (folder / "a" / "bad.jpg").write_text("no")
    assert "a/bad.jpg" in surveyed(folder)["problem"]
    assert len(surveyed(folder, skip_unreadable=True)["skipped"]) == 1
