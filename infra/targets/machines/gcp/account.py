"""Looks up, lists and deletes resources in a GCP project, through google-cloud-compute."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import google.auth
from google.api_core.exceptions import NotFound
from google.cloud import compute_v1

from gpuflow.core.errors import GpuflowError, NoCapacity, TryAgain
from gpuflow.core.job.clouds import OWN_TAG_PREFIX, GcpTarget
from gpuflow.core.run.cluster import Place
from gpuflow.core.store.gcs import bound_grant
from gpuflow.infra.targets.billing.gcp_catalog import attached_gpus, region_of
from gpuflow.infra.targets.billing.google import SCOPES, google_sign_in, granted
from gpuflow.infra.targets.billing.vendor import (
    RUN_TAG,
    STORE_TAG,
    CloudResource,
    Quota,
    SignIn,
    State,
)
from gpuflow.infra.targets.machines.cloud.contract import MachineAccount
from gpuflow.infra.targets.machines.gcp import bucket, identity, preflight
from gpuflow.training.formats.grant import Grant, Scope

_SECONDS = 60
# Each kind's scope, in the order of deletion.
_KINDS = {
    "instance": "zone",
    "disk": "zone",
    "reservation": "zone",
    "firewall": None,
    "subnetwork": "region",
    "network": None,
}
_BILLING = ("instance", "disk", "reservation")
_ENDING_ROLES = {"instance": "roles/compute.instanceAdmin.v1", "reservation": "roles/compute.admin"}
_STATES: dict[str, State] = {
    **dict.fromkeys(("PENDING", "PROVISIONING", "STAGING", "CREATING", "REPAIRING"), "starting"),
    **dict.fromkeys(("", "RUNNING", "READY"), "ready"),
    "DELETING": "going",
}


class CloudAccount(MachineAccount):
    def __init__(self, place: Place) -> None:
        self.place, self._project = place, place["project"]
        self._credentials = google.auth.default(scopes=SCOPES)[0]

    def sign_in(self) -> SignIn:
        return google_sign_in()

    def permissions(
        self, target: GcpTarget, zone: str, known: Mapping[str, str]
    ) -> dict[str, bool]:
        return granted(self._project, preflight.needed_permissions(target))

    def quotas(self, target: GcpTarget, zone: str, known: Mapping[str, str]) -> list[Quota]:
        where, signed = (
            {"project": self._project, "timeout": _SECONDS},
            {"credentials": self._credentials},
        )
        region = compute_v1.RegionsClient(**signed).get(region=region_of(zone), **where)
        return preflight.gpu_quotas(
            target, region, compute_v1.ProjectsClient(**signed).get(**where)
        )

    def zones_offering(self, target: GcpTarget) -> list[str]:
        def zones_of(kind: Any, field: str, name: str) -> set[str]:
            request = {"project": self._project, "filter": f'name = "{name}"'}
            listed = kind(credentials=self._credentials).aggregated_list(request, timeout=_SECONDS)
            return {zone.rpartition("/")[2] for zone, scoped in listed if getattr(scoped, field)}

        found = []
        for group in target.node_groups():
            # A custom machine is in no list. Its family's usual ones stand for it.
            family, is_custom, _ = group.machine.partition("custom-")
            machine = f"{family or 'n1-'}standard-4" if is_custom else group.machine
            found.append(zones_of(compute_v1.MachineTypesClient, "machine_types", machine))
            if gpus := attached_gpus(group):
                found.append(
                    zones_of(compute_v1.AcceleratorTypesClient, "accelerator_types", gpus[0])
                )
        return [zone for zone in set.intersection(*found) if region_of(zone) == target.region]

    def admit(self, store_id: str, run_id: str, source: str) -> bool:
        has_moved = False
        for rule in self._list("firewall"):
            tags = _found("firewall", rule).tags
            is_ours = (tags.get(STORE_TAG), tags.get(RUN_TAG)) == (store_id, run_id)
            if is_ours and rule.name.endswith("-ssh") and list(rule.source_ranges) != [source]:
                self._clients["firewall"].patch_unary(
                    project=self._project,
                    firewall=rule.name,
                    firewall_resource=compute_v1.Firewall(source_ranges=[source]),
                    timeout=_SECONDS,
                )
                has_moved = True
        return has_moved

    def make_bucket(self, zone: str) -> str:
        return bucket.make_bucket(self._project, zone)

    def look_up(self, target: GcpTarget, zone: str) -> dict[str, str]:
        known = self._subnet(target, zone)
        for name in {g.reservation for g in target.node_groups() if isinstance(g.reservation, str)}:
            # One that another project shares cannot be read.
            if "/" not in name:
                try:
                    found = self._clients["reservation"].get(
                        project=self._project, zone=zone, reservation=name, timeout=_SECONDS
                    )
                except NotFound:
                    raise GpuflowError(f"reservation: {name} is not in {zone}") from None
                known[f"type {name}"] = found.deployment_type
        return known

    def _subnet(self, target: GcpTarget, zone: str) -> dict[str, str]:
        region = region_of(zone)
        for given in target.network.subnet:
            path = re.search(r"projects/([^/]+)/regions/([^/]+)/subnetworks/([^/]+)$", given)
            project, its_region, name = path.groups() if path else (self._project, region, given)
            with suppress(NotFound):
                if its_region == region:
                    subnet = self._clients["subnetwork"].get(
                        project=project, region=region, subnetwork=name, timeout=_SECONDS
                    )
                    if project != self._project:
                        raise GpuflowError(
                            f"network.subnet: {given} is shared from another project, where "
                            "gpuflow cannot keep firewall rules. Name one of this project's."
                        )
                    links = {"subnet": subnet.self_link, "network": subnet.network}
                    return links | {"subnet range": subnet.ip_cidr_range}
        if target.network.subnet:
            raise NoCapacity(f"gcp {zone} cannot be used: {region} has none of network.subnet")
        return {}

    def find(self, tag: str, value: str, only_instances: bool = False) -> list[CloudResource]:
        kinds = ["instance"] if only_instances else _KINDS
        found = [_found(kind, item) for kind in kinds for item in self._list(kind)]
        found += () if only_instances else identity.listed(self._project)
        return [each for each in found if each.tags.get(tag) == value]

    def addresses(self, instance: CloudResource) -> tuple[str | None, str | None]:
        interface = instance.detail.network_interfaces[0]
        public = next((config.nat_i_p for config in interface.access_configs), None)
        return interface.network_i_p or None, public or None

    def keep_disk(self, instance: CloudResource, keeps: bool) -> None:
        """Do nothing, since on GCP a machine that has powered off keeps its disk."""

    def stop(self, instance: CloudResource) -> None:
        # A machine with local SSDs has to be told to drop them. The run's files are not there.
        self._clients["instance"].stop_unary(
            self._place_of(instance) | {"discard_local_ssd": True}, timeout=_SECONDS
        )

    def start(self, instance: CloudResource, until: float) -> None:
        client, where = self._clients["instance"], self._place_of(instance)
        scheduling = instance.detail.scheduling
        # A machine whose termination time has passed does not start.
        if scheduling.termination_time:
            scheduling.termination_time = f"{datetime.fromtimestamp(until, UTC):%Y-%m-%dT%H:%M:%SZ}"
            client.set_scheduling(
                **where, scheduling_resource=scheduling, timeout=_SECONDS
            ).result()
        client.start(**where, timeout=_SECONDS).result()

    def _place_of(self, instance: CloudResource) -> dict[str, Any]:
        zone = instance.detail.zone.rpartition("/")[2]
        return {"project": self._project, "zone": zone, "instance": instance.id}

    def make_identity(
        self, target: GcpTarget, tags: Mapping[str, str], uses_bucket_until: float | None
    ) -> str | None:
        return target.service_account or identity.create(self._project, tags)

    def allow_ending(self, who: str | None, found: list[CloudResource], until: float) -> None:
        """Let the identity delete each resource, by a policy that is deleted with the resource."""
        for each in found if who else ():
            if role := _ENDING_ROLES.get(each.kind):
                binding = {"role": role, "members": [f"serviceAccount:{who}"]}
                self._clients[each.kind].set_iam_policy(
                    project=self._project,
                    zone=each.detail.zone.rpartition("/")[2],
                    resource=each.id,
                    zone_set_policy_request_resource={"policy": {"bindings": [binding]}},
                    timeout=_SECONDS,
                )

    def bind(self, who: str, location: str, scope: Scope, until: float) -> Grant:
        return bound_grant(location.partition("://")[2], scope, until, who)

    def delete(self, found: CloudResource) -> None:
        if found.kind == identity.KIND:
            return identity.delete(self._project, found.id)
        where = {"project": self._project, found.kind: found.id}
        if scope := _KINDS[found.kind]:
            where[scope] = getattr(found.detail, scope).rpartition("/")[2]
        self._clients[found.kind].delete_unary(**where, timeout=_SECONDS)

    @cached_property
    def _clients(self) -> dict[str, Any]:
        classes = {kind: getattr(compute_v1, f"{kind.title()}sClient") for kind in _KINDS}
        return {kind: client(credentials=self._credentials) for kind, client in classes.items()}

    def _list(self, kind: str) -> Iterator[Any]:
        # By name, since half of the kinds have no labels to filter by.
        request = {"project": self._project, "filter": f"name eq '{OWN_TAG_PREFIX}.*'"}
        if _KINDS[kind] is None:
            yield from self._clients[kind].list(request, timeout=_SECONDS)
            return
        for page in self._clients[kind].aggregated_list(request, timeout=_SECONDS).pages:
            if page.unreachables:
                raise TryAgain(f"GCP cannot list {', '.join(page.unreachables)} now")
            for scoped in page.items.values():
                yield from getattr(scoped, f"{kind}s")


def _found(kind: str, item: Any) -> CloudResource:
    tags = dict(item.labels) if kind in ("instance", "disk") else {}
    with suppress(ValueError, TypeError):
        tags = tags or dict(json.loads(item.description))
    # To GCP a TERMINATED instance is one that is stopped, and still has its disk.
    state = _STATES.get(getattr(item, "status", ""), "stopped")
    return CloudResource(kind, item.name, tags, kind in _BILLING, state, item)
