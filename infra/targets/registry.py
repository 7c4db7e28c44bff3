"""The one place that maps `target.kind` to its code, which is imported only when used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

from gpuflow.core.run.record import RunRecord
from gpuflow.core.store import Store
from gpuflow.infra.remote.node import Target

if TYPE_CHECKING:
    from gpuflow.infra.attempts.cluster import Cluster
    from gpuflow.infra.targets.cloud.contract import Cloud, Vendor
    from gpuflow.infra.targets.managed.contract import Platform

_OWN_MACHINES = {
    "local": "gpuflow.infra.targets.local.target:LocalMachine",
    "ssh": "gpuflow.infra.targets.ssh.target:SshHosts",
}
_VENDORS = {
    "gcp": "gpuflow.infra.targets.gcp:CLOUD",
    "aws": "gpuflow.infra.targets.aws:CLOUD",
    "oci": "gpuflow.infra.targets.oci:CLOUD",
    "vertex": "gpuflow.infra.targets.vertex:PLATFORM",
    "databricks": "gpuflow.infra.targets.databricks:PLATFORM",
}


def target_of(record: RunRecord, store: Store, owner: Cluster | None = None) -> Target:
    """A managed job can be submitted only with the `owner`, which has all that goes into it."""
    if record.target in _VENDORS:
        from gpuflow.infra.targets.cloud.target import Rented

        return Rented(record, store, owner)
    target: Target = _load(_OWN_MACHINES[record.target])(record)
    return target


def vendor_of(kind: str) -> Vendor:
    return cast("Vendor", _load(_VENDORS[kind]))


def cloud_of(kind: str) -> Cloud[Any]:
    return cast("Cloud[Any]", vendor_of(kind))


def platform_of(kind: str) -> Platform[Any]:
    return cast("Platform[Any]", vendor_of(kind))


def _load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(import_module(module), name)
