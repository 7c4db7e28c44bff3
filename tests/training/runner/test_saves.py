"""The watcher of a script's checkpoint folder, driven by a pretend clock."""

import io
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest

from gpuflow.training.formats.checkpoints import CLAIM, prune_saves, save_folder, saves_of
from gpuflow.training.formats.events import JOURNAL, JournalParser
from gpuflow.training.runner.saves import SaveWatcher, adopt, settle


def archive(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(zipfile.ZipInfo("data"), text * 1000)
    return buffer.getvalue()


class Script:
    def __init__(self, root, restored=(), own=(), scratch=None):
        self.folder, self._attempt, self._now = root / "checkpoint", root / "attempt", 0
        self.write(dict(restored))
        adopt(str(self._attempt), str(self.folder), list(own), scratch)
        (self._attempt / JOURNAL).touch()
        self._watcher = SaveWatcher(self._attempt, self.folder)

    def write(self, files):
        for name, content in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            # A new inode, since the file system's clock may not tick between two writes.
            path.with_name("new").write_bytes(content)
            path.with_name("new").replace(path)
        return self

    def idles(self, seconds=2):
        for _ in range(seconds):
            self._now += 1
            self._watcher.poll(self._now)
        return self

    def ends(self, succeeded=False):
        settle(str(self._attempt), str(self.folder), succeeded)
        return self

    @property
    def snapshot(self):
        events = JournalParser().feed((self._attempt / JOURNAL).read_bytes())
        saved = [event for event in events if event["kind"] == "saved"]
        files = saved[-1]["files"] if saved else []
        return {f["path"]: Path(saved[-1]["folder"], f["path"]).read_bytes() for f in files}


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


WHOLE = {
    "state.pt": archive,
    "state.json": lambda text: json.dumps([text] * 500).encode(),
    "state.pkl": lambda text: pickle.dumps(text * 1000),
    "state.bin": lambda text: text.encode() * 1000,
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_save_is_taken_while_running_and_just_before_a_crash(script, name):
    first, second = ({name: WHOLE[name](text)} for text in "ab")
    assert script.write(first).idles().snapshot == first
    assert script.write(second).ends().snapshot == second


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("kept", [0, 600])
def test_half_a_file_never_replaces_a_whole_one(script, name, kept):
    whole = {name: WHOLE[name]("a")}
    script.write(whole).idles().write({name: WHOLE[name]("b")[:kept]})
    assert script.idles(10).ends().snapshot == whole


def test_a_file_that_is_still_open_is_never_taken_however_long_it_lies(script):
    script.write({"state.bin": b"old"}).idles()
    with (script.folder / "state.bin").open("wb", buffering=0) as file:
        file.write(b"longer, and unfinished")
        script.idles(65)
    assert script.ends().snapshot == {"state.bin": b"old"}


@pytest.mark.parametrize("folders", [("", ""), ("step-1/", "step-2/")])
def test_a_save_of_several_files_waits_for_all_of_them(script, folders):
    first = {f"{folders[0]}{name}.pt": archive("a") for name in ("model", "optimizer")}
    script.write(first).idles().write({f"{folders[1]}model.pt": archive("b")})
    assert script.idles(10).ends().snapshot == first
    script.write({f"{folders[1]}optimizer.pt": archive("b")})
    assert script.idles().snapshot[f"{folders[1]}model.pt"] == archive("b")


def test_a_save_of_a_new_shape_is_taken_in_the_end(script):
    script.write({"a.pt": archive("a"), "b.pt": archive("a")}).idles()
    assert script.write({"a.pt": archive("b")}).idles(65).snapshot["a.pt"] == archive("b")


def test_a_config_or_a_best_model_need_not_be_written_each_time(script):
    script.write({"last.pt": archive("a"), "best.pt": archive("a"), "config.json": b"{}"}).idles()
    assert script.write({"last.pt": archive("b")}).idles().snapshot["last.pt"] == archive("b")


def test_deleting_the_old_save_first_does_not_lose_it(script):
    script.write({"1.pt": archive("a")}).idles()
    (script.folder / "1.pt").unlink()
    assert list(script.idles(65).ends().snapshot) == ["1.pt"]
    assert list(script.write({"2.pt": archive("b")}).idles().snapshot) == ["2.pt"]


def test_open_logs_and_scratch_files_delay_nothing(script):
    with (script.folder / "train.log").open("w"):
        script.write({"state.pt": archive("a"), "state.pt.tmp": b"PK\x03\x04"}).idles()
    assert script.snapshot.keys() == {"state.pt", "train.log"}


def test_other_nodes_restored_files_are_not_offered_as_this_nodes(tmp_path):
    restored = {"rank0.pt": archive("a"), "rank1.pt": archive("a")}
    script = Script(tmp_path, restored, own=["rank1.pt"])
    assert script.idles().snapshot == {}
    assert script.write({"rank1.pt": archive("b")}).idles().snapshot == {"rank1.pt": archive("b")}


@pytest.fixture
def large(monkeypatch):
    for module in ("formats.checkpoints", "runner.saves"):
        monkeypatch.setattr(f"gpuflow.training.{module}.SPARE_BYTES", 0)


def copies_in(folder):
    return len({path.stat().st_ino for path in folder.rglob("*") if path.stat().st_size == 9000})


def test_the_disk_never_holds_more_than_the_live_save_and_one_copy(
    script, large, tmp_path, monkeypatch
):
    counts, copy = [], shutil.copyfile
    monkeypatch.setattr(
        shutil, "copyfile", lambda *paths: (copy(*paths), counts.append(copies_in(tmp_path)))
    )
    for text in (b"a", b"b"):
        script.write({"state.bin": text * 9000}).idles()
    (uploading,) = saves_of(tmp_path / "attempt")
    (uploading / CLAIM).touch()
    assert script.write({"state.bin": b"c" * 9000}).idles(9).snapshot["state.bin"][0] == ord("b")
    (uploading / CLAIM).unlink()
    assert script.idles().snapshot["state.bin"][0] == ord("c")
    assert script.write({"state.bin": b"d" * 9000}).ends().snapshot["state.bin"][0] == ord("d")
    assert [*counts, copies_in(tmp_path)] == [2] * 4


def test_with_no_room_for_a_copy_a_save_is_still_offered(script, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert script.write({"state.bin": b"a" * 9000}).idles().snapshot == {"state.bin": b"a" * 9000}
    assert copies_in(tmp_path) == 1
    assert "is nearly full" in (tmp_path / "attempt" / JOURNAL).read_text()


@pytest.mark.parametrize(("claimed", "kept"), [(None, 3), (1, 1)])
def test_the_trainer_keeps_one_large_save_beside_the_one_that_it_writes(
    large, tmp_path, claimed, kept
):
    for number in (1, 2, 3, 4):
        save_folder(tmp_path, number).mkdir(parents=True)
        (save_folder(tmp_path, number) / (CLAIM if number == claimed else "file")).write_text("x")
    prune_saves(tmp_path, but=save_folder(tmp_path, 4))
    assert [int(each.name) for each in saves_of(tmp_path)] == [4, kept]


def test_a_temperature_is_no_scratch_and_scratch_that_stays_is_named_once(script, tmp_path):
    saves = dict.fromkeys(("simclr_temp_0.5.pt", "temp_0.07/last.pt", "attempt.pt"), archive("a"))
    scratch = dict.fromkeys(("a.pt.tmp", "tmp-checkpoint-1/a", "tmp-checkpoint-2/a"), b"")
    assert script.write(saves | scratch).idles().snapshot == saves
    journal = tmp_path / "attempt" / JOURNAL
    assert "scratch" not in journal.read_text()
    script.idles(40).ends()
    assert journal.read_text().count("as scratch: a.pt.tmp, tmp-checkpoint-") == 1


def test_the_job_may_say_what_is_scratch(tmp_path):
    script = Script(tmp_path, scratch=["cache", "*.new"])
    script.write(dict.fromkeys(("tmp_1.pt", "cache/a.pt", "b/a.new"), archive("a")))
    assert list(script.idles().snapshot) == ["tmp_1.pt"]


def test_a_link_to_a_save_comes_back_as_a_link_and_one_that_leaves_is_named(script, tmp_path):
    script.write({"step-9/w.pt": archive("a")})
    (script.folder / "latest").symlink_to(script.folder / "step-9")
    (script.folder / "out").symlink_to(tmp_path / "attempt")
    saved = script.idles().ends().snapshot
    assert "out (a link out of the folder)" in (tmp_path / "attempt" / JOURNAL).read_text()
    heir = Script(tmp_path / "heir", saved, own=saved)
    assert sorted(each.name for each in heir.folder.iterdir()) == ["latest", "step-9"]
    assert (heir.folder / "latest").readlink() == Path("step-9")
    assert heir.write({"step-10/w.pt": archive("b")}).idles().snapshot.items() > saved.items()
