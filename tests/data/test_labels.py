import shutil

import numpy as np
import pytest

from gpuflow.core import BadInput
from gpuflow.training.formats.shards import SPLITS
from support.data import write_images

PETS = [(f"{n}.png", ["cat", "dög"][n % 2]) for n in range(40)]


@pytest.fixture
def labelled(shard, tmp_path):
    write_images(tmp_path / "set", ["photos"], range(40))

    def labelled(rows=PETS, header="file,label", train=None, **data):
        lines = [*filter(None, [header]), *(",".join(map(str, row)) for row in rows)]
        (tmp_path / "labels.csv").write_text("\n".join(lines))
        return shard(tmp_path / "set", train, labels=str(tmp_path / "labels.csv"), **data)

    return labelled


@pytest.fixture
def found(tmp_path):
    def found(sharded, splits=SPLITS):
        names = {each.read_bytes(): each.name for each in (tmp_path / "set").rglob("*.png")}
        return {names[x]: y for split in splits for x, y in sharded.samples(split)}

    return found


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,label", "{file},{label}"),
        ("id,breed", "{n},{label}"),
        ("Label,path", "{label},./photos/{file}"),
        ("path,label", "C:\\Users\\me\\photos\\{n}.PNG,{label}"),
        (",id,image,label", "{n},{other},{file},{label}"),
        (None, "{file},{label}"),
    ],
)
def test_each_image_gets_its_label(labelled, found, header, row):
    rows = [[row.format(n=n, other=39 - n, file=f, label=y)] for n, (f, y) in enumerate(PETS)]
    assert found(labelled(rows, header)) == dict(PETS)


def test_the_split_is_that_of_class_folders(labelled, shard, tmp_path):
    for name, label in PETS:
        (folder := tmp_path / "classes" / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "set/photos" / name, folder)
    assert labelled().samples("test") == shard(tmp_path / "classes").samples("test")


def test_a_new_label_has_only_that_image_read(labelled, found, reads, said):
    first = labelled()
    reads.clear()
    second = labelled([("0.png", "bird"), *PETS[1:-1]])
    assert {*reads} == {"labels.csv", "photos/0.png"}
    assert found(second) == dict(PETS[:-1]) | {"0.png": "bird"}
    assert second.dataset.version != first.dataset.version
    assert said.has("Left out 1 image with no label, such as photos/39.png")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*PETS, ("77.png", "cat")], "1 image that data.source lacks, such as '77.png' in row 42"),
        ([*PETS, ("other/1.png", "cat")], "'other/1.png' in row 42"),
        ([*PETS, ("1.png", "cat")], "photos/1.png is 'dög' in row 3, and 'cat' in row 42"),
        ([*PETS[1:], ("0.png", "")], "row 41, column label: '' is no label"),
        ([("x" + file, label) for file, label in PETS], "no column of labels.csv names images"),
    ],
)
def test_what_is_unclear_is_named(labelled, rows, message):
    with pytest.raises(BadInput, match=message):
        labelled(rows)


def test_absent_images_can_be_skipped_but_not_two_of_one_name(labelled, found, tmp_path):
    assert found(labelled([*PETS, ("77.png", "cat")], skip_unreadable=True)) == dict(PETS)
    write_images(tmp_path / "set", ["more"], [5])
    with pytest.raises(BadInput, match=r"row 7: '5.png' could be more/5.png or photos/5.png"):
        labelled()


def test_columns_can_give_the_parts_the_groups_or_the_times(labelled, found):
    def numbers(sharded, split):
        return sorted(int(name[:-4]) for name in found(sharded, [split]))

    rows = [(*pet, "Test" if n < 5 else "train") for n, pet in enumerate(PETS)]
    assert numbers(labelled(rows, "file,label,split"), "test") == [*range(5)]
    rows = [(*pet, n // 4) for n, pet in enumerate(PETS)]
    timed = labelled(rows, "file,label,at", split={"time": "at", "validation": 0.1})
    assert (numbers(timed, "validation"), numbers(timed, "test")) == (
        [*range(28, 32)],
        [*range(32, 40)],
    )
    held = numbers(labelled(rows, "file,label,who", split={"by": "who", "fraction": 0.5}), "test")
    assert held and len(held) == 4 * len({n // 4 for n in held})


def test_images_can_have_numbers_as_labels(labelled, found):
    ages = {file: n / 8 for n, (file, _) in enumerate(PETS)}
    sharded = labelled(ages.items(), "file,age", {"task": "regression"})
    assert found(sharded) == ages
    assert sharded.dataset.features["target"]["mean"] == pytest.approx(
        np.mean(sharded.read("train")[1])
    )
