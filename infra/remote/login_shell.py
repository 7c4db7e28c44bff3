"""Gets a command through an account's login shell, whatever that is and whatever it prints."""

from __future__ import annotations

import asyncio
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gpuflow.training.formats.files import CHUNK_BYTES

if TYPE_CHECKING:
    import asyncssh

# It parts what the login prints from what the command does.
_BEGIN = b"<gpuflow>"
# What csh and fish would read otherwise in single quotes, and what printf would.
_SPECIAL = re.compile(r"""['\\!%\x00-\x1f]""")
# A copy whose connection breaks has its end too, so only its size shows that it is whole.
_PUT = """
trap 'rm -f "$1"' EXIT
cat >"$1" && [ "$(wc -c <"$1")" -eq "$3" ] && mv -f "$1" "$2"
"""
_MISSING = 3
_GET = f'[ -e "$1" ] || exit {_MISSING}; exec cat "$1"'


def command_line(argv: Sequence[str], is_marked: bool = True) -> str:
    mark = f"printf '{_BEGIN.decode()}'; printf '{_BEGIN.decode()}' >&2; " if is_marked else ""
    line = _SPECIAL.sub(lambda found: f"\\{ord(found[0]):03o}", f"{mark}exec {shlex.join(argv)}")
    return f"""exec sh -c 'eval "$(printf "$0")"' '{line}'"""


def own_output(printed: bytes) -> bytes:
    """Strip what the login shell printed before the command. If that never began, keep all."""
    return printed.split(_BEGIN, 1)[-1]


def has_greeting(printed: bytes) -> bool:
    return not printed.startswith(_BEGIN)


async def put_by_pipe(
    connection: asyncssh.SSHClientConnection, local: Path, scratch: str, remote: str
) -> str | None:
    """Copy a file through a command's input, where SFTP does not work. Return any problem."""
    line = command_line(["sh", "-c", _PUT, "sh", scratch, remote, str(local.stat().st_size)])
    done = await connection.run(line, stdin=local, encoding=None, bufsize=CHUNK_BYTES)
    return _problem(done)


async def get_by_pipe(
    connection: asyncssh.SSHClientConnection, remote: str, local: Path
) -> str | None:
    line = command_line(["sh", "-c", _GET, "sh", remote])
    async with connection.create_process(line, input=b"", encoding=None) as process:
        try:
            await process.stdout.readuntil(_BEGIN)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError from None
        with local.open("wb") as file:
            while chunk := await process.stdout.read(CHUNK_BYTES):
                file.write(chunk)
        done = await process.wait()
    if done.returncode == _MISSING:
        local.unlink()
        raise FileNotFoundError
    return _problem(done)


def _problem(done: asyncssh.SSHCompletedProcess) -> str | None:
    if done.returncode is None:
        raise ConnectionResetError
    assert isinstance(done.stderr, bytes)
    said = own_output(done.stderr).decode(errors="replace").strip()
    return (said or "it has arrived in part") if done.returncode else None
