"""The real scripts on test hosts, where reboot, the package managers and the GPU are stood in."""

import pytest

from gpuflow.core import BadInput, GpuflowError
from support.hosts import B200, H100, KERNELS, L4, V100
from support.servers import web_server

pytestmark = pytest.mark.slow

ALLOWED = {"allow_install": True, "allow_reboot": True}


def count(host, text):
    return sum(text in call for call in host.calls)


def test_each_system_gets_its_driver_and_a_fit_host_is_left_alone(network, on_hosts, said):
    (debian,) = network.add(system="debian 12", gpus=[V100])
    sources = "/etc/apt/sources.list.d/debian.sources"
    debian.run(f"printf 'Components: main\\nComponents: main contrib\\n' | sudo tee {sources}")
    (oracle,) = network.add(system="ol 8.10", gpus=[V100])
    (rocky,) = network.add(system="rocky 9.6", gpus=[B200] * 8)
    (outdated,) = network.add(system="ubuntu 22.04", gpus=[L4], driver="470.1")
    (fit,) = network.add(gpus=[L4], driver="550.1", sudo=False)
    result = on_hosts("sleep 1", **ALLOWED)
    assert [len(node.gpus) for node in result.nodes] == [1, 1, 8, 1, 1]
    for host in (debian, oracle, rocky, outdated):
        assert ((host.state / "driver").read_text(), count(host, "reboot")) == ("580.95.05\n", 1)
    assert count(debian, "debian12/x86_64/cuda-keyring") == count(debian, "cuda-drivers-580") == 1
    assert debian.run(f"cat {sources}") == "Components: main contrib\n" * 2
    assert count(oracle, "kernel-uek-devel-") == count(oracle, "nvidia-driver:580-dkms") == 1
    assert count(rocky, "install nvlsm") == count(rocky, "nvidia-fabricmanager-580.95.05") == 1
    assert count(outdated, "purge") == 1
    assert fit.calls == ["boot"]
    assert said.has("GPUs: 87% busy, 1,000 of 24,000 MiB")
    gpu_curves = {name: curve[0][1] for name, curve in result.curves.items()}
    assert gpu_curves == {"gpu/busy_percent": 87, "gpu/memory_mib": 1000}


def test_an_image_gets_an_engine_and_nvidias_toolkit_where_that_is_allowed(network, on_hosts):
    image = {"environment.image": "pytorch/pytorch:2.9"}
    ubuntu, rocky = (network.add(system=s, gpus=[L4])[0] for s in ("ubuntu 24.04", "rocky 9.6"))
    with pytest.raises(GpuflowError, match=r"needs Docker or podman.*target\.allow_install"):
        on_hosts(overrides=image, gpus=0)
    assert on_hosts('test -n "$GPUFLOW_IN_CONTAINER"', image, **ALLOWED).device == "cuda"
    assert count(ubuntu, "install docker.io") == count(rocky, "install podman") == 1
    assert count(ubuntu, "--gpus all") == count(rocky, "--device nvidia.com/gpu=all") == 1
    for host in (ubuntu, rocky):
        assert count(host, "pull --quiet docker.io/pytorch/pytorch:2.9")
        assert count(host, "--network host --ipc host") == 1
        assert "container" not in host.run("ls /run").split()


@pytest.mark.long
@pytest.mark.parametrize("system", ["ubuntu 24.04", "rocky 9.6"])
def test_a_held_package_lock_is_waited_for_within_a_bound(network, on_hosts, monkeypatch, system):
    (host,) = network.add(system=system, gpus=[L4], faults={"lock": 1000})
    with monkeypatch.context() as patch, pytest.raises(GpuflowError, match="unattended-upgrades"):
        patch.setattr("gpuflow.infra.setup.drivers.install.LOCK_SECONDS", 1)
        on_hosts(**ALLOWED)
    (host.state / "lock").write_text("2")
    assert on_hosts(**ALLOWED).device == "cuda"


@pytest.mark.long
@pytest.mark.parametrize("system", ["ubuntu 24.04", "rocky 9.6"])
def test_a_kernel_update_that_must_boot_first_takes_two_reboots(network, on_hosts, system):
    old, new = KERNELS[system.split()[0]]
    (host,) = network.add(system=system, gpus=[L4], faults={"unpublished": old})
    assert on_hosts(**ALLOWED).device == "cuda"
    assert count(host, "reboot") == 2
    assert (host.disk / "usr/lib/modules" / new / "nvidia.ko").exists()


@pytest.mark.long
def test_a_module_that_is_gone_after_the_reboot_is_rebuilt(network, on_hosts):
    (host,) = network.add(gpus=[L4], faults={"module-vanishes": ""})
    assert on_hosts(**ALLOWED).device == "cuda"
    assert (count(host, "nvidia-open"), count(host, "dkms"), count(host, "reboot")) == (1, 1, 2)


def test_a_failed_build_shows_its_log_and_is_not_retried(network, on_hosts):
    (host,) = network.add(gpus=[L4], faults={"build-fails": ""})
    with pytest.raises(GpuflowError, match=f"(?s){host.address}.*make.log.*too few arguments"):
        on_hosts(**ALLOWED)
    assert (count(host, "nvidia-open"), count(host, "dkms"), count(host, "reboot")) == (1, 1, 0)


