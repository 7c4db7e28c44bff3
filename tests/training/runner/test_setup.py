"""environment.setup, and when it runs again."""

import subprocess
import sys

import pytest

from gpuflow.data.workdir import pack_workdir
from gpuflow.training.runner.diagnosis import Failure
from gpuflow.training.runner.workdir import saves_in, sent_files
from support.nodes import Node, pinned_run, write_files
from support.wheels import write_wheel

CODE = {"build.sh": "mkdir -p out empty; cat kernel.c >out/kernel.bin", "kernel.c": "1", "a.py": ""}


@pytest.fixture
def set_up(store, tmp_path):
    """Set a new run up on one machine. Return its node, and whether the block has run."""

    def run(block="sh build.sh", files=None, env=None, **inputs):
        code = write_files(tmp_path / "code", CODE | (files or {}))
        train, environment = {"command": "true", "workdir": code}, {"setup": block, "env": env}
        made = pinned_run(store, train, environment, **inputs)
        store.write(made.key("code.zip"), pack_workdir(code, [], []))
        (node := Node(made, tmp_path / "host")).supplies.fetch_named_inputs()
        node.supplies.fetch_rest()
        return node, "Running environment.setup" in node.said

    return run


def test_it_runs_again_only_when_it_or_what_it_has_read_has_changed(set_up):
    assert set_up()[1]
    node, has_run = set_up(files={"a.py": "print('an edit')"})
    code = node.folder / "code"
    assert (has_run, (code / "out/kernel.bin").read_text()) == (False, "1")
    assert (code / "empty").is_dir() and saves_in(code, sent_files(code)) == {}
    node, has_run = set_up(files={"kernel.c": "2"})
    assert (has_run, (node.folder / "code/out/kernel.bin").read_text()) == (True, "2")
    assert set_up("sh ./build.sh")[1] and set_up(env={"ARCH": "9.0"})[1]
    assert set_up(files={"more.c": ""})[1]


def test_fresh_code_has_what_it_has_made_changed_and_removed(set_up):
    node, _ = set_up("sh build.sh; echo patched >a.py; rm kernel.c")
    node.supplies.fresh_code(fresh := node.folder / "fresh")
    found = sorted(each.name for each in fresh.iterdir())
    assert (found, (fresh / "a.py").read_text()) == (
        ["a.py", "build.sh", "empty", "out"],
        "patched\n",
    )


def test_an_input_counts_only_if_it_is_named_and_a_link_to_it_is_made_for_each_run(
    set_up, tmp_path
):
    def run(block, text):
        return set_up(block, a=write_files(tmp_path / "rows", {"a": text}))

    reads = 'cat "$GPUFLOW_INPUT_A/a" >copy'
    assert [run("true", text)[1] for text in ("1", "22")] == [True, False]
    assert [run(reads, text)[1] for text in ("1", "22")] == [True, True]
    for block in ('ln -s "$GPUFLOW_INPUT_A" data', 'echo 1 >"$GPUFLOW_INPUT_A/index"'):
        given = {"a": tmp_path / "rows"}
        assert [set_up(block, **given)[1] for _ in range(2)] == [True, True]


def test_it_stops_at_its_first_error_and_shows_it_and_is_not_kept(set_up, tmp_path):
    block = f"echo begun\ncat absent.h | sort\ntouch {tmp_path}/went-on"
    for _ in range(2):
        with pytest.raises(Failure, match=r"(?s)failed \(exit 1\).*absent\.h: No such.*stopped at"):
            set_up(block)
    assert not (tmp_path / "went-on").exists()


@pytest.mark.slow
def test_what_pip_installs_is_the_jobs_alone_and_its_launchers_see_it(set_up, tmp_path):
    write_wheel(tmp_path / "wheels", "extra", "1.0")
    (tmp_path / "test_extra.py").write_text("import extra, numpy\ndef test(): assert extra")
    block = f"pip install -q --no-index --find-links {tmp_path}/wheels extra"
    set_up(block)
    node, has_run = set_up(block)
    launcher = node.supplies.build.environment / "bin/pytest"
    done = subprocess.run([launcher, "test_extra.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (has_run, "1 passed" in done.stdout) == (False, True)
    assert subprocess.run([sys.executable, "-c", "import extra"], capture_output=True).returncode
