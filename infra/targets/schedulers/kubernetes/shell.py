"""Runs the user's commands in a pod."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from typing import Any

from kubernetes import client
from kubernetes.stream import portforward, stream, ws_client

from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.units import duration
from gpuflow.infra.remote.node import COMMAND_SECONDS, Completed, Reader, Shell, Writer
from gpuflow.infra.remote.terminal import raw_terminal, show, terminal_type
from gpuflow.infra.targets.schedulers.kubernetes.api import Namespace
from gpuflow.infra.targets.schedulers.kubernetes.manifest import CONTAINER


@dataclass
class PodShell(Shell):
    name: str
    folder: str
    api: Namespace
    pod: str

    async def run(self, argv: Sequence[str], *, timeout: float = COMMAND_SECONDS) -> Completed:
        with closing(await asyncio.to_thread(self._open, argv, is_terminal=False)) as socket:
            await asyncio.to_thread(socket.run_forever, timeout)
            if socket.is_open():
                raise TryAgain(f"{self.name}: a command took over {duration(timeout)}")
            return Completed.of(self._code(socket), socket.read_stdout(0), socket.read_stderr(0))

    @asynccontextmanager
    async def connect(self, port: int) -> AsyncIterator[tuple[Reader, Writer]]:
        pods = client.CoreV1Api(client.ApiClient(self.api.client.configuration))
        method, where = pods.connect_get_namespaced_pod_portforward, (self.pod, self.api.name)
        try:
            forward = await asyncio.to_thread(portforward, method, *where, ports=str(port))
        except client.ApiException as error:
            remedy = "That takes the rights to get and create pods/portforward."
            raise GpuflowError(f"{error.reason}\n{remedy}") from None
        with closing(forward):
            reader, writer = await asyncio.open_connection(sock=forward.socket(port).dup())
            with closing(writer):
                yield reader, writer

    async def interact(self, argv: Sequence[str]) -> int:
        socket = self._open(["env", f"TERM={terminal_type()}", *argv], is_terminal=True)

        def resize(columns: int, lines: int) -> None:
            size = json.dumps({"Width": columns, "Height": lines})
            socket.write_channel(ws_client.RESIZE_CHANNEL, size)

        with closing(socket), raw_terminal(socket.write_stdin, resize, socket.close):
            while output := socket.read_stdout(0) or socket.is_open():
                if output is True:
                    await asyncio.sleep(0.01)
                else:
                    show(output)
        return self._code(socket)

    def _open(self, argv: Sequence[str], is_terminal: bool) -> Any:
        # `stream` changes the client that it is given, so each call has its own.
        pods = client.CoreV1Api(client.ApiClient(self.api.client.configuration))
        streams = {"stdin": is_terminal, "tty": is_terminal, "stderr": not is_terminal}
        try:
            return stream(
                pods.connect_get_namespaced_pod_exec,
                *(self.pod, self.api.name),
                **{"container": CONTAINER, "command": list(argv), "stdout": True, **streams},
                **{"binary": True, "_preload_content": False},
            )
        except client.ApiException as error:
            raise GpuflowError(
                f"{self.name}: Kubernetes gives no shell in {self.pod}: {error.reason}\nThat takes "
                "the rights to get and create pods/exec."
            ) from None

    def _code(self, socket: Any) -> int:
        try:
            return int(socket.returncode)
        except (TypeError, KeyError, ValueError, AttributeError):
            raise GpuflowError(f"{self.name}: the connection to {self.pod} has ended") from None