def test_only_a_new_boot_id_counts_as_rebooted(network, on_hosts):
    (host,) = network.add(gpus=[L4], faults={"reboot-seconds": 3})
    assert on_hosts(**ALLOWED).device == "cuda"
    assert host.calls[-2:] == ["reboot ", "boot"]
    assert count(host, "reboot") == 1


@pytest.mark.long
def test_a_host_that_never_goes_down_has_a_deadline(network, on_hosts, monkeypatch):
    network.add(gpus=[L4], faults={"reboot-seconds": 999})
    monkeypatch.setattr("gpuflow.infra.remote.ssh.REBOOT_SECONDS", 1)
    with pytest.raises(GpuflowError, match="it has not gone down"):
        on_hosts(recovery="manual", **ALLOWED)


@pytest.mark.long
def test_error_802_fails_that_node_and_names_fabric_manager(network, on_hosts):
    network.add(gpus=[H100], driver="580.95.05")
    options = {"nvswitch": 1, "faults": {"fabric-broken": ""}}
    (broken,) = network.add(gpus=[H100], driver="580.95.05", **options)
    with pytest.raises(GpuflowError, match=f"(?s)^{broken.address}: .*802.*Fabric Manager"):
        on_hosts(overrides={"environment.python": "gpu-python"}, **ALLOWED)


@pytest.mark.long
def test_a_host_is_changed_and_rebooted_only_as_far_as_the_job_allows(network, on_hosts):
    (host,) = network.add(gpus=[L4])
    with pytest.raises(GpuflowError, match=r"no NVIDIA driver.*target\.allow_install"):
        on_hosts()
    assert on_hosts(gpus=0).device == "cpu"
    assert host.calls == ["boot"]
    with pytest.raises(GpuflowError, match=r"needs a reboot.*target\.allow_reboot"):
        on_hosts(allow_install=True)
    assert (count(host, "nvidia-open"), count(host, "reboot")) == (1, 0)
    with pytest.raises(GpuflowError, match="asks for 2 GPUs"):
        on_hosts(allow_reboot=True, gpus=2)


def test_the_machine_that_runs_gpuflow_is_never_rebooted(network, on_hosts, monkeypatch):
    (host,) = network.add(gpus=[L4])
    boot_id = host.run("cat /proc/sys/kernel/random/boot_id").strip()
    monkeypatch.setattr("gpuflow.infra.remote.ssh.own_boot_id", lambda: boot_id)
    with pytest.raises(GpuflowError, match="is the machine that runs gpuflow"):
        on_hosts(**ALLOWED)
    assert not count(host, "reboot")


@pytest.mark.long
def test_recipes_run_per_group_before_and_after_the_driver(network, on_hosts, tmp_path):
    first, second = network.add(2, gpus=[L4])
    report = b'echo "$(id -un) $(nvidia-smi >/dev/null 2>&1; echo $?)" >> /shared/$(uname -n)\r\n'
    (tmp_path / "report.sh").write_bytes(b"#!/bin/sh\r\n" + report)
    path = str(tmp_path / "report.sh")
    on_hosts(
        hosts=[f"user@{first.address}"],
        recipes=[path, {"script": path, "when": "before_driver"}],
        groups=[
            {
                "name": "other",
                "hosts": f"user@{second.address}",
                "recipes": [{"script": path, "sudo": False}],
            }
        ],
        **ALLOWED,
    )
    assert (network.shared / first.name).read_text() == "root 127\nroot 0\n"
    assert (network.shared / second.name).read_text() == "user 0\n"
    (tmp_path / "report.sh").write_text("echo no such package; exit 7")
    with pytest.raises(GpuflowError, match=r"recipe report.sh failed \(7\):\nno such package"):
        on_hosts(recipes=path)


@pytest.mark.long
def test_a_recipe_comes_from_a_url_and_has_a_deadline(network, on_hosts, tmp_path):
    network.add()
    (tmp_path / "slow.sh").write_text("echo waiting; sleep 600")
    with web_server(tmp_path) as url:
        with pytest.raises(BadInput, match=r"absent\.sh cannot be fetched"):
            on_hosts(recipes=f"{url}/absent.sh")
        with pytest.raises(GpuflowError, match=r"slow\.sh ran out of time:\nwaiting"):
            on_hosts(recipes=[{"script": f"{url}/slow.sh", "timeout": "1s"}])


@pytest.mark.long
@pytest.mark.parametrize("is_managed_outside", [True, False])
def test_b200s_get_the_subnet_manager_unless_the_cloud_runs_their_fabric(
    network, on_hosts, is_managed_outside
):
    (host,) = network.add(gpus=[B200] * 8, driver="580.95.05")
    source = f"int cuInit(int flags) {{ return {0 if is_managed_outside else 802}; }}"
    host.run(f"echo '{source}' | sudo gcc -shared -x c -o /usr/lib/libcuda.so.1 -")
    on_hosts(allow_install=True)
    assert ("modprobe ib_umad" in host.calls) != is_managed_outside
    assert any("fabricmanager" in call for call in host.calls) != is_managed_outside
