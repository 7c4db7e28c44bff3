import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from gpuflow.core import GpuflowError
from gpuflow.infra.remote.commands import runner_archive
from gpuflow.infra.remote.node import Role
from gpuflow.infra.setup.verify import Finding, _divide_gpus, _require_triton, _stragglers
from gpuflow.training.runner.machine import visible_gpus


class Placed(NamedTuple):
    name: str
    machine: str
    role: Role


def divide(machines, gpus, wanted=None):
    findings = {
        Placed(f"node-{index}", machine, Role(wanted)): Finding(
            list(range(gpus[machine])), "no GPU is visible"
        )
        for index, machine in enumerate(machines)
    }
    _divide_gpus(findings)
    return [finding.gpus for finding in findings.values()]


def test_nodes_on_one_machine_divide_its_gpus_or_take_turns():
    assert divide("aa", {"a": 4}) == [[0, 1], [2, 3]]
    assert divide("aa", {"a": 4}, wanted=1) == [[0], [1]]
    assert divide("aaa", {"a": 2}) == [[0], [1], [0]]
    assert divide("ab", {"a": 1, "b": 2}) == [[0], [0, 1]]
    assert divide("aa", {"a": 0}) == [[], []]


def test_missing_gpus_are_never_made_up_for_by_the_cpu():
    with pytest.raises(GpuflowError, match="asks for 2 GPUs on its machine, which has 0"):
        divide("aa", {"a": 0}, wanted=1)
    with pytest.raises(GpuflowError, match="node-1 has no GPU"):
        divide("ab", {"a": 1, "b": 0})


@pytest.mark.parametrize(
    ("visible", "uuids"),
    [(None, ["GPU-a", "GPU-b"]), ("1", ["GPU-b"]), ("GPU-a", ["GPU-a"]), ("", [])],
)
def test_cuda_visible_devices_is_honoured(tmp_path, monkeypatch, visible, uuids):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '0, GPU-a, 580.1, L4'; echo '1, GPU-b, 580.1, L4'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu["uuid"] for gpu in visible_gpus()["gpus"]] == uuids


def warnings_for(*flops, links=(None,) * 3, shared=False):
    findings = {
        f"node-{at}": Finding(
            [{"index": str(i)} for i in range(len(own))], flops=[t * 1e12 for t in own], link=link
        )
        for at, (own, link) in enumerate(zip(flops, links, strict=False))
    }
    return [text.partition(". All")[0] for text in _stragglers(findings, shared)]


def test_a_gpu_that_is_far_behind_its_peers_is_named():
    assert warnings_for([700, 690], [710, 300]) == [
        "Warning: GPU 1 of node-1 multiplies matrices at 300 TFLOP/s, and its peers at 700 TFLOP/s"
    ]
    assert len(warnings_for([700], [300])) == 1
    assert not warnings_for([700, 560], [720, 640])
    assert not warnings_for([300])
    assert not warnings_for([700], [300], shared=True)


def test_a_node_whose_link_is_far_behind_is_named():
    (warning,) = warnings_for([], [], [], links=[9e8, 1e7, 1.1e9])
    assert "node-1 reaches its neighbours at 10" in warning
    assert not warnings_for([], [], [], links=[9e8, 5e8, 1.1e9])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_triton_kernel_runs_from_the_archive_that_nodes_get(tmp_path, device):
    (archive := tmp_path / "runner.pyz").write_bytes(runner_archive())
    code = "from gpuflow_training.trainer.check import *\n"
    code += f"assert not (problem := triton_problem(torch.device({device!r}))), problem"
    # With no GPU, Triton's interpreter runs it.
    env = {"PYTHONPATH": str(archive), "TRITON_INTERPRET": str(int(device == "cpu"))}
    subprocess.run([sys.executable, "-c", code], env=os.environ | env, check=True)


def test_a_kernel_that_cannot_be_built_stops_the_job():
    findings = {Placed("node-0", "a", Role()): Finding(triton_problem="Failed to find C compiler")}
    with pytest.raises(GpuflowError, match=r"Failed to find C compiler.*train.compile to false"):
        _require_triton(findings)
