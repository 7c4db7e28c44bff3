"""Jobs in an existing Databricks workspace."""

from collections.abc import Mapping
from typing import Any

from gpuflow.core.job.managed import volume_url
from gpuflow.core.run.cluster import Place
from gpuflow.infra.targets.billing.vendor import Account
from gpuflow.infra.targets.schedulers.databricks import catalog, request
from gpuflow.infra.targets.schedulers.databricks.errors import ERRORS
from gpuflow.infra.targets.schedulers.managed.contract import Platform


def _mount(settings: Mapping[str, Any], _store: str, store_id: str) -> tuple[str, str]:
    folder = f"{settings['volume'].rstrip('/')}/gpuflow-{store_id}"
    return volume_url(settings["host"], settings["profile"], folder), folder


def _account(place: Place) -> Account:
    from gpuflow.infra.targets.schedulers.databricks.account import CloudAccount

    return CloudAccount(place)


PLATFORM = Platform(
    kind="databricks",
    errors=ERRORS,
    place=lambda target, _zone: {
        "kind": "databricks",
        "host": target.host or "",
        "profile": target.profile or "",
    },
    account=_account,
    needs=("databricks.sdk", "pulumi", "pulumi_databricks"),
    deadline_terms="Databricks ends the run, and a job cluster with it. An all-purpose cluster of "
    "the run's terminates once it has been idle for target.autotermination.",
    price_terms="only target.price, for each worker and the driver, as DBUs cost by contract.",
    check=catalog.check,
    replicas=catalog.replicas,
    hourly_cost=catalog.hourly_cost,
    mount=_mount,
    program=request.program,
    request=request.submit_run,
    files={request.STARTER: request.STARTER_CODE},
)
