"""Provides the commands' shared arguments, their two output streams, and the display of errors."""

from __future__ import annotations

import json
import os
import re
import sys
import traceback
from contextlib import AbstractContextManager
from typing import Annotated, Any, TextIO

import typer
from rich.console import Console

from gpuflow.core.errors import GpuflowError, describe, is_expected
from gpuflow.core.progress import Note, listening

# Colours, cursor movements and the like, which a node's program could send.
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
RunId = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's id, as `gpuflow runs` lists it.")
]
StoreOption = Annotated[
    str | None,
    typer.Option("--store", help="The store's folder or URL. Default: the one in GPUFLOW_HOME."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="A.B=VALUE", help="Override a field. May be repeated."),
]


def console(stream: TextIO) -> Console:
    """Return a console that reads no markup, and that wraps lines only on a terminal."""
    width = None if stream.isatty() else 10_000
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=width)


def printable(text: str) -> str:
    return _CONTROL.sub("", text).encode(errors="replace").decode()


def print_json(document: Any) -> None:
    print(json.dumps(document), flush=True)


def tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def telling_notes() -> AbstractContextManager[None]:
    """Print the notes that are made within the block."""
    return listening(lambda update: tell(update.text) if isinstance(update, Note) else None)


def silence_prefect() -> None:
    """Turn off Prefect's console log, which would repeat ours. Call it before importing Prefect."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


def fail(error: Exception, as_json: bool = False) -> int:
    """Show an error, and return its exit code."""
    if not is_expected(error):
        traceback.print_exception(error)
    tell(f"Error: {describe(error)}")
    if as_json:
        print_json({"error": describe(error)})
    return error.exit_code if isinstance(error, GpuflowError) else 1
