"""Checks the tools, credentials, permissions and quota for a cloud or a platform."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from gpuflow.core import clock
from gpuflow.core.errors import GpuflowError, NoCapacity
from gpuflow.core.job.clouds import RentedTarget
from gpuflow.core.units import duration
from gpuflow.infra.pulumi.install import install_providers
from gpuflow.infra.pulumi.passphrase import passphrase
from gpuflow.infra.targets.billing.accounts import Session, require_sdk
from gpuflow.infra.targets.billing.errors import Denied
from gpuflow.infra.targets.billing.vendor import STORE_TAG, Quota, SignIn, Vendor
from gpuflow.infra.targets.checks import CheckResult, checked, failure, unchecked

_UNLESS = "If this check is wrong, set target.preflight to false."
_IF_EXPIRED = (
    "Nodes with access of their own train on and end themselves. To fetch their work and to tear "
    "down, you then have to sign in again."
)


class Preflight:
    def __init__(self, vendor: Vendor, config: RentedTarget, is_thorough: bool) -> None:
        """Prepare the checks.

        Unless they are thorough, they stop at the first zone that will do.
        """
        self._vendor, self._config, self._is_thorough = vendor, config, is_thorough
        self._sessions = {z: Session(vendor, vendor.place(config, z)) for z in config.zones_to_try}
        self._first = next(iter(self._sessions.values()))

    def results(self, providers: list[str], seconds: float) -> Iterator[CheckResult]:
        """Yield the checks' results, for a run of `seconds` that needs these Pulumi providers."""
        # Without Pulumi, the account can still be asked.
        yield checked("tools", partial(self._tools, providers))
        later = ["listing", *(["permissions", "quota"] if self._config.preflight else [])]
        if checked("tools", self._sdk).has_failed:
            yield from unchecked("tools", "credentials", *later)
            return
        yield (credentials := checked("credentials", partial(self._credentials, seconds)))
        if credentials.has_failed:
            yield from unchecked("credentials", *later)
            return
        yield checked("listing", self._listing)
        if self._config.preflight:
            yield from self._zones()

    def _sdk(self) -> str:
        require_sdk(self._vendor)
        return f"the {self._vendor.kind} extra"

    def _tools(self, providers: list[str]) -> str:
        extra = self._sdk()
        passphrase()
        install_providers(providers)
        return extra + (", Pulumi and its provider" if providers else "")

    def _credentials(self, seconds: float) -> str | CheckResult:
        found: SignIn = self._first.call_now(lambda account: account.sign_in())
        left = found.expires_at and found.expires_at - clock.now()
        if left is not None and left < seconds:
            text = f"they last {duration(left)}, and the run may take {duration(seconds)}"
        elif left is None and found.is_temporary:
            text = "they are temporary, and do not say until when"
        else:
            return found.who + (f", for another {duration(left)}" if left else "")
        return CheckResult("credentials", "warning", f"{found.who}: {text}. {_IF_EXPIRED}")

    def _listing(self) -> str:
        self._first.call_now(lambda account: account.find(STORE_TAG, "none"))
        return "teardown can list what a run creates"

    def _zones(self) -> Iterator[CheckResult]:
        results, refusals, has_zone = [], [], False
        for zone in self._sessions:
            try:
                results += self._zone(zone, asks_permissions=not has_zone)
            except NoCapacity as refusal:
                refusals.append(str(refusal))
            else:
                has_zone = True
                if not self._is_thorough or any(each.has_failed for each in results):
                    break
        yield from dict.fromkeys(results)
        if text := "\n".join(dict.fromkeys(refusals)):
            yield CheckResult("zones", "warning" if has_zone else "failed", text, is_capacity=True)

    def _zone(self, zone: str, asks_permissions: bool) -> list[CheckResult]:
        session = self._sessions[zone]
        try:
            known = session.call_now(lambda account: account.look_up(self._config, zone))
        except NoCapacity:
            raise
        except GpuflowError as error:
            return [failure("look-up", error), *unchecked("look-up", "permissions", "quota")]
        results = []
        if asks_permissions:
            results.append(checked("permissions", partial(self._permissions, zone, known)))
        try:
            return [*results, *check_quota(session, self._config, zone, known)]
        except NoCapacity as refusal:
            if not any(each.has_failed for each in results):
                raise
            return [*results, failure("quota", refusal)]

    def _permissions(self, zone: str, known: dict[str, str]) -> str | CheckResult:
        session = self._sessions[zone]
        try:
            allowed = session.call_now(lambda each: each.permissions(self._config, zone, known))
        except GpuflowError as error:
            return CheckResult("permissions", "warning", f"they cannot be asked for: {error}")
        if missing := [name for name, is_allowed in allowed.items() if not is_allowed]:
            remedy = self._vendor.errors.remedy
            raise Denied(f"{session} does not allow you {', '.join(missing)}.\n{remedy} {_UNLESS}")
        return f"all {len(allowed)} that were asked for" if allowed else "only a run can show more"


def check_quota(
    session: Session, config: RentedTarget, zone: str, known: dict[str, str]
) -> list[CheckResult]:
    """Raise NoCapacity if a quota's limit is too low. Quota that is in use may soon be free."""
    try:
        quotas: list[Quota] = session.call_now(lambda each: each.quotas(config, zone, known))
    except GpuflowError as error:
        return [CheckResult("quota", "warning", f"it cannot be read: {error}")]
    if short := [each for each in quotas if each.limit is not None and each.limit < each.needed]:
        lines = (
            f"The quota {each.name} is {each.limit:g}, and the job needs {each.needed:g}. "
            f"Ask for more at {each.page}"
            for each in short
        )
        raise NoCapacity("\n".join(lines))
    return list(map(_described, quotas))


def _described(quota: Quota) -> CheckResult:
    needs = f"the job needs {quota.needed:g}"
    if quota.limit is None:
        return CheckResult("quota", "warning", f"{quota.name}: {needs}. See {quota.page}")
    text = f"{quota.name} is {quota.limit:g}, and {needs}"
    if quota.limit - quota.used < quota.needed:
        remedy = f"but {quota.used:g} are in use. End those, or ask for more at {quota.page}"
        return CheckResult("quota", "warning", f"{text}, {remedy}")
    return CheckResult("quota", "ok", text)
