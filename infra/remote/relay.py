"""Carries out a runner's calls to the store, for a node that cannot reach it."""

from __future__ import annotations

import base64
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpuflow.core import errors
from gpuflow.core.concurrency import to_thread_shielded
from gpuflow.core.home import scratch_folder
from gpuflow.core.progress import note
from gpuflow.core.store import Store
from gpuflow.infra.remote.commands import put_stored
from gpuflow.infra.remote.node import Node
from gpuflow.training.formats.grant import Grant
from gpuflow.training.formats.launch import StoreKeys

_READING, _WRITING = ("read", "download"), ("write", "upload", "delete")


@dataclass
class RelayServer:
    store: Store
    keys: StoreKeys
    # Raises Superseded if the run has another owner by now.
    confirm: Callable[[], None]
    # For a node whose access to the bucket is running out.
    new_grant: Callable[[], Grant] | None
    _can_sign: bool = True

    async def answer(self, node: Node, request: dict[str, Any]) -> dict[str, Any]:
        """Carry out a runner's request. Errors go into the reply, unless the link itself fails."""
        reply = {"id": request["id"]}
        try:
            return reply | {"result": await self._carry_out(node, request)}
        except (errors.Superseded, errors.NodeLost, errors.Unreachable):
            raise
        except FileNotFoundError as error:
            return reply | {"missing": str(error)}
        except (errors.GpuflowError, OSError) as error:
            is_transient = isinstance(error, errors.TryAgain | OSError) and not errors.is_disk_full(
                error
            )
            text = errors.describe(error).removeprefix(f"{node.name}: ")
            return reply | {
                "failure": {"text": text, "cause": "transient" if is_transient else "permanent"}
            }

    async def _carry_out(self, node: Node, request: dict[str, Any]) -> Any:
        store, method, key = self.store, request["method"], request["key"]
        if method == "grant" and self.new_grant:
            await to_thread_shielded(self.confirm)
            return asdict(await to_thread_shielded(self.new_grant))
        # The user's code runs on the node, so its word must not reach other runs' keys.
        may_use = self.keys.scope.may_read if method in _READING else self.keys.scope.may_write
        # A listing would give away the checksums by which other jobs' shards can be read.
        if method not in (*_READING, *_WRITING) or not may_use(f"{key}/"):
            raise errors.GpuflowError(f"it may not {method} {key}")
        match method:
            case "read":
                data = await to_thread_shielded(store.read, key)
                return None if data is None else base64.b64encode(data).decode()
            case "write":
                data = base64.b64decode(request["data"])
                return await to_thread_shielded(self._write, key, data)
            case "download":
                if request["takes_url"] and (url := await self._signed_url(node, key)):
                    return url
                return await put_stored(node, store, key, request["path"])
            case "upload":
                with scratch_folder() as folder:
                    await node.get(request["path"], path := folder / "file")
                    return await to_thread_shielded(self._upload, path, key)
        return await to_thread_shielded(store.delete_as_owner, key, self.confirm)

    def _write(self, key: str, data: bytes) -> None:
        """Store a file by an exclusive create, which cannot harm what a later owner has stored.

        A check of the lease is not enough alone: the laptop may be closed just after it, or in
        the middle of an upload. Only a call that the runner repeats has to overwrite.
        """
        if not self.store.create_as_owner(key, data, self.confirm):
            self.confirm()
            self.store.write(key, data)

    def _upload(self, path: Path, key: str) -> None:
        """Store a local file, with the same care as `_write`."""
        self.confirm()
        if not self.store.create_from(path, key):
            self.confirm()
            self.store.take(path, key)

    async def _signed_url(self, node: Node, key: str) -> str | None:
        if node.is_controller or not self._can_sign or not key.startswith(f"{self.keys.shards}/"):
            return None
        try:
            return await to_thread_shielded(self.store.signed_url, key)
        except errors.GpuflowError as error:
            if self._can_sign:
                note(f"Shards go through this machine, which cannot sign URLs: {error}")
            self._can_sign = False
            return None
