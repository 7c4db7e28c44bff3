from gpuflow.training.formats.checkpoints import Checkpoint, SavedFile, StoredCheckpoint
from gpuflow.training.runner.times import restore_times


def restored(folder, times):
    files = [SavedFile(0, name, 0, "", time) for name, time in times.items()]
    stored = StoredCheckpoint.load("1", StoredCheckpoint("1", Checkpoint(files)).manifest())
    for name in sorted(times):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    restore_times(folder, stored.checkpoint.files)
    return [
        each.name for each in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)
    ]


def test_files_and_folders_keep_their_times(tmp_path):
    times = {"b/w.pt": 1 * 10**18, "c.pt": 11 * 10**17, "a/w.pt": 12 * 10**17, "a/x": 9 * 10**17}
    assert restored(tmp_path, times) == ["b", "c.pt", "a"]
    assert (tmp_path / "c.pt").stat().st_mtime_ns == times["c.pt"]


def test_those_that_were_stored_with_no_time_go_by_their_numbers(tmp_path):
    names = ["step-8.pkl", "step-9.pkl", "step-10.pkl"]
    assert restored(tmp_path, dict.fromkeys(names)) == names
