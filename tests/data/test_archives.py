import io
import shutil
import tarfile
import zipfile

import pytest

from gpuflow.core import BadInput
from support.data import write_images


@pytest.fixture
def pets(tmp_path):
    write_images(tmp_path / "packed/pets/train", ["cat", "dög"], range(10))
    write_images(tmp_path / "packed/pets/test", ["cat", "dög"], range(10, 13))
    (tmp_path / "packed/README.txt").write_text("Pets")
    write_images(tmp_path / "packed/__MACOSX/pets", ["cat"], [1])
    return tmp_path / "packed/pets"


def packed(pets, kind="zip"):
    return pets.parents[1] / shutil.make_archive(pets.parents[1] / "pets", kind, pets.parent)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_gives_its_folders_samples_and_is_read_once(shard, pets, reads, kind):
    plain, unpacked = shard(pets), shard(archive := packed(pets, kind))
    for split in ("train", "test"):
        assert unpacked.samples(split) == plain.samples(split)
    reads.clear()
    assert shard(archive).dataset == unpacked.dataset and not reads


def test_of_a_new_archive_only_the_new_files_are_sharded(shard, pets, said):
    before = shard(packed(pets)).dataset
    write_images(pets / "train", ["cat"], [20])
    after = shard(packed(pets)).dataset
    assert after.samples("train") == 21 and {*before.all_shards} < {*after.all_shards}


def test_the_labels_may_lie_in_it(shard, tmp_path, said):
    write_images(tmp_path / "packed/set", ["images"], range(30))
    rows = "".join(f"{n},{'ab'[n % 2]}\n" for n in range(30))
    (tmp_path / "packed/set/labels.csv").write_text(f"id,label\n{rows}")
    archive = packed(tmp_path / "packed/set")
    assert shard(archive, labels="labels.csv").dataset.classes == ["a", "b"]
    assert said.has("The labels are those of labels.csv in data.source")
    with pytest.raises(BadInput, match=r"does not exist, and data.source has no file of that name"):
        shard(archive, labels="other.csv")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("kept", [0.3, 0.6])
def test_a_cut_off_archive_is_refused(shard, pets, kind, kept):
    content = (archive := packed(pets, kind)).read_bytes()
    archive.write_bytes(content[: int(len(content) * kept) // 512 * 512])
    with pytest.raises(BadInput, match="truncated or damaged"):
        shard(archive)


def test_no_member_leads_out_of_it(shard, tmp_path, said):
    table = ("x,label\n" + "".join(f"{n},{n % 2}\n" for n in range(50))).encode()
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("t.csv", f"{tmp_path}/escaped.bin", "../../../../escaped.bin"):
            member = tarfile.TarInfo(name)
            member.size = len(table)
            archive.addfile(member, io.BytesIO(table))
        link = tarfile.TarInfo("link.csv")
        link.type, link.linkname = tarfile.SYMTYPE, "/etc/passwd"
        archive.addfile(link)
    dataset = shard(tmp_path / "a.tar").dataset
    assert dataset.samples("train") + dataset.samples("test") == 50
    assert said.has("The link link.csv is left out") and not [*tmp_path.parent.rglob("escaped.bin")]


def test_a_script_gets_the_archive_as_it_is(shard, pets):
    assert shard(packed(pets), {"command": "true"}).dataset.samples("train") == 1


def test_names_in_another_encoding_need_that_field(shard, pets, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "old.zip", "w") as file:
        for each in pets.rglob("*.png"):
            file.write(each, str(each.relative_to(pets)).replace("dög", "dOOg"))
    archive.write_bytes(archive.read_bytes().replace(b"dOOg", "döög".encode("cp850")))
    with pytest.raises(BadInput, match=r"names are not UTF-8. Set data.encoding"):
        shard(archive)
    assert shard(archive, encoding="cp850").dataset.classes == ["cat", "döög"]
