import pytest

from gpuflow.core import BadInput
from gpuflow.core.errors import Superseded
from gpuflow.core.store import open_store, require_writable
from gpuflow.training.formats.storage import TRANSFERS


def test_files_are_written_listed_and_deleted(any_store, tmp_path):
    store = any_store
    assert (store.read("a/b"), store.children("a"), store.sizes("a")) == (None, [], {})
    (tmp_path / "file").write_bytes(b"12345")
    store.upload(tmp_path / "file", "a/c/[d] é*")
    store.write("a/b", b"1")
    store.write("ab", b"not below a")
    store.upload(tmp_path / "file", "a/e")
    assert store.children("a") == ["b", "c", "e"]
    assert store.sizes("a") == {"b": 1, "c/[d] é*": 5, "e": 5}
    with store.fetched("a/c/[d] é*") as path, store.fetched("absent") as absent:
        assert (path.read_bytes(), absent.exists()) == (b"12345", False)
    store.delete("a/b")
    assert store.read("a/b") is None
    store.delete("a")
    store.delete("a")
    assert (store.sizes("a"), store.read("ab")) == ({}, b"not below a")


def test_only_the_first_create_succeeds(any_store):
    assert [any_store.create("key", value) for value in (b"1", b"2")] == [True, False]
    assert any_store.read("key") == b"1"
    require_writable(any_store)


def test_a_file_is_created_only_where_there_is_none(any_store, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).write_text(name)
        assert any_store.create_from(tmp_path / name, "a/key") == (name == "first")
    assert (any_store.read("a/key"), any_store.children("a")) == (b"first", ["key"])


def test_a_store_that_ignores_conditions_is_refused(store, monkeypatch):
    monkeypatch.setattr(store, "create", lambda *_: True)
    with pytest.raises(BadInput, match="no conditional writes"):
        require_writable(store)


def test_unusable_stores_are_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match="is a file"):
        open_store(str(tmp_path / "file"))
    with pytest.raises(BadInput, match="cannot be written"):
        require_writable(open_store(str(tmp_path / "file" / "below")))
    with pytest.raises(BadInput, match="should be a folder or"):
        open_store("ftp://localhost/store")


@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_a_folder_that_is_away_is_an_outage_and_no_empty_store(store, leaves_mount_point):
    from pathlib import Path

    from gpuflow.core.errors import TryAgain

    store.write("runs/a", b"1")
    away = (root := Path(store.location)).rename(f"{root}-away")
    if leaves_mount_point:
        root.mkdir()
    for call in (store.read, store.children, store.sizes, store.delete):
        with pytest.raises(TryAgain, match="is away"):
            call("runs/a")
    for call in (store.write, store.create):
        with pytest.raises(TryAgain, match="is away"):
            call("runs/b", b"")
    away.rename(root)
    assert store.sizes("runs") == {"a": 1}


def test_an_owner_deletes_files_and_folders_and_a_superseded_one_stops(any_store):
    store, names = any_store, [f"sub/{at}" for at in range(20)]
    for key in ("kept", "file", *(f"model/{name}" for name in names)):
        store.write(f"run/{key}", b"x")

    def refuse():
        raise Superseded("another has the run")

    for key in ("run/file", "run/model"):
        with pytest.raises(Superseded):
            store.delete_as_owner(key, refuse)
    assert len(store.sizes("run")) == 22
    for key in ("run/file", "run/model", "run/absent"):
        store.delete_as_owner(key, lambda: None)
    assert store.children("run") == ["kept"]


def test_a_long_delete_in_a_bucket_ends_when_the_run_has_another_owner(bucket):
    store = open_store(f"{bucket}/store")
    for at in range(3 * TRANSFERS):
        store.write(f"model/{at}", b"x")

    def confirm():
        if len(store.sizes("model")) < 3 * TRANSFERS:
            raise Superseded("another has the run")

    with pytest.raises(Superseded):
        store.delete_as_owner("model", confirm)
    assert len(store.sizes("model")) == 2 * TRANSFERS
