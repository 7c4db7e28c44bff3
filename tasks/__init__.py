"""One Prefect task per stage. The work itself is done in `infra` and `data`."""

from gpuflow.infra.attempts.cluster import Cluster

__all__ = ["Cluster"]
