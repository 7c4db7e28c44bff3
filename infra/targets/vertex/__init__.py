"""Vertex AI's custom jobs."""

from dataclasses import replace

from gpuflow.infra.targets.gcp.errors import ERRORS as COMPUTE_ERRORS
from gpuflow.infra.targets.managed.contract import Platform
from gpuflow.infra.targets.vertex import request

ERRORS = replace(
    COMPUTE_ERRORS,
    denied=rf"{COMPUTE_ERRORS.denied}|Forbidden|PERMISSION_DENIED|Permission '[\w.]+' denied",
    no_capacity="Resources are insufficient in region|is not supported in (this )?region",
    over_quota="quota metrics exceed quota limits",
    transient="Internal error occurred|[Pp]reempted",
    remedy="Run `gcloud auth application-default login`, enable the Vertex AI API, and see that "
    "the account has the role Vertex AI User in the project.",
)

PLATFORM = Platform(
    errors=ERRORS,
    place=lambda target, region: {"kind": "vertex", "project": target.project, "region": region},
    account_module="gpuflow.infra.targets.vertex.account",
    needs=("gcsfs", "google.cloud.aiplatform_v1"),
    deadline_terms="the job ends itself. Vertex AI ends it once it has run for that long, not "
    "counting its time in the queue.",
    price_terms="Compute Engine's on demand, collected in December 2026, and 15% for Vertex AI.",
    check=request.check,
    replicas=request.replicas,
    hourly_cost=request.hourly_cost,
    exchange=lambda _target, store, _id: (store, f"/gcs/{store.partition('://')[2]}"),
    program=lambda _target, _submission: [],
    request=request.custom_job,
)
