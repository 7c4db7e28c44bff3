"""Carries out driver plans until a node's facts call for no more."""

from __future__ import annotations

from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.progress import note
from gpuflow.core.units import duration
from gpuflow.infra.remote.commands import disk_full, run_as_root, script
from gpuflow.infra.remote.node import Node
from gpuflow.infra.setup.drivers.facts import Facts, read_facts
from gpuflow.infra.setup.drivers.plan import DriverPlan, Step, package_manager, plan_for
from gpuflow.training.formats.files import is_out_of_space

LOCK_SECONDS = 600
_STEP_SECONDS = 3600
_LOCK_TIMED_OUT = 75
_MAX_ROUNDS = 12
_NETWORK_FAULTS = ("Failed to fetch", "Temporary failure", "Curl error", "Failed to download")


async def install(node: Node, facts: Facts) -> None:
    """Do all that can be done before a reboot."""
    plan = await _converge(node, facts, rebooting=False)
    note(f"{node.name}: {plan.reason}")


async def reboot_as_needed(node: Node) -> None:
    """Reboot, and repair what then shows, until the driver works."""
    boot = node.machine
    plan = await _converge(node, await read_facts(node), rebooting=True)
    note(
        f"{node.name}: {'rebooted' if node.machine != boot else 'no reboot needed'}; {plan.reason}"
    )


async def _converge(node: Node, facts: Facts, rebooting: bool) -> DriverPlan:
    seen: list[Facts] = []
    while True:
        try:
            plan = plan_for(facts)
        except GpuflowError as error:
            raise GpuflowError(f"{node.name}: {error}") from None
        if not plan.steps and not (plan.reboot and rebooting):
            return plan
        # The same facts would lead to the same steps, and those to the same facts.
        if facts in seen or len(seen) > _MAX_ROUNDS:
            raise GpuflowError(
                f"{node.name}: {plan.reason}, and trying to repair that changed nothing. "
                f"nvidia-smi says: {facts.smi_output}\nSee `sudo dmesg | grep -i nvidia` there."
            )
        seen.append(facts)
        _require_permission(node, plan, facts)
        if plan.reboot:
            note(f"{node.name}: rebooting, because {plan.reason}")
            await node.reboot()
        for step in plan.steps:
            await run_step(node, facts, step)
        facts = await read_facts(node)


def _require_permission(node: Node, plan: DriverPlan, facts: Facts) -> None:
    if plan.steps and not node.role.may_install:
        raise GpuflowError(
            f"{node.name}: {plan.reason}. Fix that yourself, set target.allow_install and "
            "target.allow_reboot to let gpuflow do it, or set target.gpus to 0 to use the CPU."
        )
    # Replacing a driver that runs would leave the host's GPUs unusable until it is rebooted.
    replaces = facts.loaded and ("remove-driver",) in plan.steps
    if (plan.reboot or replaces) and not node.role.may_reboot:
        own_way = "Replace the driver" if replaces else "Reboot it"
        raise GpuflowError(
            f"{node.name} needs a reboot, because {plan.reason}. "
            f"{own_way} yourself, or set target.allow_reboot."
        )


async def run_step(node: Node, facts: Facts, step: Step) -> None:
    argv = ["env", f"LOCK_SECONDS={LOCK_SECONDS}", "sh", "-s", "--", *step]
    what = step[0].replace("-", " ") if step[0].startswith(("compiler", "container-")) else "driver"
    note(f"{node.name}: step {' '.join(step)}")
    stdin = script(f"driver_{package_manager(facts)}.sh") + script("driver_steps.sh")
    result = await run_as_root(node, argv, f"install a {what}", stdin=stdin, timeout=_STEP_SECONDS)
    if not result.code:
        return
    said = result.last_lines(45)
    if is_out_of_space(said) or "enough free space" in said:
        raise disk_full(node, "/usr and /var")
    if result.code == _LOCK_TIMED_OUT:
        raise GpuflowError(
            f"{node.name}: another program, such as unattended-upgrades, has held the package "
            f"lock for {duration(LOCK_SECONDS)}. Let it finish or stop it, then resume.\n"
            f"{result.last_lines(3)}"
        )
    kind = TryAgain if any(fault in said for fault in _NETWORK_FAULTS) else GpuflowError
    raise kind(f"{node.name}: the {what} step `{step[0]}` failed:\n{said}")
