"""Checks that this machine has what a job's clouds and platforms need of it."""

from __future__ import annotations

from gpuflow.core.errors import BadInput, GpuflowError, TryAgain
from gpuflow.core.job.schema import Job
from gpuflow.infra.pulumi.cli import pulumi_root
from gpuflow.infra.targets.cloud.accounts import Session, require_sdk
from gpuflow.infra.targets.cloud.contract import STORE_TAG
from gpuflow.infra.targets.plan import plan_for
from gpuflow.infra.targets.preflight import rented_targets
from gpuflow.infra.targets.registry import vendor_of


def require_sdks(job: Job) -> None:
    for target in rented_targets(job).values():
        require_sdk(target.kind)


def check_access(job: Job) -> None:
    """Before anything is created, prove that it could be found again."""
    if not (targets := rented_targets(job)):
        return

    for path, target in targets.items():
        session = Session(vendor_of(target.kind).place(target, target.zones_to_try[0]))
        try:
            session.call_now(lambda account: account.find(STORE_TAG, "none"))
        except TryAgain:
            raise
        except GpuflowError as error:
            raise BadInput(f"{path}: {error}") from None
    # Here, so that a job's first checks need not wait for the SSH library.
    from gpuflow.infra.targets.cloud.keys import passphrase

    passphrase()
    if any(target.resources for target in plan_for(job).targets):
        pulumi_root()
