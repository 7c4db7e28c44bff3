import os
import subprocess

import pytest

from gpuflow.core import GpuflowError
from gpuflow.core.job.targets import Host
from gpuflow.infra.remote.connect import peer_address
from support.hosts import L4, new_key, sh
from support.waiting import wait_for

slow = pytest.mark.slow


def refused(on_hosts, host, remedy, **options):
    with pytest.raises(GpuflowError) as caught:
        on_hosts(**options)
    assert str(caught.value).startswith(host.address)
    assert remedy in str(caught.value)
    assert (caught.value.exit_code, caught.value.result.torn_down) == (1, True)


@slow
def test_an_unreachable_host_is_named(network, on_hosts):
    reachable, down = network.add(2)
    down.stop()
    refused(on_hosts, down, "that the host is up")
    assert not reachable.ours.exists()


@slow
def test_a_refused_key_is_named(network, on_hosts, tmp_path):
    (host,) = network.add()
    new_key(tmp_path / "other")
    refused(on_hosts, host, "authorized_keys", key=str(tmp_path / "other"))


@slow
def test_a_changed_or_unknown_host_key_is_refused(network, on_hosts, tmp_path):
    (host,) = network.add()
    network.known_hosts.write_text(f"{host.address} {new_key(tmp_path / 'other')}")
    refused(on_hosts, host, f"ssh-keygen -R '{host.address}'")
    network.known_hosts.write_text("")
    refused(on_hosts, host, "ssh-keyscan")
    (tmp_path / "config").write_text("UserKnownHostsFile none\nStrictHostKeyChecking no")
    config = {"ssh_config": str(tmp_path / "config"), "known_hosts": None}
    refused(on_hosts, host, "turns host key checks off", **config)


@slow
def test_no_sudo_is_named(network, on_hosts):
    (host,) = network.add(gpus=[L4], sudo=False)
    refused(on_hosts, host, "sudo with no password", allow_install=True)


@slow
def test_a_full_disk_is_named(network, on_hosts):
    (host,) = network.add(faults={"small-disk": ""})
    refused(on_hosts, host, "is full. Free some space, or point target.folder")


@pytest.mark.long
@slow
def test_the_config_the_agent_and_a_jump_host_are_honoured(
    network, on_hosts, tmp_path, monkeypatch
):
    gateway, inner = network.add(2)
    inner.cut_off(network.address)
    assert on_hosts(hosts=f"user@{inner.address}", jump=f"user@{gateway.address}").torn_down

    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh" / "known_hosts").write_text(network.known_hosts.read_text())
    (tmp_path / ".ssh" / "config").write_text(
        f"Host inner\n HostName {inner.address}\n ProxyJump gateway\n"
        f"Host gateway\n HostName {gateway.address}\nHost *\n User user\n"
    )
    socket = network.folder / "agent"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_for(socket.exists)
            sh("ssh-add", network.key)
            result = on_hosts(hosts="inner", key=None, known_hosts=None, ssh_config=None)
        finally:
            agent.terminate()
    assert [node.name for node in result.nodes] == ["inner"]
    assert not gateway.ours.exists()


@slow
def test_one_host_under_two_names_is_refused(network, on_hosts):
    (host,) = network.add()
    refused(on_hosts, host, "the same host", hosts=[f"user@{host.address}{p}" for p in ("", ":22")])
    assert os.listdir(host.disk / "home/user") == []  # noqa: PTH208


FACTS = {
    "addresses": "127.0.0.1@lo 10.0.0.5@eth0 10.9.0.5@ib0",
    "reached_at": "10.0.0.5",
    "default_address": "10.0.0.5",
}


@pytest.mark.parametrize(
    ("given", "facts", "expected"),
    [
        ({}, {}, ("10.0.0.5", "eth0")),
        ({}, {"reached_at": "127.0.0.1"}, ("10.0.0.5", "eth0")),
        ({"address": "10.9.0.5"}, {}, ("10.9.0.5", "ib0")),
        ({"interface": "ib0"}, {}, ("10.9.0.5", "ib0")),
        ({"address": "10.1.1.1", "interface": "x"}, {"addresses": ""}, ("10.1.1.1", "x")),
    ],
)
def test_the_address_for_peers(given, facts, expected):
    assert peer_address(Host(host="public.example", **given), FACTS | facts, False) == expected


def test_an_address_that_the_host_lacks_is_refused():
    with pytest.raises(GpuflowError, match=r"Its addresses are .*10\.9\.0\.5"):
        peer_address(Host(host="a", address="10.1.1.1"), FACTS, False)
