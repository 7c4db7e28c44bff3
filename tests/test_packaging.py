"""gpuflow as users install it, with no Prefect server running."""

import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import requires, version
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from gpuflow.core.torch_environment import OLDEST
from support.command import ROOT, Command
from support.servers import BIN
from support.waiting import wait_for
from support.wheels import write_trainers_wheels

pytestmark = pytest.mark.slow


def sh(*argv, cwd=None):
    return subprocess.run(argv, cwd=cwd, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the project's own files, in a repository of its own."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "tests"))
    sh("git", "init", "-q", cwd=copy)
    sh("git", "add", ".", cwd=copy)
    sh("git", "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-qm.", cwd=copy)
    return copy


@pytest.fixture
def install(tmp_path, home):
    """Installs into a new environment with the tests' libraries, except for gpuflow and torch."""
    venv, project = tmp_path / "venv", tmp_path / "project"
    sh(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (borrowed := tmp_path / "light-packages").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("torch", "timm", "sklearn", "scikit", "scipy")):
            (borrowed / entry.name).symlink_to(entry)
    (packages / "libraries.pth").write_text(str(borrowed))
    (venv / "bin/uv").symlink_to(BIN / "uv")
    write_trainers_wheels(tmp_path / "wheels")
    for name in ("flows", "tasks", "core", "data", "training"):
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text(f"raise ImportError('the users own {name}')")

    def from_(what):
        options = "--no-deps", "--no-build-isolation", "--no-cache", "--python", venv / "bin/python"
        sh(BIN / "uv", "pip", "install", *options, what)
        where = sh(venv / "bin/python", "-c", "import gpuflow.core as c; print(c.__file__)")
        assert where.startswith(str(venv))
        env = {"PYTHONPATH": str(project), "PREFECT_HOME": str(tmp_path / "prefect")}
        env["UV_FIND_LINKS"] = str(tmp_path / "wheels")
        return Command(home, project, venv / "bin/gpuflow", **env)

    return from_


def test_from_a_wheel(source, install, tmp_path):
    sh(BIN / "uv", "build", "--no-build-isolation", "--python", sys.executable, cwd=source)
    (wheel,) = (source / "dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"gpuflow"}
    folders = {name.split("/")[1] for name in names if name.startswith("gpuflow/")}
    wanted = sh("git", "ls-files", *folders, cwd=source).split()
    assert {f"gpuflow/{name}" for name in wanted if "__pycache__" not in name} <= set(names)
    with install(wheel) as gpuflow:
        run = gpuflow("run", "--json")
        np.save(gpuflow.cwd / "blank.npy", np.zeros((3, 8, 8), np.uint8))
        predicted = gpuflow("predict", "digits", "blank.npy", "--json")
    result = run.json
    assert ("Installing torch" in run.stderr, "Installing" in predicted.stderr) == (True, False)
    assert len(predicted.json["predictions"]) == 3
    assert (result["name"], len(result["nodes"])) == ("digits", 2)
    assert result["metrics"]["accuracy"] > 0.95


@pytest.mark.long
def test_from_a_git_url_and_the_temporary_server_ends_with_a_killed_owner(source, install):
    with install(f"git+{source.as_uri()}") as gpuflow:
        gpuflow("init", "local")
        run = gpuflow.start("run", "job.yaml")
        run.until_said("[train] started")
        run.process.send_signal(signal.SIGKILL)
        run.process.wait()
        gpuflow("reap")
        wait_for(lambda: not gpuflow.processes())
        result = gpuflow("resume", gpuflow.only_run().name, "--json").json
    assert result["metrics"]["accuracy"] > 0.9


def test_prefect_is_held_to_the_minor_release_whose_inner_parts_are_tested():
    (wanted,) = [each for each in map(Requirement, requires("gpuflow")) if each.name == "prefect"]
    tested = Version(version("prefect"))
    assert tested in wanted.specifier
    assert f"{tested.major}.{tested.minor + 1}" not in wanted.specifier


def test_only_extras_have_torch_and_its_kin_and_they_have_what_is_installed_without_them():
    own = [each for each in map(Requirement, requires("gpuflow")) if each.name in OLDEST]
    assert {each.name for each in own} == OLDEST.keys()
    assert all(each.specifier == OLDEST[each.name] for each in own)
    assert {str(each.marker) for each in own} == {
        f'extra == "{n}"' for n in ("torch", "llm", "onnx")
    }


def test_the_aws_extra_has_what_aws_login_needs():
    extra = [each for each in map(Requirement, requires("gpuflow")) if '"aws"' in str(each.marker)]
    assert any(each.name == "botocore" and "crt" in each.extras for each in extra)
