"""Implements the `oci` target, on Oracle Cloud Infrastructure."""

import os
from contextlib import suppress
from pathlib import Path

from gpuflow.core.cloud_settings import oci_config_file, oci_settings
from gpuflow.core.home import gpuflow_home
from gpuflow.core.job.clouds import OciTarget
from gpuflow.core.run.cluster import Place
from gpuflow.core.store.bucket import BucketStore
from gpuflow.infra.targets.base import Unsupported
from gpuflow.infra.targets.billing.vendor import Account
from gpuflow.infra.targets.machines.cloud.contract import Cloud
from gpuflow.infra.targets.machines.oci import catalog
from gpuflow.infra.targets.machines.oci.errors import ERRORS
from gpuflow.infra.targets.machines.oci.program import Program
from gpuflow.training.formats.files import digest_of


def _place(target: OciTarget, _zone: str) -> Place:
    return target.model_dump(include={"kind", "region", "compartment", "profile", "auth"})


def _defaults(target: OciTarget) -> dict[str, str | None]:
    usual = oci_settings(target.profile)
    for name in ("region", "compartment"):
        if not (getattr(target, name) or usual[name]):
            raise Unsupported(
                f"the profile {usual['profile']} in {oci_config_file()} names no {name}. Run "
                f"`oci session authenticate`, or set {name} here."
            )
    return usual


def _account(place: Place) -> Account:
    from gpuflow.infra.targets.machines.oci.account import CloudAccount

    return CloudAccount(place)


def _provider_env() -> dict[str, str]:
    """Point the provider at OCI_CONFIG_FILE by a home folder, as it reads only .oci/config."""
    if not (named := os.environ.get("OCI_CONFIG_FILE")):
        return {}
    file = Path(named).expanduser().absolute()
    link = gpuflow_home() / "cache" / "oci" / digest_of(str(file)) / ".oci" / "config"
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(file)
    return {"TF_HOME_OVERRIDE": str(link.parents[1])}


CLOUD = Cloud(
    kind="oci",
    defaults=_defaults,
    check=catalog.check,
    offer=catalog.offer,
    gpu_machines=catalog.gpu_machines,
    program=lambda target, spec: Program(target, spec).resources,
    errors=ERRORS,
    place=_place,
    account=_account,
    needs=("pulumi", "pulumi_oci", "oci", "ocifs"),
    bucket_name=lambda target: f"oci://{catalog.bucket_name(str(target.compartment))}@NAMESPACE",
    staging_rights="`manage object-family` in the compartment",
    open_bucket=lambda url, place: BucketStore(url, place=place),
    provider_env=_provider_env,
    keeps_deadline=False,
    # A cluster network goes as a whole, with its members' disks.
    can_keep_disks=lambda settings: settings.get("rdma") != "cluster_network",
    deadline_terms="a timer on each machine terminates it through the API, which needs a dynamic "
    "group and a policy of yours. A run without them is torn down at once. A machine that hangs, "
    "never boots or is shut down bills until it is reaped.",
    price_terms=catalog.PRICE_TERMS,
)
