"""Implements a node behind one SSH connection, which is opened again when it breaks."""

from __future__ import annotations

import asyncio
import posixpath
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, nullcontext, suppress
from pathlib import Path

import asyncssh

from gpuflow.core.clock import Polls
from gpuflow.core.errors import GpuflowError, NodeLost, TryAgain, Unreachable
from gpuflow.core.run.process import own_boot_id
from gpuflow.core.units import duration
from gpuflow.infra.remote import commands
from gpuflow.infra.remote.connect import Route, connect
from gpuflow.infra.remote.login_shell import (
    command_line,
    get_by_pipe,
    has_greeting,
    own_output,
    put_by_pipe,
)
from gpuflow.infra.remote.node import (
    BULK_SECONDS,
    COMMAND_SECONDS,
    MARKER,
    Completed,
    Node,
    Reader,
    Role,
    Writer,
)
from gpuflow.infra.remote.terminal import on_own_terminal, shell_code
from gpuflow.training.formats.files import PARTIAL_SUFFIX, is_out_of_space

REBOOT_SECONDS = 1200
_REBOOT_POLL_SECONDS = 1.0
# sshd allows ten sessions on a connection, and takes a moment to forget a closed one.
_SESSIONS, _PIPES = 5, 2
_LINK_ERRORS = (
    *(asyncssh.DisconnectError, asyncssh.ChannelOpenError, ConnectionError),
    *(asyncssh.SFTPConnectionLost, asyncssh.SFTPNoConnection),
)
_FULL_KILOBYTES = 10_000


