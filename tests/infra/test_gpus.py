from typing import NamedTuple

import pytest

from gpuflow.core import GpuflowError
from gpuflow.infra.remote.node import Role
from gpuflow.infra.setup.verify import Finding, _divide_gpus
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
