"""Manages the Pulumi stack of a run or a workspace.

Pulumi works on a folder here, and its state is copied to the store whenever it changes. So any
store will do, teardown goes on through an outage, and Pulumi's own lock is not used.
"""

from __future__ import annotations

import asyncio
import json
import os
import pickle
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from gpuflow.core.concurrency import alongside, to_thread_shielded
from gpuflow.core.errors import GpuflowError
from gpuflow.core.home import gpuflow_home
from gpuflow.core.store import Store
from gpuflow.infra.pulumi.install import install_providers, providers_of, pulumi_root
from gpuflow.infra.pulumi.resources import Resource
from gpuflow.infra.remote.node import MARKER
from gpuflow.infra.remote.processes import end_marked

PROJECT = "gpuflow"
_COPY_SECONDS = 1.0
# The user's own settings, which would move or rename the state.
_FOREIGN = ("PULUMI_DIY_BACKEND_", "PULUMI_SELF_MANAGED_STATE_", "PULUMI_CONFIG_PASSPHRASE")


class PulumiFailed(Exception):
    """The message is all that Pulumi printed."""


@dataclass(frozen=True)
class Request:
    stack: str
    exists: bool
    cli_root: str | None
    # None destroys.
    resources: list[Resource] | None


class Stack:
    def __init__(
        self,
        store: Store,
        name: str,
        key: str,
        provider_env: Callable[[], dict[str, str]] = dict,
        scope: str = "",
    ) -> None:
        """Open a stack. `scope` keeps it apart from stacks of the same name in other stores."""
        self._store, self._name, self._key, self._provider_env = store, name, key, provider_env
        self._folder = gpuflow_home() / "pulumi" / (name + scope)
        self._backend = self._folder / ".pulumi"
        self._state = self._backend / "stacks" / PROJECT / f"{name}.json"
        # No real path, so that a reaper with another GPUFLOW_HOME finds the processes too.
        self._marker = Path("/gpuflow-pulumi", name + scope)
        self._is_current = False
        self._stored: bytes | None = None

    async def up(self, resources: list[Resource], passphrase: str, timeout: float) -> None:
        """Create or update the resources, or raise PulumiFailed or TimeoutError.

        No process of Pulumi's is left, however it ends.
        """
        await asyncio.to_thread(install_providers, providers_of(each.type for each in resources))
        await self._run(resources, passphrase, timeout)

    async def destroy(self, passphrase: str, timeout: float) -> None:
        await self._run(None, passphrase, timeout)

    async def exists(self) -> bool:
        await to_thread_shielded(self._lay_out)
        return self._state.exists()

    def deployment(self) -> dict[str, Any]:
        """Return the stack's state as the last operation has left it."""
        state = json.loads(self._state.read_bytes()) if self._state.exists() else {}
        return dict(state.get("checkpoint", {}).get("latest") or {})

    def require_stored(self) -> None:
        """Raise unless the store has the state, which untagged resources need to be found again."""
        self._copy_to_store()
        if self._state.exists() and self._state.read_bytes() != self._stored:
            raise GpuflowError(
                f"Pulumi's state could not be stored. Before you go on, copy {self._state} to "
                f"{self._store.url(self._key)}."
            )

    async def end_processes(self) -> None:
        """End Pulumi's plugins, which outlive a killed CLI in process groups of their own."""
        await to_thread_shielded(end_marked, self._marker, 0)

    async def forget(self) -> None:
        """Delete the state. Call this only once the cloud has confirmed that nothing is left."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._is_current, self._stored = True, None
        with suppress(GpuflowError, OSError):
            await to_thread_shielded(self._store.delete, self._key)

    async def _run(self, resources: list[Resource] | None, passphrase: str, timeout: float) -> None:
        await self.end_processes()
        await to_thread_shielded(self._lay_out)
        root = await to_thread_shielded(pulumi_root)
        request = Request(self._name, self._state.exists(), root, resources)
        try:
            async with asyncio.timeout(timeout):
                await alongside(self._work(request, passphrase), self._keep_copying())
        finally:
            await self.end_processes()
            await to_thread_shielded(self._copy_to_store)

    async def _work(self, request: Request, passphrase: str) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN)}
        ours = {
            MARKER: str(self._marker),
            "PULUMI_BACKEND_URL": f"file://{self._folder}",
            "PULUMI_CONFIG_PASSPHRASE": passphrase,
            "PULUMI_SKIP_UPDATE_CHECK": "true",
        }
        output = self._folder / "output"
        with output.open("wb") as file:
            worker = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "gpuflow.infra.pulumi.worker"),
                stdin=asyncio.subprocess.PIPE,
                stdout=file,
                stderr=file,
                cwd=self._folder,
                env=inherited | self._provider_env() | ours,
                # Ctrl-C is for the controller, and a second one must not cut a destroy short.
                start_new_session=True,
            )
        assert worker.stdin is not None
        try:
            worker.stdin.write(pickle.dumps(request))
            code = await worker.wait()
        finally:
            worker.stdin.close()
        if code:
            raise PulumiFailed(output.read_text(errors="replace") or f"error: exit code {code}")

    def _lay_out(self) -> None:
        if not self._is_current:
            # Another machine may have owned the run since this one last did.
            self._stored = self._store.read(self._key)
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._state.parent.mkdir(parents=True, exist_ok=True)
        (self._backend / "meta.yaml").write_text("version: 1\n")
        (self._folder / "Pulumi.yaml").write_text(f"name: {PROJECT}\nruntime: python\n")
        if not self._is_current and self._stored:
            self._state.write_bytes(self._stored)
        self._is_current = True
        # We hold the lease, and have ended every process that could hold one of these.
        shutil.rmtree(self._backend / "locks", ignore_errors=True)

    async def _keep_copying(self) -> NoReturn:
        while True:
            await asyncio.sleep(_COPY_SECONDS)
            await to_thread_shielded(self._copy_to_store)

    def _copy_to_store(self) -> None:
        # What a stale copy lacks is found by its tags.
        with suppress(GpuflowError, OSError):
            if (state := self._state.read_bytes()) != self._stored:
                self._store.write(self._key, state)
                self._stored = state
