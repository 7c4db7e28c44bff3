"""Joins this process's terminal to a program on an SSH host."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import termios
import tty
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import asyncssh

_READ_BYTES = 1 << 16


def shell_code(code: int) -> int:
    return 128 - code if code < 0 else code


async def on_own_terminal(connection: asyncssh.SSHClientConnection, command: str) -> int | None:
    """Returns the exit code, or None if the connection has broken."""
    loop, keyboard = asyncio.get_running_loop(), sys.stdin.fileno()
    process = await connection.create_process(
        command,
        encoding=None,
        request_pty=True,
        term_type=os.environ.get("TERM", "xterm"),
        term_size=tuple(os.get_terminal_size(keyboard)),
    )

    def send_keys() -> None:
        with suppress(OSError):
            if keys := os.read(keyboard, _READ_BYTES):
                return process.stdin.write(keys)
        process.close()

    def send_size() -> None:
        with suppress(OSError):
            process.change_terminal_size(*os.get_terminal_size(keyboard))

    with closing(process), ExitStack() as stack:
        # Raw, so that Ctrl-C is a key like any other, and is the remote terminal's to act on.
        stack.callback(termios.tcsetattr, keyboard, termios.TCSADRAIN, termios.tcgetattr(keyboard))
        tty.setraw(keyboard, termios.TCSADRAIN)
        loop.add_reader(keyboard, send_keys)
        stack.callback(loop.remove_reader, keyboard)
        loop.add_signal_handler(signal.SIGWINCH, send_size)
        stack.callback(loop.remove_signal_handler, signal.SIGWINCH)
        while output := await process.stdout.read(_READ_BYTES):
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
        return (await process.wait()).returncode
