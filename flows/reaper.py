"""Defines the reaper's flow."""

from gpuflow.flows.api import flow_with_api
from gpuflow.flows.training import attach
from gpuflow.tasks.ownership import logged
from gpuflow.tasks.reaping import reap_store


@flow_with_api("reaper")
def reap(store: str | None = None, store_id: str | None = None) -> list[str]:
    """End the runs whose owners are gone. Detached runs are spared, recovered or finished.

    Args:
        store: The store's folder or URL.
        store_id: If given, fail unless the store there has this id.
    """
    with logged():
        return reap_store(store, store_id, lambda run_id: attach(run_id, store, detach=True))
