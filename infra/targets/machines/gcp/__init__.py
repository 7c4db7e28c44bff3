"""Implements the `gcp` target, on Google Compute Engine."""

from gpuflow.core.cloud_settings import gcp_project, gcp_region
from gpuflow.core.job.clouds import GcpTarget
from gpuflow.core.run.cluster import Place
from gpuflow.infra.targets.base import Unsupported
from gpuflow.infra.targets.billing import gcp_catalog as catalog
from gpuflow.infra.targets.billing.google_errors import ERRORS
from gpuflow.infra.targets.billing.vendor import Account
from gpuflow.infra.targets.machines.cloud.contract import Cloud
from gpuflow.infra.targets.machines.gcp.program import program

_SPOT_NOTICE = """
at=http://metadata.google.internal/computeMetadata/v1
curl -sf -m 2 -H 'Metadata-Flavor: Google' $at/instance/preempted | grep -q TRUE
"""


def _defaults(target: GcpTarget) -> dict[str, str]:
    if not (project := target.project or gcp_project()):
        raise Unsupported(
            "no project is chosen. Run `gcloud config set project PROJECT`, or set project here."
        )
    region = {} if target.zones else {"region": gcp_region() or "us-central1"}
    return {"project": project, **region}


def _bucket_name(target: GcpTarget) -> str:
    return f"gs://{catalog.bucket_name(str(target.project), target.zones_to_try[0])}"


def _account(place: Place) -> Account:
    from gpuflow.infra.targets.machines.gcp.account import CloudAccount

    return CloudAccount(place)


CLOUD = Cloud(
    kind="gcp",
    defaults=_defaults,
    check=catalog.check,
    offer=catalog.offer,
    gpu_machines=catalog.gpu_machines,
    program=program,
    errors=ERRORS,
    place=lambda target, _zone: {"kind": "gcp", "project": target.project},
    account=_account,
    needs=("pulumi", "pulumi_gcp", "google.cloud.compute_v1", "gcsfs"),
    bucket_name=_bucket_name,
    staging_rights="the roles Storage Admin, Service Account Admin and Service Account User in the "
    "project, with its IAM API enabled",
    keeps_deadline=True,
    longest_seconds=catalog.longest_seconds,
    spot_notice=_SPOT_NOTICE,
    bindable_stores=("gs://", "gcs://"),
    deadline_terms="GCP itself deletes the machines, even hung ones. One that was powered off "
    "stays, and its disk bills until it is reaped. A reservation may outlast them by two hours. "
    "GCP deletes a flex-start or reservation-bound machine later, so its own timer ends it first.",
    price_terms=catalog.PRICE_TERMS,
)
