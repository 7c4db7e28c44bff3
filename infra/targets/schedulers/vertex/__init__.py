"""Implements the `vertex` target, on Vertex AI's custom jobs."""

from gpuflow.core.run.cluster import Place
from gpuflow.infra.targets.billing.vendor import Account
from gpuflow.infra.targets.schedulers.managed.contract import Platform
from gpuflow.infra.targets.schedulers.vertex import request
from gpuflow.infra.targets.schedulers.vertex.errors import ERRORS


def _account(place: Place) -> Account:
    from gpuflow.infra.targets.schedulers.vertex.account import CloudAccount

    return CloudAccount(place)


PLATFORM = Platform(
    kind="vertex",
    errors=ERRORS,
    place=lambda target, region: {"kind": "vertex", "project": target.project, "region": region},
    account=_account,
    needs=("gcsfs", "google.cloud.aiplatform_v1"),
    deadline_terms="the job ends itself. Vertex AI ends it once it has run for that long, not "
    "counting its time in the queue.",
    price_terms="Compute Engine's on demand, as of July 2026, and 15% for Vertex AI.",
    check=request.check,
    replicas=request.replicas,
    hourly_cost=request.hourly_cost,
    mount=lambda _settings, store, _id: (store, f"/gcs/{store.partition('://')[2]}"),
    program=lambda _target, _submission: [],
    request=request.custom_job,
)
