"""A package gets a new release while a run is under way, or between two hosts' installs."""

import pytest

from gpuflow.core import GpuflowError
from gpuflow.flows.training import resume
from support.wheels import write_wheel

pytestmark = pytest.mark.slow

SAY_VERSION = """python -c 'import importlib.metadata as m; print("has", m.version("in_house"))'"""


@pytest.fixture
def job(network, tmp_path):
    write_wheel(network.shared, "in_house", "1.0")
    (tmp_path / "requirements.txt").write_text("in_house\n")
    installer = {"UV_OFFLINE": "1", "UV_NO_CACHE": "1", "UV_FIND_LINKS": "/shared"}
    return {"environment": {"requirements": str(tmp_path / "requirements.txt"), "env": installer}}


def versions(said):
    return [line.removeprefix("has ") for line in said if line.startswith("has ")]


def test_a_new_host_has_the_versions_of_one_that_has_kept_its_environment(
    network, on_hosts, job, said
):
    network.add()
    on_hosts(SAY_VERSION, job)
    write_wheel(network.shared, "in_house", "2.0")
    network.add()
    on_hosts(SAY_VERSION, job)
    # Whichever is ready first decides.
    assert versions(said)[1:] in (["1.0", "1.0"], ["2.0", "2.0"])


@pytest.mark.long
@pytest.mark.parametrize("is_withdrawn", [False, True])
def test_a_resume_keeps_its_versions_while_they_can_be_had(
    network, on_hosts, job, said, is_withdrawn
):
    (host,) = network.add()
    with pytest.raises(GpuflowError) as caught:
        on_hosts(f"{SAY_VERSION}; test -e /shared/go", job)
    host.replace()
    write_wheel(network.shared, "in_house", "2.0")
    if is_withdrawn:
        (network.shared / "in_house-1.0-py3-none-any.whl").unlink()
    (network.shared / "go").touch()
    resume(caught.value.result.run_id)
    assert versions(said) == ["1.0", "2.0" if is_withdrawn else "1.0"]
    assert said.has("cannot have the versions that the run began with") == is_withdrawn

    host.replace()
    on_hosts(SAY_VERSION, job)
    assert versions(said)[2:] == ["2.0"]


@pytest.mark.long
def test_a_run_on_warm_hosts_keeps_their_versions(network, on_hosts, job, said):
    (host,) = network.add()
    on_hosts(SAY_VERSION, job, warm="10m")
    write_wheel(network.shared, "in_house", "2.0")
    with pytest.raises(GpuflowError) as caught:
        on_hosts(f"{SAY_VERSION}; test -e /shared/go", job)
    assert said.has("as the last run has left them")
    host.replace()
    (network.shared / "go").touch()
    resume(caught.value.result.run_id)
    assert versions(said) == ["1.0"] * 3
