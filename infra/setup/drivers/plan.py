"""Decides from a node's facts what it needs next. Nothing here touches a node."""

from __future__ import annotations

from dataclasses import dataclass

from gpuflow.core.errors import GpuflowError
from gpuflow.infra.setup.drivers.facts import Facts, GpuGeneration, branch_of

# A long-term branch, the first for CUDA 13 and the last for Maxwell, Pascal and Volta.
BRANCH = 580
_OLDEST_FOR_CUDA_12 = 525
_OLDEST_FOR_BLACKWELL = 570
_SMI_MISMATCH = 18
_SMI_BROKEN_GPU = {14: "a corrupt infoROM", 15: "a GPU that has fallen off the bus"}
# B200 and B300 boards, whose switches do not show on the PCI bus.
_BLACKWELL_SXM = (range(0x2900, 0x2940), range(0x3180, 0x31C0))
_SXM_BOARD_GPUS = 8

_REPOSITORIES = {
    ("ubuntu", "22.04"): "ubuntu2204",
    ("ubuntu", "24.04"): "ubuntu2404",
    ("debian", "12"): "debian12",
    **{(system, release): f"rhel{release}" for system in ("ol", "rocky") for release in "89"},
}

# A step of driver_steps.sh, and its arguments.
Step = tuple[str, ...]


@dataclass(frozen=True)
class DriverPlan:
    """The next move: steps, after which the facts are read again, or a reboot, or nothing."""

    reason: str
    steps: tuple[Step, ...] = ()
    reboot: bool = False


def plan_for(facts: Facts) -> DriverPlan:
    """Decide what the node needs next for a working driver. Raise if no step could help."""
    if facts.smi_exit in _SMI_BROKEN_GPU:
        raise GpuflowError(f"nvidia-smi reports {_SMI_BROKEN_GPU[facts.smi_exit]}. Replace it.")
    if not facts.gpus and facts.smi_exit:
        return DriverPlan("no NVIDIA GPU")
    unfit = _why_unfit(facts)
    if not facts.smi_exit and not unfit:
        return _fabric_plan(facts)
    if GpuGeneration.KEPLER_OR_OLDER in facts.generations:
        raise GpuflowError("its GPU is too old for PyTorch. Set target.gpus to 0 to use the CPU.")
    if facts.secure_boot and (unfit or facts.smi_exit != _SMI_MISMATCH):
        raise GpuflowError(
            "Secure Boot is on, so a module that is built there would not load. "
            "Turn it off, or install a signed driver yourself."
        )
    if unfit or not facts.module:
        return _build_plan(facts, unfit)
    if facts.nouveau and not facts.nouveau_blocked:
        return DriverPlan("nouveau holds the GPU", (("nouveau",),))
    return DriverPlan(f"the driver {facts.installed} is installed and not running", reboot=True)


def package_manager(facts: Facts) -> str:
    return "dnf" if _repository(facts)[1].startswith("rhel") else "apt"


def torch_backend(facts: Facts) -> str | None:
    """Return the CUDA build of torch for this GPU and its driver, or None if PyPI's fits."""
    if not facts.gpus and facts.smi_exit:
        return None
    if GpuGeneration.MAXWELL_TO_VOLTA in facts.generations:
        return "cu126"
    if _why_unfit(facts) or branch_of(facts.driver) >= BRANCH:
        return None
    return "cu128" if GpuGeneration.BLACKWELL_OR_NEWER in facts.generations else "cu126"


def _why_unfit(facts: Facts) -> str | None:
    branch = branch_of(facts.driver)
    is_old = GpuGeneration.MAXWELL_TO_VOLTA in facts.generations
    is_new = GpuGeneration.BLACKWELL_OR_NEWER in facts.generations
    if not branch:
        return "it has no NVIDIA driver"
    if branch < (_OLDEST_FOR_BLACKWELL if is_new else _OLDEST_FOR_CUDA_12):
        return f"its driver {facts.driver} is too old"
    if facts.smi_exit and is_old and (branch > BRANCH or facts.open_module):
        return f"its GPU needs the proprietary module of branch {BRANCH} or older"
    if facts.smi_exit and is_new and not facts.open_module:
        return "its GPU needs the open module"
    return None


def _build_plan(facts: Facts, unfit: str | None) -> DriverPlan:
    reason = unfit or f"the driver has no module for the kernel {facts.kernel}"
    repository = _repository(facts)
    if not facts.headers:
        if facts.newest_kernel not in ("", facts.kernel):
            return DriverPlan(f"the kernel {facts.newest_kernel} has to boot first", reboot=True)
        return DriverPlan(reason, (("headers",),))
    steps: list[Step] = []
    if unfit:
        flavour = "proprietary" if GpuGeneration.MAXWELL_TO_VOLTA in facts.generations else "open"
        removal = [("remove-driver",)] if facts.installed else []
        steps += [repository, *removal, ("driver", str(BRANCH), flavour)]
    steps.append(("module",))
    if not facts.nouveau_blocked:
        steps.append(("nouveau",))
    return DriverPlan(reason, tuple(steps))


def _fabric_plan(facts: Facts) -> DriverPlan:
    """Plan for Fabric Manager, without which a machine with NVSwitch cannot use its GPUs."""
    sxm = [device for device in facts.gpus if any(device in ids for ids in _BLACKWELL_SXM)]
    needs_subnet_manager = len(sxm) >= _SXM_BOARD_GPUS
    if (
        not (facts.nvswitch or needs_subnet_manager)
        or facts.fabric_manager_active
        or facts.cuda_starts
    ):
        return DriverPlan(f"the driver {facts.driver} fits")
    steps: list[Step] = []
    if facts.fabric_manager != facts.driver:
        steps += [_repository(facts), ("fabric-manager", facts.driver)]
    if needs_subnet_manager:
        steps.append(("subnet-manager",))
    reason = f"its NVSwitch needs Fabric Manager {facts.driver} running"
    return DriverPlan(reason, (*steps, ("start-fabric-manager",)))


def _repository(facts: Facts) -> Step:
    for version in (facts.version, facts.version.partition(".")[0]):
        if name := _REPOSITORIES.get((facts.system, version)):
            return "repository", name, facts.system
    raise GpuflowError(
        f"gpuflow installs drivers on Ubuntu 22.04 and 24.04, Debian 12, and Oracle Linux or Rocky "
        f"8 and 9, not on {facts.system} {facts.version}. Install the driver {BRANCH} yourself."
    )
