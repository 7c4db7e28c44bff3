import hashlib

import pytest

from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.store import open_store
from gpuflow.training.formats.checkpoints import Checkpoint, SavedFile
from gpuflow.training.formats.files import FormatError, NewerFormatError

FOLDER = "runs/r/checkpoints"


@pytest.fixture
def checkpoints(any_store):
    return Checkpoints(any_store, "r")


@pytest.fixture
def save(checkpoints, any_store, tmp_path):
    node = open_store(str(tmp_path / "node"))

    def save(step, finish=True, sha256=None):
        content = f"step {step}".encode()
        file = SavedFile(0, "state", len(content), sha256 or hashlib.sha256(content).hexdigest())
        stored = checkpoints.begin(Checkpoint([file], step))
        (node if finish else any_store).write(stored.key(file), content)
        if finish:
            checkpoints.copy_from(node, stored, confirm=lambda: None)

    return save


def test_two_are_kept_and_an_unfinished_one_displaces_none(checkpoints, save, any_store):
    for step in (1, 2, 3):
        save(step)
    save(4, finish=False)
    assert checkpoints.newest_complete().checkpoint.step == 3
    save(5)
    assert any_store.children(FOLDER) == ["000003", "000005"]


def test_pruning_that_was_paused_spares_what_is_stored_meanwhile(
    checkpoints, save, any_store, monkeypatch
):
    save(1)
    known = checkpoints.committed()
    save(2)
    save(3)
    monkeypatch.setattr(checkpoints, "committed", lambda: known)
    checkpoints.prune()
    assert any_store.children(FOLDER) == ["000002", "000003"]


@pytest.mark.parametrize("key", ["0/state", "manifest.json"])
def test_a_damaged_one_gives_way_to_the_one_before_which_is_then_kept(
    checkpoints, save, any_store, key
):
    save(1)
    save(2)
    any_store.write(f"{FOLDER}/000002/{key}", b"step 9")
    assert checkpoints.newest_complete().checkpoint.step == 1
    save(3)
    assert any_store.children(FOLDER) == ["000001", "000002", "000003"]


def test_a_file_that_was_torn_on_its_way_is_not_stored(checkpoints, save):
    with pytest.raises(FormatError):
        save(1, sha256="0" * 64)
    assert checkpoints.newest_complete() is None


def test_a_later_releases_checkpoint_is_not_taken_for_damage(checkpoints, any_store):
    any_store.write(f"{FOLDER}/000001/manifest.json", b'{"format": 99}')
    with pytest.raises(NewerFormatError, match="Upgrade"):
        checkpoints.newest_complete()
    assert any_store.read(f"{FOLDER}/000001/manifest.json")


def test_a_file_is_stored_once_and_stays_for_as_long_as_a_checkpoint_needs_it(any_store):
    checkpoints, sent = Checkpoints(any_store, "r"), []

    def save(**contents):
        files = [
            SavedFile(0, name, len(text), hashlib.sha256(text).hexdigest())
            for name, text in contents.items()
        ]
        new = checkpoints.begin(Checkpoint(files), checkpoints.newest())
        for file in (file for file in files if file.sha256 not in new.reused):
            any_store.write(new.key(file), contents[file.path])
            sent.append(contents[file.path])
        checkpoints.commit(new)
        stored = checkpoints.newest_complete()
        assert {f.path: any_store.read(stored.key(f)) for f in stored.checkpoint.files} == contents

    save(frozen=b"frozen", last=b"1")
    save(frozen=b"frozen", last=b"2", best=b"1")
    for step in b"3", b"4":
        save(frozen=b"frozen", last=step)
    assert sent == [b"frozen", b"1", b"2", b"3", b"4"]
    assert list(any_store.sizes(f"{FOLDER}/000001")) == ["0/frozen"]
    any_store.delete(f"{FOLDER}/000001")
    save(frozen=b"frozen", last=b"5")
    for step in b"6", b"7":
        save(last=step)
    assert any_store.children(FOLDER) == ["000006", "000007"]
