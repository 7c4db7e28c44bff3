import io
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from gpuflow.core import BadInput
from gpuflow.training.formats.images import decode_image
from gpuflow.training.trainer.preprocess import ImageLoader
from support.data import write_images


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def on_its_side():
    """Stored with its left half red, which is the top once it is upright."""
    image, exif = Image.new("RGB", (40, 20), "blue"), Image.Exif()
    image.paste("red", (0, 0, 20, 20))
    exif[0x0112] = 6
    return encoded(image, "JPEG", exif=exif)


ODD_IMAGES = {
    "grey.JPG": (encoded(Image.new("L", (9, 30), 100), "JPEG"), (100, 100, 100)),
    "print shop.jpeg": (
        encoded(Image.new("CMYK", (50, 12), (0, 255, 255, 0)), "JPEG"),
        (255, 0, 0),
    ),
    "clear.PNG": (encoded(Image.new("RGBA", (5, 5), (0, 0, 0, 0)), "PNG"), (255, 255, 255)),
    "deep.png": (encoded(Image.fromarray(np.full((7, 7), 32768, np.uint16)), "PNG"), (128,) * 3),
    "palette.gif": (encoded(Image.new("RGB", (1, 1), "lime"), "GIF"), (0, 255, 0)),
    "été.jpg": (on_its_side(), (255, 0, 0)),
}


@pytest.mark.parametrize("name", ODD_IMAGES)
def test_any_image_becomes_upright_rgb_of_the_models_size(name):
    content, top_right = ODD_IMAGES[name]
    image = decode_image(content, 100)
    assert image.getpixel((image.width - 1, 0)) == pytest.approx(top_right, abs=4)
    for augment in ([], ["crop", "flip", "vflip", "rotate", "color", "trivial", "erase"]):
        assert ImageLoader({"shape": [3, 16, 16]}, augment)(content).shape == (3, 16, 16)


def test_a_real_folder(shard, tmp_path):
    root = write_images(tmp_path / "pets [2026]", ["Train/big dog", "val/big dog"], range(2))
    for part, form in (("Train", "NFD"), ("val", "NFC")):
        folder = root / part / unicodedata.normalize(form, "café") / "nested"
        folder.mkdir(parents=True)
        for name, (content, _) in ODD_IMAGES.items():
            (folder / name).write_bytes(content)
    for junk in (
        *(".DS_Store", "Train/big dog/Thumbs.db", "Train/big dog/._0.png", "README.txt"),
        *("__MACOSX/Train/x/0.png", "Train/.ipynb_checkpoints/0.png", "cover.png"),
    ):
        (root / junk).parent.mkdir(parents=True, exist_ok=True)
        (root / junk).write_text("junk")
    result = shard(root)
    assert result.dataset.classes == ["big dog", "café"]
    for split in ("train", "test"):
        cafe = {content for content, label in result.samples(split) if label == "café"}
        assert cafe == {content for content, _ in ODD_IMAGES.values()}
        assert result.dataset.samples(split) == 8


def test_with_val_and_test_only_test_is_held_out_and_neither_is_trained_on(shard, tmp_path):
    for part, count in (("train", 5), ("val", 3), ("test", 2)):
        write_images(tmp_path / "data", [f"{part}/a", f"{part}/b"], range(count))
    dataset = shard(tmp_path / "data").dataset
    assert (dataset.samples("train"), dataset.samples("test")) == (10, 4)


def test_unreadable_images_are_named_and_skipped_only_on_request(shard, reads, tmp_path):
    root = write_images(tmp_path / "data", "ab", range(20))
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    (root / "a" / "cut off.jpg").write_bytes(encoded(Image.fromarray(noise), "JPEG")[:1500])
    (root / "b" / "page.jpg").write_text("<html>")
    (root / "b" / "gone.jpg").symlink_to("nowhere")
    with pytest.raises(BadInput, match=r"(?s)3 images.*a/cut off.jpg.*b/gone.jpg.*b/page.jpg"):
        shard(root)
    reads.clear()
    dataset = shard(root, skip_unreadable=True).dataset
    assert (dataset.samples("train") + dataset.samples("test"), reads) == (40, [])


def test_only_new_and_changed_files_are_read_and_none_changes_sides(shard, reads, tmp_path):
    root = write_images(tmp_path / "data", "bc", range(100))
    before = shard(root)
    reads.clear()
    assert (shard(root).dataset, reads) == (before.dataset, [])

    write_images(root, "a", range(3))
    (root / "b" / "0.png").unlink()
    (root / "b" / "1.png").rename(root / "c" / "relabelled.png")
    shutil.copy(root / "a" / "0.png", root / "b" / "2.png")
    after = shard(root)
    assert sorted(reads) == ["a/0.png", "a/1.png", "a/2.png", "b/2.png", "c/relabelled.png"]
    assert after.dataset.version != before.dataset.version
    on_disk = sorted((path.read_bytes(), path.parent.name) for path in root.glob("*/*"))
    assert sorted(after.samples("train") + after.samples("test")) == on_disk
    assert not set(before.read("train")[0]) & set(after.read("test")[0])
    assert not set(before.read("test")[0]) & set(after.read("train")[0])


def test_a_class_that_arrives_later_still_reaches_every_node(shard, tmp_path):
    root = write_images(tmp_path / "data", "ab", range(150))
    shard(root)
    for counts in shard(write_images(root, "c", range(150))).class_counts_by_rank(3):
        assert all(0.2 < counts[name] / counts.total() < 0.47 for name in "abc")


def test_split_by_keeps_a_group_on_one_side(shard, tmp_path):
    root = write_images(tmp_path / "data", "ab", range(40))
    test = set(shard(root, split={"by": r"(\d+)\.png", "fraction": 0.5}).read("test")[0])
    sides = [[(root / name / f"{n}.png").read_bytes() in test for n in range(40)] for name in "ab"]
    assert sides[0] == sides[1]
    assert 10 < sum(sides[0]) < 30


def test_a_bad_split_by_is_named(shard, tmp_path):
    root = write_images(tmp_path / "data", "ab", range(2))
    for pattern, message in (("(", "no regular expression"), ("x", "does not match")):
        with pytest.raises(BadInput, match=message):
            shard(root, split={"by": pattern})


def test_a_class_that_is_only_held_out_is_pointed_out(shard, said, tmp_path):
    shard(write_images(tmp_path / "data", ["train/cat", "train/dog", "test/Cat"], range(2)))
    assert said.has("cannot be learnt: 'Cat'")


def test_a_wrapping_folder_is_pointed_out(shard, tmp_path):
    write_images(tmp_path / "data" / "pets", "ab", range(9))
    with pytest.raises(BadInput, match="only class is 'pets'"):
        shard(tmp_path / "data")


@pytest.mark.slow
def test_a_bucket_is_versioned_by_its_listing(shard, reads, bucket, tmp_path):
    import s3fs

    root = write_images(tmp_path / "data", ["a b", "é"], range(15))
    s3fs.S3FileSystem().put(str(root), f"{bucket}/images", recursive=True)
    first = shard(f"{bucket}/images/")
    assert first.samples("test") == shard(root).samples("test")
    reads.clear()
    s3fs.S3FileSystem().pipe(f"{bucket}/images/é/0.png", (root / "é" / "1.png").read_bytes())
    assert shard(f"{bucket}/images").dataset.version != first.dataset.version
    assert reads == ["é/0.png"]
    with pytest.raises(BadInput, match="imags does not exist"):
        shard(f"{bucket}/imags")
