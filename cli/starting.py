"""Starts a flow for a command, importing Prefect as fast as that can be done."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import TypeVar

from gpuflow.cli import terminal
from gpuflow.core.errors import GpuflowError
from gpuflow.core.progress import Update, listening

_Update = TypeVar("_Update")


def import_flows() -> None:
    # What an import creates stays for good. Not searching it for garbage saves half a second.
    gc.disable()
    try:
        from gpuflow.flows.api import start_api_early

        start_api_early()
        import gpuflow.flows.training  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


def run_flow(
    start: Callable[[], None], wanted: type[_Update]
) -> tuple[_Update | None, Exception | None]:
    """Run a flow with its progress shown. Return its first update of that type, and any error.

    A signal ends a flow with no result, so the commands take the outcome from an update.
    """
    from gpuflow.cli.live import showing_progress

    terminal.silence_prefect()
    heard, error = list[_Update](), None

    def hear(update: Update) -> None:
        if isinstance(update, wanted):
            heard.append(update)

    try:
        with showing_progress(), listening(hear):
            import_flows()
            start()
    except BaseException as caught:
        error = caught if isinstance(caught, Exception) else GpuflowError("Interrupted")
    return next(iter(heard), None), error
