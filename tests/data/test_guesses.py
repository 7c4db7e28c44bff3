"""What is guessed from names and values is right, or is said, and a field overrides it."""

import io

import numpy as np
import pandas
import pytest
from PIL import Image

from gpuflow.core import BadInput
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.images import decode_image
from support.data import write_images


def sizes(sharded):
    return sharded.dataset.samples("train"), sharded.dataset.samples("test")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("training_set/training_set", "test_set/test_set"),
        ("seg_train", "seg_test"),
        ("TrainImages", "TestImages"),
        ("TRAIN DATA", "validation-data"),
        ("trainset", "testset"),
    ],
)
def test_a_parts_folder_is_no_class(shard, tmp_path, said, train, test):
    write_images(tmp_path / "d" / train, ["cat", "train"], range(5))
    write_images(tmp_path / "d" / test, ["cat", "train"], range(5, 7))
    sharded = shard(tmp_path / "d")
    assert (sharded.dataset.classes, sizes(sharded)) == (["cat", "train"], (10, 4))
    assert sorted(sharded.read("test")[1]) == ["cat", "cat", "train", "train"]
    assert said.has(f"Held out, going by the name: {test}.")


def test_a_class_may_have_such_a_word_in_its_name(shard, tmp_path):
    classes = ["test_tube", "train station", "valid_images"]
    assert shard(write_images(tmp_path / "d", classes, range(20))).dataset.classes == classes


def test_classes_that_hold_like_named_folders_are_refused_until_the_field_decides(shard, tmp_path):
    write_images(tmp_path / "d/learn", ["cat", "dog"], range(20))
    write_images(tmp_path / "d/exam", ["cat", "dog"], range(20, 23))
    with pytest.raises(
        BadInput, match=r"each holds the folders cat, dog\. If those are the classes"
    ):
        shard(tmp_path / "d")
    assert shard(tmp_path / "d", split={"test": []}).dataset.classes == ["exam", "learn"]
    sharded = shard(tmp_path / "d", split={"test": "exam"})
    assert (sizes(sharded), sorted(set(sharded.read("train")[1]))) == ((40, 6), ["cat", "dog"])
    with pytest.raises(BadInput, match="no file or top folder is named exams"):
        shard(tmp_path / "d", split={"test": "exams"})


def write_tables(folder, *names):
    folder.mkdir()
    for at, name in enumerate(names):
        rows = (f"{100 * at + row},{'ab'[row % 2]}" for row in range(50))
        (folder / name).write_text("\n".join(["x,label", *rows]))
    return folder


def test_a_file_with_test_in_its_name_is_not_held_out_on_a_doubt(shard, tmp_path):
    folder = write_tables(tmp_path / "d", "first.csv", "second.csv", "blood_test_2024.csv")
    with pytest.raises(BadInput, match=r"blood_test_2024.csv may be the held-out.*data.split.test"):
        shard(folder)
    assert sizes(shard(folder, split={"test": "blood_*"})) == (100, 50)
    train, test = sizes(shard(folder, split={"test": []}))
    assert (train + test, 15 < test < 45) == (150, True)


@pytest.mark.parametrize(
    "names",
    [("data.csv", "test.csv"), ("iris.csv", "iris_test.csv"), ("a_train.csv", "b_test.csv")],
)
def test_one_that_leaves_no_doubt_is(shard, tmp_path, names):
    assert sizes(shard(write_tables(tmp_path / "d", *names))) == (50, 50)


def as_tiff(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "TIFF")
    return buffer.getvalue()


GREYS = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.mark.parametrize(
    "pixels", [GREYS / np.float32(255), GREYS.astype(np.float32), GREYS * np.uint16(257)]
)
def test_deep_greys_are_the_same_as_with_8_bits(pixels):
    assert (np.asarray(decode_image(as_tiff(pixels), 8))[..., 0] == GREYS).all()


@pytest.mark.parametrize(
    ("pixels", "span"),
    [
        (GREYS / np.float32(127.5) - 1, "-1 to 1"),
        (GREYS * np.float32(100), "0 to 25500"),
        (GREYS / np.float32(51), "0 to 5"),
        (GREYS * np.float32("nan"), "nan to nan"),
        (GREYS.astype(np.uint16), "0 to 255"),
        (GREYS.astype(np.int32) - 1000, "-1000 to -745"),
    ],
)
def test_greys_of_no_known_scale_are_refused_by_their_range(pixels, span):
    with pytest.raises(FormatError, match=f"range from {span},"):
        decode_image(as_tiff(pixels), 8)


def write_labels(path, labels, encoding="utf-8"):
    rows = (f"{row},{labels[row % len(labels)]}" for row in range(60))
    path.write_bytes("\n".join(["x,label", *rows]).encode(encoding))
    return path


def test_an_encoding_is_given_or_the_one_that_is_assumed_is_named(shard, tmp_path, said):
    path = write_labels(tmp_path / "d.csv", ["да", "нет"], "cp1251")
    assert shard(path, encoding="cp1251").dataset.classes == ["да", "нет"]
    assert not said.has("Windows-1252")
    western = write_labels(tmp_path / "w.csv", ["café", "thé"], "cp1252")
    assert shard(western).dataset.classes == ["café", "thé"]
    assert sum("is read as Windows-1252" in s for s in said) == 1
    with pytest.raises(BadInput, match=r"d\.csv is not utf-8.*data\.encoding"):
        shard(path, encoding="utf-8")
    with pytest.raises(BadInput, match=r"data\.encoding: should be a name such as"):
        shard(path, encoding="russian")


def test_parquets_numbers_are_not_read_by_the_decimal_mark(shard, tmp_path):
    values = [1.125 + row for row in range(60)]
    table = {"typed": values, "text": [f"{v}".replace(".", ",") for v in values]}
    pandas.DataFrame(table | {"label": ["a", "b"] * 30}).to_parquet(tmp_path / "d.parquet")
    sharded = shard(tmp_path / "d.parquet", decimal=",")
    rows = [row.tolist() for split in ("train", "test") for row in sharded.read(split)[0]]
    assert sorted(rows) == [[value, value] for value in values]


def test_na_as_a_label_is_a_doubt_that_either_field_settles(shard, tmp_path, said):
    path = write_labels(tmp_path / "d.csv", ["yes", "no", "NA"])
    with pytest.raises(BadInput, match=r"row 4, column label: 'NA' may be.*data\.missing"):
        shard(path)
    sharded = shard(path, missing="NA")
    assert (sharded.dataset.classes, sum(sizes(sharded))) == (["no", "yes"], 40)
    assert said.has("left out 20 rows with no label")
    assert shard(path, categorical="label").dataset.classes == ["NA", "no", "yes"]
    assert shard(write_labels(path, ["EU", "NA"])).dataset.classes == ["EU", "NA"]
