"""One Prefect task per stage. The work itself is done in `infra` and `data`."""

from gpuflow.infra.lifecycle.context import RunContext

__all__ = ["RunContext"]
