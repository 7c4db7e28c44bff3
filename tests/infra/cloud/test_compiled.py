"""What a rented machine has compiled reaches its replacement, and the job's next run."""

import pytest

from support.cloud.world import STORES
from support.wheels import write_counted_source, write_wheel

pytestmark = pytest.mark.slow

WORK = """
    python -c 'import counted'
    mkdir -p "$TORCHINDUCTOR_CACHE_DIR"; cd "$TORCHINDUCTOR_CACHE_DIR"
    [ -e kernel ] || { echo compiling; echo code >kernel; }
    until [ -e /shared/go ]; do sleep 0.2; done
"""


@pytest.fixture
def job(cloud, impatient, document):
    wheels = cloud.network.shared / "wheels"
    write_counted_source(wheels, "/shared/builds")
    write_wheel(wheels, "torch", "2.7.0")
    cloud.guest_variables = {"UV_OFFLINE": "1", "UV_FIND_LINKS": "/shared/wheels"}
    (impatient.cwd / "requirements.txt").write_text("counted\ntorch\n")

    def make(**sections):
        environment = {"requirements": "requirements.txt"}
        target = cloud.target("aws", gpus=0)
        return impatient.job(document(target, WORK, environment=environment, **sections))

    return make


def builds(cloud):
    return len((cloud.network.shared / "builds").read_text().splitlines())


@pytest.mark.long
@pytest.mark.parametrize("sections", [{}, {"store": STORES["aws"]}], ids=["staged", "bucket"])
def test_the_next_run_compiles_nothing_unless_torch_has_changed(cloud, impatient, job, sections):
    (cloud.network.shared / "go").touch()
    first = impatient("run", job(**sections))
    assert (first.stderr.count("] compiling"), builds(cloud)) == (1, 1)

    second = impatient("run", job(**sections))
    assert "restored what earlier machines have compiled" in second.stderr
    assert "Stored what was compiled" not in second.stderr
    assert (second.stderr.count("] compiling"), builds(cloud)) == (0, 1)

    write_wheel(cloud.network.shared / "wheels", "torch", "2.8.0")
    assert "torch has changed" in impatient("run", job(**sections)).stderr
    assert builds(cloud) == 2
    impatient("run", job(**sections))
    assert (builds(cloud), cloud.left) == (2, [])


@pytest.mark.long
def test_a_damaged_archive_is_passed_over_and_replaced(cloud, impatient, job):
    (cloud.network.shared / "go").touch()
    impatient("run", job())
    (archive,) = (impatient.home / "store/compiled/test").iterdir()
    archive.write_bytes(archive.read_bytes()[:-20])
    second = impatient("run", job())
    assert "compiles anew" in second.stderr and "] compiling" in second.stderr
    assert "] compiling" not in impatient("run", job()).stderr


@pytest.mark.chaos
def test_a_replacement_compiles_nothing(cloud, impatient, job):
    run = impatient.start("run", job())
    run.until_said("Stored what was compiled")
    # The replacement keeps to the run's torch, for which the wheel was built.
    write_wheel(cloud.network.shared / "wheels", "torch", "2.8.0")
    cloud.end(cloud.instances()[0])
    run.until_said("restored what earlier machines have compiled")
    (cloud.network.shared / "go").touch()
    assert (run.ends().stderr.count("] compiling"), builds(cloud), cloud.left) == (1, 1, [])
