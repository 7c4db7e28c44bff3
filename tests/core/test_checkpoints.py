import pytest

from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.training.formats.checkpoints import Checkpoint, SavedFile
from gpuflow.training.formats.files import FormatError, NewerFormatError, sha256_of

FOLDER = "runs/r/checkpoints"


@pytest.fixture
def checkpoints(any_store):
    return Checkpoints(any_store, "r")


@pytest.fixture
def save(checkpoints, tmp_path):
    def save(step, finish=True, sha256=None):
        path = tmp_path / "state"
        path.write_text(f"step {step}")
        file = SavedFile(0, "state", path.stat().st_size, sha256 or sha256_of(path))
        generation = checkpoints.begin(Checkpoint([file], step))
        checkpoints.add(generation, file, path)
        if finish:
            checkpoints.finish(generation)

    return save


def test_two_are_kept_and_an_unfinished_one_displaces_none(checkpoints, save, any_store):
    for step in (1, 2, 3):
        save(step)
    save(4, finish=False)
    assert checkpoints.newest_complete().checkpoint.step == 3
    save(5)
    assert any_store.children(FOLDER) == ["000003", "000005"]


@pytest.mark.parametrize("key", ["0/state", "manifest.json"])
def test_a_damaged_one_gives_way_to_the_one_before_which_is_then_kept(
    checkpoints, save, any_store, key
):
    save(1)
    save(2)
    any_store.write(f"{FOLDER}/000002/{key}", b"step 9")
    assert checkpoints.newest_complete().checkpoint.step == 1
    save(3)
    assert any_store.children(FOLDER) == ["000001", "000003"]


def test_a_file_that_was_torn_on_its_way_is_not_stored(checkpoints, save):
    with pytest.raises(FormatError):
        save(1, sha256="0" * 64)
    assert checkpoints.newest_complete() is None


def test_a_later_releases_checkpoint_is_not_taken_for_damage(checkpoints, any_store):
    any_store.write(f"{FOLDER}/000001/manifest.json", b'{"format": 99}')
    with pytest.raises(NewerFormatError, match="Upgrade"):
        checkpoints.newest_complete()
    assert any_store.read(f"{FOLDER}/000001/manifest.json")
