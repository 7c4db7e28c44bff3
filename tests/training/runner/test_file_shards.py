import os
import shutil
import tempfile
from pathlib import Path

import pytest

from gpuflow.core.job.schema import job_from
from gpuflow.data.sharding import shard_dataset
from gpuflow.infra.attempts.shards import shares_of
from gpuflow.training.formats.files import CHUNK_BYTES
from gpuflow.training.runner import file_shards

FILES = {"big.bin": os.urandom(5 * CHUNK_BYTES + 7), "empty": b""}
FILES |= {f"ä/{number}.txt": b"x" * number for number in range(40)}


def disk_use(folder):
    found = (each.stat() for each in folder.rglob("*") if each.is_file())
    return sum({each.st_ino: each.st_blocks * 512 for each in found}.values())


def files_in(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.fixture
def fetch(store, tmp_path):
    for name, content in FILES.items():
        (path := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    job = {"name": "x", "data": {"source": str(tmp_path / "source")}, "train": {"command": "true"}}
    job = job_from(job)
    (share,) = shares_of(shard_dataset(job, store), job.data, {"node": 0}, ["train"])
    (cache := tmp_path / "node/cache").mkdir(parents=True)

    def fetch(run):
        """Returns the folder, and how many shards were not in the cache."""
        lacking = [n for n in share.shards if file_shards.size_if_unchanged(cache / n) is None]
        for name in lacking:
            copy = shutil.copy(Path(store.location, "shards", name), cache / "copy")
            file_shards.unpack(copy, cache / name)
        file_shards.link_files(cache, share.parts, folder := tmp_path / "node" / run)
        assert files_in(folder) == FILES
        return folder, len(lacking)

    return fetch


def test_the_disk_never_holds_the_data_twice(fetch, tmp_path, monkeypatch):
    uses, read = [], file_shards._read

    def watched(*arguments):
        uses.append(disk_use(tmp_path / "node"))
        return read(*arguments)

    monkeypatch.setattr(file_shards, "_read", watched)
    fetch("run")
    assert max(*uses, disk_use(tmp_path / "node")) < len(FILES["big.bin"]) + 1.5 * CHUNK_BYTES


def test_only_what_a_script_has_changed_is_fetched_again(fetch):
    folder, _ = fetch("run")
    (folder / "ä/5.txt").unlink()
    assert fetch("run")[1] == 0
    with (folder / "ä/3.txt").open("r+b") as file:
        file.write(b"y")
    assert fetch("run")[1] == 1


def test_two_runs_on_a_host_do_not_see_each_others_changes(fetch):
    (one, _), (other, _) = fetch("one"), fetch("other")
    (one / "big.bin").write_bytes(b"changed")
    assert files_in(other) == FILES


def test_without_hard_links_the_data_is_still_there_once(fetch, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    fetch("run")
    assert disk_use(tmp_path / "node/cache") < CHUNK_BYTES and fetch("run")[1]


def test_the_data_lies_in_the_cache_if_that_is_another_mount(tmp_path):
    (usual := tmp_path / "run-1/data").parent.mkdir()
    assert file_shards.data_folder(tmp_path / "cache", usual) == usual
    with tempfile.TemporaryDirectory(dir="/dev/shm") as cache:
        assert file_shards.data_folder(Path(cache), usual) == Path(cache, "run-1.data")
        assert not [*Path(cache).iterdir(), *usual.parent.iterdir()]
