"""`environment.image`, under a real podman."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pexpect
import pytest

from support.command import EXAMPLES
from support.containers import IMAGE, podman, registry, settings_in
from support.waiting import wait_for
from support.wheels import write_wheel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine(archive, tmp_path_factory):
    """Its containers also see the tests' own Python, as no image with torch can be pulled."""
    if not shutil.which("podman"):
        pytest.skip("needs podman")
    folder = tmp_path_factory.mktemp("podman")
    # Docker is preferred, and this machine's is not ours to use.
    (folder / "docker").symlink_to(shutil.which("false"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        for name, value in settings_in(folder, {sys.prefix, sys.base_prefix} - {"/usr"}).items():
            patch.setenv(name, value)
        podman("import", "--change", "ENV=PATH=/usr/bin:/bin", archive, IMAGE)
        yield
        podman("rm", "--all", "--force")
        podman("rmi", "--all")


@pytest.fixture(autouse=True)
def no_container_is_left(engine, gpuflow):
    yield
    assert containers() == []
    # podman's own clean-up comes a moment later.
    wait_for(lambda: not gpuflow.processes(), 30)


def containers():
    return podman("ps", "--all", "--quiet").split()


@pytest.mark.long
def test_two_nodes_train_in_containers(gpuflow, tmp_path):
    shutil.copytree(EXAMPLES / "script", tmp_path / "script")
    script = tmp_path / "script/train.py"
    script.write_text(f'open("/run/.containerenv").close()\n{script.read_text()}')
    settings = f"environment.image={IMAGE}", f"environment.python={sys.executable}"
    run = gpuflow("run", "script/job.yaml", *(f"--set={each}" for each in settings), "--json")
    assert (len(run.json["nodes"]), run.json["metrics"]["accuracy"] > 0.9) == (2, True)
    assert f"in {IMAGE}" in run.stderr


@pytest.mark.long
@pytest.mark.parametrize("end", ["ctrl-c", "kill"])
def test_cancelling_stores_the_checkpoint_and_leaves_no_container(gpuflow, document, end):
    command = 'echo 1 >"$GPUFLOW_CHECKPOINT_DIR/state"; echo saved; sleep 600'
    job = document({"nodes": 2}, command, environment={"image": IMAGE})
    run = gpuflow.start("run", gpuflow.job(job))
    run.until(lambda: run.stderr.count("] saved") == 2)
    assert len(containers()) == 2
    run.process.send_signal(signal.SIGINT if end == "ctrl-c" else signal.SIGKILL)
    run.process.wait()
    if end == "kill":
        gpuflow("reap")
    assert containers() == []
    assert list(gpuflow.only_run().glob("checkpoints/*/*/state"))


@pytest.mark.long
def test_a_private_image_takes_its_login_and_its_requirements_and_keeps_no_password(
    gpuflow, document, archive, tmp_path
):
    write_wheel(tmp_path / "work/wheels", "extra", "1.0")
    (tmp_path / "work/requirements.txt").write_text("--no-index\n--find-links wheels\nextra")
    command = 'python3 -c "import extra" && test -e /run/.containerenv'
    with registry(archive, b"ann:planted-password") as address:
        environment = {
            "image": f"{address}/private",
            "requirements": tmp_path / "work/requirements.txt",
            "env": {"GPUFLOW_REGISTRY_USER": "ann"},
            "secrets": {"GPUFLOW_REGISTRY_PASSWORD": "env:PASSWORD"},
        }
        job = gpuflow.job(document({}, command, environment=environment))
        gpuflow.env["PASSWORD"] = "a wrong one"
        refused = gpuflow("run", job, code=1).stderr
        assert "cannot be pulled" in refused and "GPUFLOW_REGISTRY_PASSWORD" in refused
        gpuflow.env["PASSWORD"] = "planted-password"
        gpuflow("run", job)
    files = [each for each in gpuflow.home.rglob("*") if each.is_file()]
    assert [each for each in files if b"planted-password" in each.read_bytes()] == []
    assert list(Path("/dev/shm").glob("gpuflow.*")) == []


def test_an_image_that_lacks_what_the_job_needs_says_so(gpuflow):
    job = gpuflow.job({"data": {"source": "sklearn:digits"}, "environment": {"image": IMAGE}})
    assert f"the Python of {IMAGE} lacks torch" in gpuflow("run", job, code=1).stderr


@pytest.mark.long
def test_on_warm_nodes_the_shell_is_in_the_container_and_the_next_run_gets_a_new_one(
    gpuflow, document
):
    job = gpuflow.job(document({}, "mkdir /made", environment={"image": IMAGE}))
    first = gpuflow("run", job, "--warm", "10m", "--json").json
    with gpuflow.on_terminal("shell", first["run_id"], size=(31, 97)) as shell:
        shell.expect(r"[$#] ")
        shell.sendline("stty size; rmdir /made && mkdir /made && exit 7")
        shell.expect_exact("31 97")
        shell.expect(pexpect.EOF)
        assert shell.wait() == 7
    assert gpuflow("run", job, "--json").json["cluster"] == first["cluster"]
