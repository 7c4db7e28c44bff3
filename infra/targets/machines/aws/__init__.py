"""Implements the `aws` target, on Amazon EC2."""

from gpuflow.core.cloud_settings import aws_region
from gpuflow.core.job.clouds import AwsTarget
from gpuflow.core.run.cluster import Place
from gpuflow.infra.targets.billing import aws_catalog as catalog
from gpuflow.infra.targets.billing.vendor import Account
from gpuflow.infra.targets.machines.aws.errors import ERRORS
from gpuflow.infra.targets.machines.aws.program import Program
from gpuflow.infra.targets.machines.cloud.contract import Cloud

_SPOT_NOTICE = """
at=http://169.254.169.254/latest
token=$(curl -sf -m 2 -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' $at/api/token)
curl -sf -m 2 -H "X-aws-ec2-metadata-token: $token" $at/meta-data/spot/instance-action
"""


def _defaults(target: AwsTarget) -> dict[str, str]:
    return {} if target.zones else {"region": aws_region() or "us-east-1"}


def _bucket_name(target: AwsTarget) -> str:
    return f"s3://gpuflow-ACCOUNT-{catalog.region_of(target.zones_to_try[0])}"


def _account(place: Place) -> Account:
    from gpuflow.infra.targets.machines.aws.account import CloudAccount

    return CloudAccount(place)


CLOUD = Cloud(
    kind="aws",
    defaults=_defaults,
    check=catalog.check,
    offer=catalog.offer,
    gpu_machines=catalog.gpu_machines,
    program=lambda target, spec: Program(target, spec).resources,
    errors=ERRORS,
    place=lambda _target, zone: {"kind": "aws", "region": catalog.region_of(zone)},
    account=_account,
    needs=("pulumi", "pulumi_aws", "boto3", "s3fs"),
    bindable_stores=("s3://",),
    bucket_name=_bucket_name,
    staging_rights="s3:* on buckets named gpuflow-*, and iam:* on roles and instance profiles with "
    "the path /gpuflow/, or for a target.instance_profile that may use those buckets",
    keeps_deadline=False,
    can_keep_disks=lambda settings: not settings.get("instance_store"),
    spot_notice=_SPOT_NOTICE,
    deadline_terms="a timer on each machine powers it off, and EC2 then terminates it. A machine "
    "that hangs or never boots bills until it is reaped, and so does an Elastic IP. A reservation "
    "may outlast them by an hour.",
    price_terms=catalog.PRICE_TERMS,
)
