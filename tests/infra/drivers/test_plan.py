from dataclasses import replace

import pytest

from gpuflow.core import GpuflowError
from gpuflow.infra.setup.drivers.facts import Facts
from gpuflow.infra.setup.drivers.plan import package_manager, plan_for, torch_backend

SYSTEMS = {
    ("ubuntu", "22.04"): ("ubuntu2204", "apt"),
    ("ubuntu", "24.04"): ("ubuntu2404", "apt"),
    ("debian", "12"): ("debian12", "apt"),
    ("ol", "8.10"): ("rhel8", "dnf"),
    ("ol", "9.6"): ("rhel9", "dnf"),
    ("rocky", "8.10"): ("rhel8", "dnf"),
    ("rocky", "9.6"): ("rhel9", "dnf"),
}
GPUS = {
    "M60": (0x13F2, "proprietary", "cu126"),
    "P100": (0x15F8, "proprietary", "cu126"),
    "P4": (0x1BB3, "proprietary", "cu126"),
    "V100": (0x1DB1, "proprietary", "cu126"),
    "T4": (0x1EB8, "open", None),
    "A100": (0x20B0, "open", None),
    "A10G": (0x2237, "open", None),
    "H100": (0x2330, "open", None),
    "L4": (0x27B8, "open", None),
    "B200": (0x2901, "open", None),
    "RTX PRO 6000": (0x2BB5, "open", None),
}
V100, H100, B200 = ((GPUS[name][0],) for name in ("V100", "H100", "B200"))
BARE = Facts("ubuntu", "24.04", kernel="6.8.0-31-generic", gpus=H100)


def running(version, **changes):
    state = {"installed": version, "smi_output": version, "smi_exit": 0, "loaded": True}
    state |= {"headers": True, "module": True, "open_module": True, "nouveau_blocked": True}
    return replace(BARE, **state | changes)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("system", "version"), SYSTEMS)
def test_a_bare_node_gets_the_branch_and_flavour_for_its_gpu(system, version, gpu):
    (repository, manager), (device, flavour, backend) = SYSTEMS[system, version], GPUS[gpu]
    bare = replace(BARE, system=system, version=version, gpus=(device,), nouveau=True)
    assert plan_for(bare).steps == (("headers",),)
    assert plan_for(replace(bare, headers=True)).steps == (
        ("repository", repository, system),
        ("driver", "580", flavour),
        ("module",),
        ("nouveau",),
    )
    assert (package_manager(bare), torch_backend(bare)) == (manager, backend)


REINSTALL = "repository remove-driver driver module"
CASES = {
    "no GPU": (replace(BARE, gpus=()), ""),
    "a fit driver": (running("580.95.05"), ""),
    "an older driver that fits": (running("535.1", open_module=False), ""),
    "a fit driver on a system that we cannot install on": (running("590.1", system="arch"), ""),
    "a fit driver with Secure Boot": (running("580.1", secure_boot=True), ""),
    "a GPU that is not on the PCI bus": (running("580.1", gpus=()), ""),
    "too old": (running("470.1"), REINSTALL),
    "too old for Blackwell": (running("550.1", gpus=B200, smi_exit=6), REINSTALL),
    "the open module on a V100": (running("580.1", gpus=V100, smi_exit=6), REINSTALL),
    "too new for a V100": (running("590.1", gpus=V100, smi_exit=9, open_module=False), REINSTALL),
    "proprietary on Blackwell": (
        running("580.1", gpus=B200, smi_exit=6, open_module=False),
        REINSTALL,
    ),
    "upgraded and not rebooted": (running("580.2", smi_exit=18), "reboot"),
    "installed and not loaded": (running("580.1", smi_exit=9), "reboot"),
    "no module for this kernel": (running("580.1", smi_exit=9, module=False), "module"),
    "nor headers": (running("580.1", smi_exit=9, module=False, headers=False), "headers"),
    "a new kernel waits": (replace(BARE, newest_kernel="6.8.0-90-generic"), "reboot"),
    "nouveau is back": (
        running("580.1", smi_exit=9, nouveau=True, nouveau_blocked=False),
        "nouveau",
    ),
    "NVSwitch": (running("580.1", nvswitch=True), "repository fabric-manager start-fabric-manager"),
    "Fabric Manager of another version": (
        running("580.2", nvswitch=True, fabric_manager="580.1"),
        "repository fabric-manager start-fabric-manager",
    ),
    "Fabric Manager is stopped": (
        running("580.1", nvswitch=True, fabric_manager="580.1"),
        "start-fabric-manager",
    ),
    "Fabric Manager runs": (running("580.1", nvswitch=True, fabric_manager_active=True), ""),
    "eight B200s": (
        running("580.1", gpus=B200 * 8),
        "repository fabric-manager subnet-manager start-fabric-manager",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_only_what_is_needed_is_planned(case):
    facts, expected = CASES[case]
    plan = plan_for(facts)
    assert [step[0] for step in plan.steps] + ["reboot"] * plan.reboot == expected.split()


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        (replace(BARE, version="20.04"), "not on ubuntu 20.04"),
        (replace(BARE, secure_boot=True), "Secure Boot"),
        (replace(BARE, gpus=(0x102D,)), "too old for PyTorch"),
        (running("580.1", smi_exit=15), "fallen off the bus"),
    ],
)
def test_what_no_step_can_mend_is_refused(facts, message):
    with pytest.raises(GpuflowError, match=message):
        plan_for(facts)


def test_torch_follows_the_driver_that_stays():
    assert torch_backend(running("550.1")) == "cu126"
    assert torch_backend(running("570.1", gpus=B200)) == "cu128"
    assert torch_backend(running("470.1")) is None
    assert torch_backend(replace(BARE, gpus=())) is None
