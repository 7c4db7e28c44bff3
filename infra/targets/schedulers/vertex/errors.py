"""Classifies Vertex AI's errors by what a run should do next."""

from dataclasses import replace

from gpuflow.infra.targets.billing.google_errors import ERRORS as COMPUTE_ERRORS

ERRORS = replace(
    COMPUTE_ERRORS,
    denied=rf"{COMPUTE_ERRORS.denied}|Forbidden|PERMISSION_DENIED|Permission '[\w.]+' denied"
    "|Permission denied on resource",
    no_capacity="Resources are insufficient in region|is not supported in (this )?region",
    over_quota="quota metrics exceed quota limits",
    transient="Internal error occurred|[Pp]reempted",
    remedy="Run `gcloud auth application-default login`, enable the Vertex AI API, and see that "
    "the account has the role Vertex AI User in the project.",
)
