"""Nodes of a scheduler's job that wait for each other, and what they find on their machines."""

import errno
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuflow.training.formats.reports import Heartbeat, ReportWriter
from gpuflow.training.formats.storage import FolderStorage
from gpuflow.training.runner import machine
from gpuflow.training.runner.diagnosis import Failure
from gpuflow.training.runner.meeting import Meeting
from gpuflow.training.runner.peers import listen, reachable
from gpuflow.training.runner.programs import Programs


def test_a_queued_node_is_waited_for_and_one_that_is_cut_off_for_minutes(tmp_path):
    store, now, notes = FolderStorage(tmp_path), [0], []
    nodes = [SimpleNamespace(name=name) for name in "ab"]
    launch = SimpleNamespace(nodes=nodes, keys=SimpleNamespace(attempt="jobs/1"))
    host = SimpleNamespace(rank=0, now=lambda: now[0])
    meeting = Meeting(launch, host, store, SimpleNamespace(note=notes.append))

    def wait(seconds, started):
        for _ in range(seconds // 30):
            now[0] += 30
            for name in started:
                ReportWriter(store, "jobs/1", name).store(Heartbeat(now[0]))
            meeting.keep_waiting("b did not connect")

    wait(3600, started="a")
    assert notes == []
    with pytest.raises(Failure, match=r"(?s)b did not connect.*NetworkPolicy") as failure:
        wait(300, started="ab")
    assert (failure.value.cause, notes[0]) == ("permanent", "Still waiting: b did not connect")


def test_the_leader_listens_in_both_families_where_the_machine_has_both():
    with listen("", 0) as server:
        for address in ("127.0.0.1", *["::1"] * socket.has_dualstack_ipv6()):
            socket.create_connection((address, server.getsockname()[1])).close()
        seen = server.accept()[1][0]
    assert reachable([seen, "::ffff:10.0.0.7"], ["::ffff:10.0.0.2"]) == ["10.0.0.2", "10.0.0.7"]


def test_a_mig_slice_counts_as_a_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a, 580.1, NVIDIA A100'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1,MIG-2")
    assert [gpu["uuid"] for gpu in machine.visible_gpus()["gpus"]] == ["MIG-1", "MIG-2"]


def test_a_sites_interface_is_kept_and_with_no_compiler_torch_does_without_triton(
    tmp_path, monkeypatch
):
    def variables():
        launch = SimpleNamespace(nodes=[SimpleNamespace(processes=1)], number=1, env={})
        host = machine.NodeInfo(0, "", 0, 0, str(tmp_path), "", {})
        host.addresses, host.gpus = ["127.0.0.1"], ["GPU-a"]
        return Programs(launch, host, 0, [])._defaults()

    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    assert variables()["NCCL_SOCKET_IFNAME"] == "=lo"
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert "NCCL_SOCKET_IFNAME" not in variables()
    assert variables()["TORCH_DISABLE_NATIVE_JIT"] == "1"


def test_a_file_that_nfs_calls_stale_is_read_again(tmp_path, monkeypatch):
    (store := FolderStorage(tmp_path)).write("page", b"content")
    read = Path.read_bytes

    def fail_once(path):
        monkeypatch.setattr(Path, "read_bytes", read)
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(Path, "read_bytes", fail_once)
    assert store.read("page") == b"content"