class SshNode(Node):
    is_controller = False

    def __init__(
        self, name: str, role: Role, route: Route, base: str, run_id: str, root: str = ""
    ) -> None:
        self.name, self.role = name, role
        self._route, self._base, self._run_id = route, base, run_id
        # Our folder there. Once known it stays, even if a reboot changes the host's name.
        self.root = root
        # Known once it has been reached.
        self.address = self.interface = self.machine = ""
        self.folder = self.shard_cache = self.tool_cache = ""
        self.facts: dict[str, str] = {}
        self._connection: asyncssh.SSHClientConnection | None = None
        self._sftp: asyncssh.SFTPClient | None = None
        self._connecting = asyncio.Lock()
        self._sessions, self._pipes = asyncio.Semaphore(_SESSIONS), asyncio.Semaphore(_PIPES)
        self._has_sftp = True

    async def reach(self) -> None:
        """Connect anew, and accept the host as it now is, rebooted or not."""
        async with self._connecting:
            await self._connect()
        root = self.root = self.root or self.facts["root"]
        self.folder = f"{root}/runs/{self._run_id}"
        self.shard_cache, self.tool_cache = f"{root}/cache/shards", f"{root}/cache"
        self.machine = self.facts["system"]

    async def make_folder(self) -> None:
        make = 'umask 077 && mkdir -p "$1" "$2" && { [ -e "$1/began" ] || echo >"$1/began"; }'
        argv = ["sh", "-c", make, "sh", self.folder, self.shard_cache]
        await commands.run_checked(self, argv, "making the run's folder")

    async def run(
        self, argv: Sequence[str], *, stdin: bytes = b"", timeout: float = COMMAND_SECONDS
    ) -> Completed:
        async with self._sessions, self._link() as connection:
            marked = ["env", f"{MARKER}={self.folder}", *argv]
            return await self._execute(connection, marked, stdin, timeout)

    async def put(self, local: Path, remote: str) -> None:
        folder = posixpath.dirname(remote)
        scratch, problem = f"{folder}/.{uuid.uuid4().hex}{PARTIAL_SUFFIX}", None
        try:
            async with self._files() as (connection, sftp):
                if not (sftp and await sftp.isdir(folder)):
                    await commands.run_checked(self, ["mkdir", "-p", folder], "making a folder")
                if sftp:
                    await sftp.put(local, scratch, follow_symlinks=True, sparse=False)
                    await sftp.posix_rename(scratch, remote)
                else:
                    problem = await put_by_pipe(connection, local, scratch, remote)
        except asyncssh.SFTPError as error:
            # SFTP reports a full disk as a mere "Failure".
            space = await self.run(["df", "-Pk", self.root])
            await self.run(["rm", "-f", scratch])
            if not space.code and int(space.stdout.split()[-3]) < _FULL_KILOBYTES:
                raise commands.disk_full(self) from None
            problem = str(error)
        if problem and is_out_of_space(problem):
            raise commands.disk_full(self)
        if problem:
            raise GpuflowError(f"{self.name}: {remote} cannot be written: {problem}")

    async def get(self, remote: str, local: Path) -> None:
        problem = None
        try:
            async with self._files() as (connection, sftp):
                if sftp:
                    await _download(sftp, remote, local)
                else:
                    problem = await get_by_pipe(connection, remote, local)
        except (asyncssh.SFTPNoSuchFile, FileNotFoundError):
            raise FileNotFoundError(f"{self.name} has no {remote}") from None
        except asyncssh.SFTPError as error:
            problem = str(error)
        if problem:
            raise GpuflowError(f"{self.name}: {remote} cannot be read: {problem}")

    @asynccontextmanager
    async def stream(self, argv: Sequence[str]) -> AsyncIterator[tuple[Reader, Writer]]:
        command = command_line(["env", f"{MARKER}={self.folder}", *argv], is_marked=False)
        async with self._link() as connection:
            process = await connection.create_process(
                command, encoding=None, stderr=asyncssh.DEVNULL
            )
            with closing(process):
                yield process.stdout, process.stdin
            if connection.is_closed():
                raise self._broken(None)

    @asynccontextmanager
    async def connect(self, port: int) -> AsyncIterator[tuple[Reader, Writer]]:
        async with self._link() as connection:
            # Caught in here, or a port that is closed would pass for a broken link.
            try:
                reader, writer = await connection.open_connection("localhost", port)
            except asyncssh.ChannelOpenError as error:
                raise GpuflowError(f"{self.name}: {error.reason}") from None
        with closing(writer):
            yield reader, writer

    async def interact(self, argv: Sequence[str]) -> int:
        command = command_line(["env", f"{MARKER}={self.folder}", *argv], is_marked=False)
        async with self._link() as connection:
            if (code := await on_own_terminal(connection, command)) is None:
                raise self._broken(None)
        return shell_code(code)

    async def end_processes(self) -> None:
        argv = commands.unmarked(["sh", "-s", "--", f"{MARKER}={self.folder}"])
        await commands.run_checked(
            self, argv, "ending its processes", stdin=commands.END_PROCESSES.read_bytes()
        )

    async def reboot(self) -> None:
        before = self.facts["boot_id"]
        if before == own_boot_id():
            raise GpuflowError(f"{self.name} is the machine that runs gpuflow. Reboot it yourself.")
        with suppress(Unreachable):
            result = await commands.run_as_root(self, ["reboot"], "reboot it")
            # The shutdown may end the command before it returns.
            if result.code > 0 and result.stderr.strip():
                raise GpuflowError(f"{self.name}: reboot failed:\n{result.last_lines()}")
        problem = "it has not gone down"
        await asyncio.sleep(_REBOOT_POLL_SECONDS)
        async for _ in Polls(_REBOOT_POLL_SECONDS, REBOOT_SECONDS):
            try:
                await self.reach()
            except TryAgain as error:
                problem = str(error)
            # SSH may answer a few more times before the host goes down, so the boot id decides.
            if self.facts["boot_id"] != before:
                return
        waited = duration(REBOOT_SECONDS)
        raise NodeLost(f"{self.name} is not back {waited} after its reboot: {problem}")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.abort()
        self._connection = self._sftp = None

    async def _connect(self) -> asyncssh.SSHClientConnection:
        self.close()
        connection = await connect(self.name, self._route)
        try:
            argv = ["sh", "-s", "--", self._base]
            result = await self._execute(
                connection, argv, commands.script("identify.sh"), COMMAND_SECONDS
            )
            if result.code:
                # As while a host boots or shuts down, and admits no logins.
                raise Unreachable(f"{self.name} runs no commands: {result.last_lines(3)}")
        except BaseException:
            connection.abort()
            raise
        self._connection, self.facts = connection, commands.parse_facts(result.stdout)
        return connection

    @asynccontextmanager
    async def _link(self) -> AsyncIterator[asyncssh.SSHClientConnection]:
        async with self._connecting:
            connection = self._connection
            if connection is None or connection.is_closed():
                connection = await self._connect()
        self._require_same()
        try:
            yield connection
        except _LINK_ERRORS as error:
            connection.abort()
            raise self._broken(error) from None

    def _require_same(self) -> None:
        if self.facts["system"] != self.machine:
            raise NodeLost(f"{self.name} has been rebooted or replaced")

    @asynccontextmanager
    async def _files(
        self,
    ) -> AsyncIterator[tuple[asyncssh.SSHClientConnection, asyncssh.SFTPClient | None]]:
        async with self._link() as connection:
            try:
                async with self._connecting:
                    sftp = self._sftp = self._sftp or await self._start_sftp(connection)
                async with nullcontext() if sftp else self._pipes, asyncio.timeout(BULK_SECONDS):
                    yield connection, sftp
            except (asyncssh.SFTPError, TimeoutError) as error:
                if connection.is_closed() or isinstance(error, TimeoutError):
                    raise self._broken(error) from None
                raise

    async def _start_sftp(
        self, connection: asyncssh.SSHClientConnection
    ) -> asyncssh.SFTPClient | None:
        try:
            return await connection.start_sftp_client() if self._has_sftp else None
        except asyncssh.ChannelOpenError as error:
            # Not for any other cause, such as too many sessions.
            if error.code != asyncssh.OPEN_REQUEST_SESSION_FAILED:
                raise
            self._has_sftp = False
            return None

    async def _execute(
        self,
        connection: asyncssh.SSHClientConnection,
        argv: Sequence[str],
        stdin: bytes,
        timeout: float,
    ) -> Completed:
        process = None
        try:
            async with asyncio.timeout(timeout):
                process = await connection.create_process(command_line(argv), encoding=None)
                with suppress(BrokenPipeError):
                    process.stdin.write(stdin)
                    process.stdin.write_eof()
                result = await process.wait()
        except TimeoutError:
            raise TryAgain(f"{self.name}: a command took over {duration(timeout)}") from None
        except _LINK_ERRORS as error:
            connection.abort()
            raise self._broken(error) from None
        finally:
            if process is not None and process.returncode is None:
                with suppress(OSError):
                    process.terminate()
                process.close()
        if result.returncode is None:
            connection.abort()
            raise self._broken(None)
        assert isinstance(result.stdout, bytes) and isinstance(result.stderr, bytes)
        # sshd may start its SFTP server through the login shell, whose words then garble it.
        self._has_sftp &= bool(result.returncode) or not has_greeting(result.stdout)
        return Completed.of(result.returncode, own_output(result.stdout), own_output(result.stderr))

    def _broken(self, error: Exception | None) -> Unreachable:
        reason = f" ({error})" if error and str(error) else ""
        return Unreachable(f"{self.name}: the SSH connection broke{reason}")


async def _download(sftp: asyncssh.SFTPClient, remote: str, local: Path) -> None:
    # `sftp.get` asks for the size before it opens the file, which may be replaced in between.
    async with sftp.open(remote, "rb") as source:
        with local.open("wb") as copy:
            async for offset, chunk in await source.read_parallel():
                copy.seek(offset)
                copy.write(chunk)
