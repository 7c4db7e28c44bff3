"""Imports Prefect and the flows, as fast as that can be done."""

from __future__ import annotations

import gc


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
