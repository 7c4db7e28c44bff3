"""Runs Slurm's commands on the login node, which is this machine or is reached over SSH."""

from __future__ import annotations

import asyncio
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuflow.core.errors import GpuflowError, NoCapacity, TryAgain
from gpuflow.core.job.targets import node_name
from gpuflow.infra.remote.connect import Route
from gpuflow.infra.remote.local import LocalNode
from gpuflow.infra.remote.node import COMMAND_SECONDS, Completed, Node, Role
from gpuflow.infra.remote.ssh import SshNode

_BEGIN = "gpuflow's output begins\n"
# A job inherits sbatch's variables, which may hold credentials or those of another allocation.
_CLEAN = """
exec env -i PATH="$PATH" HOME="$HOME" USER="$(id -un)" TERM="${TERM:-dumb}" LANG="${LANG:-C}" \\
    ${SLURM_CONF:+SLURM_CONF="$SLURM_CONF"} \\
    ${SLURM_CONF_SERVER:+SLURM_CONF_SERVER="$SLURM_CONF_SERVER"} \\
    ${LD_LIBRARY_PATH:+LD_LIBRARY_PATH="$LD_LIBRARY_PATH"} "$@"
"""
_TRANSIENT = re.compile(
    r"timed out|Unable to contact|Connection refused|Zero Bytes|temporarily|Communication conn"
    r"|in standby mode|Unexpected message"
)
_NO_CAPACITY = {
    r"node configuration is not available|Invalid generic resource|More processors requested"
    r"|Memory specification can not|Node count specification|not available now": "No node of that "
    "partition has so much. Lower target.nodes, gpus, cpus or memory, or correct target.gpu.",
    r"Max\w*Submit": "Wait until some of your other jobs have ended.",
}
_REMEDIES = {
    r"[Ii]nvalid partition|partition specified": "Correct target.partition. `sinfo` lists them.",
    r"Invalid account": "Correct target.account.",
    r"Invalid qos": "Correct target.qos.",
    r"time limit|Time limit|WallDuration": "Set target.time to what the partition allows. The job "
    "is queued again as often as it needs.",
    r"No such file|not found|configuration source": "Run gpuflow on a login node, or name one in "
    "target.login.",
}


@dataclass(frozen=True)
class Listed:
    id: str
    name: str
    state: str
    reason: str


class _RoundRobin(SshNode):
    """A node whose name may stand for several login nodes, any of which will do."""

    def _require_same(self) -> None:
        return


class Login:
    def __init__(self, settings: Mapping[str, Any], run_id: str) -> None:
        self._settings, self._run_id, self._reaching = settings, run_id, asyncio.Lock()
        self.is_here, self.root = not settings["login"], ""
        if self.is_here:
            self.node: Node = LocalNode(Path("login"), Role(is_login=True))
        else:
            route = Route(
                *(settings[key] for key in ("login", "key", "known_hosts", "ssh_config", "jump"))
            )
            name = node_name(settings["login"])
            self.node = _RoundRobin(name, Role(is_login=True), route, settings["folder"], run_id)

    async def reach(self) -> Node:
        """Connect to the login node, and set `root` to our folder there."""
        node = self.node
        async with self._reaching:
            if self.root:
                return node
            if isinstance(node, SshNode):
                await node.reach()
                base = posixpath.dirname(node.root)
            else:
                base = str(Path.home() / Path(self._settings["folder"]).expanduser())
            self.root = f"{base}/slurm"
            node.folder, node.tool_cache = f"{self.root}/runs/{self._run_id}", f"{self.root}/cache"
        return node

    def close(self) -> None:
        if isinstance(self.node, SshNode):
            self.node.close()

    async def run(
        self, argv: Sequence[str], stdin: bytes = b"", timeout: float = COMMAND_SECONDS
    ) -> Completed:
        done = await (await self.reach()).run(
            self.wrapped(argv, _BEGIN), stdin=stdin, timeout=timeout
        )
        # What a login shell has printed comes first.
        return Completed(
            done.code, *(each.split(_BEGIN, 1)[-1] for each in (done.stdout, done.stderr))
        )

    def wrapped(self, argv: Sequence[str], marker: str = "") -> list[str]:
        """Wrap a command in a shell: over SSH a login shell, as only that may find Slurm."""
        shell = ["sh", "-c"] if self.is_here else ["bash", "-lc"]
        return [*shell, f'printf %s "$1"; printf %s "$1" >&2; shift{_CLEAN}', "sh", marker, *argv]

    async def ask(self, *argv: str, stdin: bytes = b"") -> str:
        """Run a Slurm command and return its output. A failure raises the error of its kind."""
        if not (done := await self.run(argv, stdin)).code:
            return done.stdout or done.stderr
        where = self._settings["login"] or "this machine"
        said = f"{argv[0]} has failed on {where}: {done.last_lines(5)}"
        if done.code < 0 or _TRANSIENT.search(done.stderr):
            raise TryAgain(said)
        for kind, table in ((NoCapacity, _NO_CAPACITY), (GpuflowError, _REMEDIES)):
            for pattern, remedy in table.items():
                if re.search(pattern, done.stderr):
                    raise kind(f"{said}\n{remedy}")
        raise GpuflowError(said)

    async def who(self) -> str:
        """Return the user and the cluster, since another's queue says nothing about our job."""
        settings = await self.ask("scontrol", "show", "config")
        cluster = re.search(r"(?m)^ClusterName\s*= (.*)", settings)
        return f"{(await self.ask('id', '-un')).strip()} on {cluster and cluster[1]}"

    async def jobs(self, name: str) -> list[Listed]:
        """List the user's jobs of that name, oldest first, including those that just ended."""
        options = "--noheader", "--all", "--me", "--states=all", f"--name={name}"
        lines = (await self.ask("squeue", *options, "--format=%i|%j|%T|%r")).splitlines()
        found = [Listed(*line.split("|", 3)) for line in lines if f"|{name}|" in line]
        return sorted(found, key=lambda each: int(each.id))
