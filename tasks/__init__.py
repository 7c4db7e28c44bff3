"""Wraps each stage in a Prefect task. The work itself is done in `infra` and `data`."""

from gpuflow.infra.lifecycle.context import RunContext

__all__ = ["RunContext"]
