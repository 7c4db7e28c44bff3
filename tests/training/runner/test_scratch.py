import subprocess
import sys
from pathlib import Path

from gpuflow.training.runner.scratch import own_folder

KILLED = """
import os, sys
from gpuflow.training.runner.scratch import own_folder
with own_folder(sys.argv[1]):
    os.kill(os.getpid(), 9)
"""


def test_what_a_killed_runner_has_left_is_removed_and_a_live_ones_is_not(tmp_path):
    (tmp_path / "gpuflow-theirs").mkdir()
    with own_folder(str(tmp_path)) as live:
        subprocess.run([sys.executable, "-c", KILLED, tmp_path])
        assert len(list(tmp_path.iterdir())) == 3
        with own_folder(str(tmp_path)) as new:
            assert set(tmp_path.iterdir()) == {Path(live), Path(new), tmp_path / "gpuflow-theirs"}
    assert list(tmp_path.iterdir()) == [tmp_path / "gpuflow-theirs"]
