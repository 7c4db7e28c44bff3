"""Plans, creates and deletes a workspace. Its description and Pulumi's state lie in a store."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from gpuflow.core.errors import BadInput, GpuflowError, TryAgain
from gpuflow.core.home import gpuflow_home
from gpuflow.core.job.workspace import Workspace
from gpuflow.core.progress import note
from gpuflow.core.store import keys, open_store, require_writable
from gpuflow.infra.pulumi.passphrase import passphrase
from gpuflow.infra.pulumi.resources import Resource
from gpuflow.infra.pulumi.stack import PulumiFailed, Stack
from gpuflow.infra.targets.billing.accounts import Session, require_sdk
from gpuflow.infra.targets.billing.errors import diagnostics
from gpuflow.infra.targets.billing.vendor import Vendor
from gpuflow.infra.targets.machines import aws, gcp
from gpuflow.infra.targets.schedulers import databricks
from gpuflow.infra.workspace.program import (
    ACCOUNT_HOSTS,
    SCHEMA,
    VOLUME,
    Program,
    catalog_of,
    sign_in_of,
)
from gpuflow.training.formats.files import digest_of, dump_versioned, load_versioned

_FORMAT = 1
_SECONDS = 3600
_CLOUDS: dict[str, Vendor] = {"aws": aws.CLOUD, "gcp": gcp.CLOUD}
_MACHINES = {"aws": "g4dn.xlarge", "gcp": "g2-standard-4"}
# What Databricks says while a new role, binding or assignment has yet to reach it.
_TOO_SOON = re.compile(
    "(?i)failed credential validation|failed storage configuration validation"
    "|does not have (READ|WRITE|LIST) permissions|failed to access cloud storage"
    "|failed to get credentials|no metastore assigned|self-assuming"
)
_TRIES, _PAUSE_SECONDS = 8, 20
_SIGN_IN = {
    "aws": "Set DATABRICKS_CLIENT_ID and DATABRICKS_CLIENT_SECRET to those of a service principal "
    "that is an account admin.",
    "gcp": "Make service_account an admin of the Databricks account, and see that you have "
    "Service Account Token Creator on it.",
}


class WorkspaceStack:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._store = workspace, open_store(workspace.store)
        self._key = keys.of_workspace(workspace.name, keys.RECORD)
        self._state_key = keys.of_workspace(workspace.name, keys.PULUMI_STATE)
        name, scope = f"workspace_{workspace.name}", digest_of(self._store.location)
        self._stack = Stack(self._store, name, self._state_key, scope=scope)

    def exists(self) -> bool:
        """Return whether the workspace exists. Raise if it was made from another description."""
        if (data := self._store.read(self._key)) is None:
            return False
        stored = load_versioned(data, _FORMAT, self._store.url(self._key))
        for name, value in self._description().items():
            if stored.get(name, value) != value:
                raise BadInput(
                    f"{name}: the workspace {self._workspace.name} was created with "
                    f"{stored[name]!r}, and cannot be changed. Put that back, or use another name."
                )
        return True

    def create(self) -> dict[str, Any]:
        """Create whatever part of the workspace is missing. Return a job's `target` for it."""
        with self._alone():
            require_writable(self._store)
            self.exists()
            resources = Program(self._workspace, self._look_up()).resources
            self._store.write(self._key, dump_versioned(self._description(), _FORMAT))
            try:
                self._up(resources)
            finally:
                self._stack.require_stored()
            state = self._stack.deployment()
        (host,) = [
            r["outputs"]["workspaceUrl"]
            for r in state["resources"]
            if r["urn"].endswith("MwsWorkspaces::workspace")
        ]
        return {
            "kind": "databricks",
            "cloud": self._workspace.cloud,
            "host": host,
            "volume": f"/Volumes/{catalog_of(self._workspace)}/{SCHEMA}/{VOLUME}",
            "machine": _MACHINES[self._workspace.cloud],
        }

    def delete(self) -> None:
        async def destroy() -> None:
            if await self._stack.exists():
                unknown = self._cut_off()
                await self._stack.destroy(passphrase(), _SECONDS)
                if unknown:
                    note(unknown)
            await self._stack.forget()

        with self._alone(), self._explained("delete"):
            self._look_up()
            asyncio.run(destroy())
            self._store.delete(self._key)

    @retry(
        retry=retry_if_exception_type(TryAgain),
        stop=stop_after_attempt(_TRIES),
        wait=lambda _: _PAUSE_SECONDS,
        before_sleep=lambda _: note(
            "Databricks cannot use what is new yet, so this waits a little"
        ),
        reraise=True,
    )
    def _up(self, resources: list[Resource]) -> None:
        with self._explained("create"):
            asyncio.run(self._stack.up(resources, passphrase(), _SECONDS))

    def _description(self) -> dict[str, Any]:
        return self._workspace.model_dump(mode="json", exclude={"store"})

    def _look_up(self) -> dict[str, str]:
        """Look up the ids that the program needs, which also proves both sign-ins."""
        workspace, cloud = self._workspace, _CLOUDS[self._workspace.cloud]
        require_sdk(databricks.PLATFORM)
        place = {"kind": cloud.kind, "region": workspace.region, "project": workspace.project or ""}
        try:
            (session := Session(cloud, place)).call_now(lambda account: account.sign_in())
        except GpuflowError as error:
            raise BadInput(str(error)) from None
        account = session.call_now(lambda each: each.place.get("account", ""))
        return {"aws account": account, "metastore": self._metastore()}

    def _metastore(self) -> str:
        from databricks.sdk import AccountClient

        workspace = self._workspace
        try:
            client = AccountClient(
                host=ACCOUNT_HOSTS[workspace.cloud],
                account_id=workspace.account_id,
                **sign_in_of(workspace),
            )
            found = [each for each in client.metastores.list() if each.region == workspace.region]
        except (ValueError, OSError) as error:
            raise BadInput(
                f"The Databricks account cannot be used: {error}\n{_SIGN_IN[workspace.cloud]}"
            ) from None
        return str(found[0].metastore_id) if found else ""

    def _cut_off(self) -> str:
        pending = self._stack.deployment().get("pending_operations", ())
        names = [p["resource"]["urn"].split("::", 2)[2] for p in pending if p["type"] == "creating"]
        return "".join(
            f"\nThe creation of {name} was cut off, so it may exist and be unknown here. If it "
            "does, delete it in its console."
            for name in names
        )

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (PulumiFailed, TimeoutError) as failure:
            said = diagnostics(str(failure)) or "it has taken an hour"
            kind = TryAgain if verb == "create" and _TOO_SOON.search(said) else GpuflowError
            raise kind(
                f"Pulumi could not {verb} all of {self._workspace.name}: {said}{self._cut_off()}\n"
                f"What is done is recorded. Give the same command again to {verb} the rest."
            ) from None

    @contextmanager
    def _alone(self) -> Iterator[None]:
        lock = gpuflow_home() / "pulumi" / f"workspace_{self._workspace.name}.lock"
        try:
            with FileLock(lock, timeout=0):
                yield
        except Timeout:
            raise BadInput(f"Another command is working on {self._workspace.name}") from None
