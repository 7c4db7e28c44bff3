"""The whole flow on machines that have nothing but what a cloud's image has."""

import pytest

from support.booting import BootingHost, NvidiaDownloads
from support.cloud.world import STORES
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(3300)]


def test_from_cloud_init_to_power_off(cloud, impatient, tools, tmp_path):
    image, mirror = tools / "image", tmp_path / "mirror"
    if not (image / "built").exists():
        pytest.skip("needs the bare image, which `make test-long` builds as root on Debian")
    assert not [*image.glob("root/usr/bin/*cc"), *image.glob("root/usr/**/Python.h")]
    cloud.apis["nvidia"] = NvidiaDownloads(image, mirror)
    cloud.host_options = {"kind": BootingHost, "image": image, "mirror": mirror, "proxy": cloud.url}
    job = {
        "store": STORES["aws"],
        "target": cloud.target("aws", gpu=True, nodes=1, image="debian-12"),
        "data": {"source": "sklearn:digits"},
        "train": {"epochs": 10, "batch_size": 32, "compile": True},
        "environment": {"env": {"UV_FIND_LINKS": "/wheels", "UV_OFFLINE": 1}},
    }
    run = impatient.start("run", impatient.job(job), "--detach", "--json")
    assert run.process.wait(1500) == 0, run.stderr
    hosts = [each.host for each in cloud.instances()]
    for step in ("step compiler", "built the environment", "rebooted; the driver 580.95.05 fits"):
        assert step in run.stderr, run.stderr

    wait_for(lambda: all(host.is_powered_off for host in hosts), seconds=1500)
    for host in hosts:
        assert host.calls == ["boot", "boot"]
        assert "Setting up g++" in (host.disk / "var/log/apt/term.log").read_text()
        assert list(host.disk.glob("home/gpuflow/.gpuflow/**/torchinductor/**/*.so"))
    result = impatient("attach", run.json["run_id"], "--store", job["store"], "--json").json
    assert (result["metrics"]["accuracy"] > 0.9, cloud.left) == (True, [])
