"""Builds a rented machine's boot script, and proves that its timer will end it."""

from __future__ import annotations

from importlib.resources.abc import Traversable

from gpuflow.core.errors import MustEnd
from gpuflow.infra.remote.commands import failure_of, run_as_root, script, with_variables
from gpuflow.infra.remote.node import Node

USER = "gpuflow"
# Where a machine's own fast disks are mounted.
SCRATCH = "/scratch"
_CHECK_SECONDS = 300


def boot_script(
    login_public: str, host_private: str, deadline: int, ender: str, *extras: str
) -> str:
    """Return a machine's boot script. The login comes last, so a login proves the rest is done."""
    parts = [
        with_variables("guest_timer.sh", DEADLINE=str(deadline), ENDER=ender),
        with_variables("guest_no_upgrades.sh"),
        *extras,
        with_variables("guest_login.sh", LOGIN_KEY=login_public, HOST_KEY=host_private),
    ]
    # Each in a shell of its own: after a failure we must still get in, to see it and say why.
    body = "".join(f"(\n{part})\n" for part in parts)
    return f"#!/bin/sh\nexec >>/var/log/gpuflow-boot.log 2>&1\nPATH=$PATH:/usr/sbin:/sbin\n{body}"


def python_ender(source: Traversable, *arguments: str) -> str:
    # Oracle Linux 8 may have no python3, and always has the other.
    find = "python=$(command -v python3 || echo /usr/libexec/platform-python)"
    start = f'exec "$python" - "$1" {" ".join(arguments)}'
    return f"#!/bin/sh\n{find}\n{start} <<'PYTHON'\n{source.read_text()}PYTHON\n"


async def prove_timer(node: Node) -> None:
    if node.role.timer is None:
        return
    argv, stdin = ["sh", "-s", "--", str(node.role.timer)], script("guest_timer_check.sh")
    result = await run_as_root(node, argv, "check its timer", stdin=stdin, timeout=_CHECK_SECONDS)
    if result.code:
        raise MustEnd(
            f"{node.name} could not end itself at its deadline, so the run is torn down:\n"
            f"{result.last_lines()}"
        )


async def move_timer(node: Node) -> None:
    """Set the machine's shutdown timer to the time in its role."""
    argv, stdin = ["sh", "-s", "--", str(node.role.timer)], script("guest_timer_move.sh")
    result = await run_as_root(node, argv, "move its timer", stdin=stdin)
    if result.code:
        raise failure_of(node, "moving its timer", result)


async def keep_disk(node: Node, seconds_early: float | None) -> None:
    """Have its timer stop it so long before the deadline, with its disk. None takes that back."""
    line = "rm -f $0" if seconds_early is None else f"echo {seconds_early:.0f} >$0"
    argv = ["sh", "-c", line, "/etc/gpuflow/signals/keep"]
    if (result := await run_as_root(node, argv, "set its timer")).code:
        raise failure_of(node, "setting its timer", result)


async def end_now(node: Node) -> None:
    """Tell the machine's timer to end the machine now, with the machine's own rights."""
    result = await run_as_root(node, ["touch", "/etc/gpuflow/signals/done"], "end the machine")
    if result.code:
        raise failure_of(node, "ending the machine", result)
