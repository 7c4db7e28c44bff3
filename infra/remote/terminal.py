"""Joins this process's terminal to a program on another machine."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import asyncssh

_READ_BYTES = 1 << 16


def shell_code(code: int) -> int:
    return 128 - code if code < 0 else code


async def on_own_terminal(connection: asyncssh.SSHClientConnection, command: str) -> int | None:
    """Run a command on this terminal. Return its exit code, or None if the connection breaks."""
    process = await connection.create_process(
        command,
        encoding=None,
        request_pty=True,
        term_type=terminal_type(),
        term_size=tuple(os.get_terminal_size(sys.stdin.fileno())),
    )
    with (
        closing(process),
        raw_terminal(process.stdin.write, process.change_terminal_size, process.close),
    ):
        while output := await process.stdout.read(_READ_BYTES):
            show(output)
        return (await process.wait()).returncode


def terminal_type() -> str:
    return os.environ.get("TERM", "xterm")


def show(output: bytes) -> None:
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()


@contextmanager
def raw_terminal(
    send: Callable[[bytes], None], resize: Callable[[int, int], None], hang_up: Callable[[], None]
) -> Iterator[None]:
    """Forward keys and size changes from this terminal. Ctrl-C is then a key like any other."""
    loop, keyboard = asyncio.get_running_loop(), sys.stdin.fileno()

    def send_keys() -> None:
        with suppress(OSError):
            if keys := os.read(keyboard, _READ_BYTES):
                return send(keys)
        hang_up()

    def send_size() -> None:
        with suppress(OSError):
            resize(*os.get_terminal_size(keyboard))

    with ExitStack() as stack:
        stack.callback(termios.tcsetattr, keyboard, termios.TCSADRAIN, termios.tcgetattr(keyboard))
        tty.setraw(keyboard, termios.TCSADRAIN)
        loop.add_reader(keyboard, send_keys)
        stack.callback(loop.remove_reader, keyboard)
        loop.add_signal_handler(signal.SIGWINCH, send_size)
        stack.callback(loop.remove_signal_handler, signal.SIGWINCH)
        send_size()
        yield
