"""Looks up, lists and deletes resources in an OCI compartment, through the oci SDK."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import oci
from oci.auth.security_token_container import SecurityTokenContainer

from gpuflow.core.errors import GpuflowError, NoCapacity, TryAgain
from gpuflow.core.job.clouds import NodeGroup, OciTarget
from gpuflow.core.run.cluster import Place
from gpuflow.core.store.oci_sign_in import sign_in
from gpuflow.infra.targets.billing.vendor import (
    RUN_TAG,
    STORE_TAG,
    CloudResource,
    Quota,
    SignIn,
    State,
)
from gpuflow.infra.targets.machines.cloud.contract import MachineAccount
from gpuflow.infra.targets.machines.oci.catalog import IMAGES, bucket_name, gpus_by_limit
from gpuflow.infra.targets.machines.oci.terminate import PAUSES_BILLING

_SECONDS = 10, 60
# Each kind's client and its word for deleting, in the order of deletion. A cluster network would
# launch its instances again.
_KINDS = {
    "cluster network": ("ComputeManagement", "terminate"),
    "instance": ("Compute", "terminate"),
    "boot volume": ("Blockstorage", "delete"),
    "instance configuration": ("ComputeManagement", "delete"),
    "compute cluster": ("Compute", "delete"),
    "network security group": ("VirtualNetwork", "delete"),
    "subnet": ("VirtualNetwork", "delete"),
    "security list": ("VirtualNetwork", "delete"),
    "route table": ("VirtualNetwork", "delete"),
    "internet gateway": ("VirtualNetwork", "delete"),
    "vcn": ("VirtualNetwork", "delete"),
}
_GONE = ("TERMINATED", "DELETED")
_KEPT_OF_A_RULE = "id", "direction", "protocol", "source_type", "tcp_options"
_STATES: dict[str, State] = {
    **dict.fromkeys(("PROVISIONING", "STARTING"), "starting"),
    **dict.fromkeys(("STOPPING", "STOPPED"), "stopped"),
    "TERMINATING": "going",
}


class CloudAccount(MachineAccount):
    def __init__(self, place: Place) -> None:
        self.place, self._compartment = place, place["compartment"]
        self._config, self._signer = sign_in(place)

    def sign_in(self) -> SignIn:
        self._client(oci.identity.IdentityClient).list_availability_domains(self._compartment)
        if self.place["auth"] != "security_token":
            return SignIn(self._config.get("user", "this machine's instance principal"))
        claims = SecurityTokenContainer(None, self._signer.api_key.removeprefix("ST$")).get_jwt()
        return SignIn(f"the session of the profile {self.place['profile']}", True, claims["exp"])

    def permissions(
        self, target: OciTarget, zone: str, known: Mapping[str, str]
    ) -> dict[str, bool]:
        """Return nothing, since OCI has no dry run and no call that lists a user's rights."""
        return {}

    def quotas(self, target: OciTarget, zone: str, known: Mapping[str, str]) -> list[Quota]:
        page = f"https://cloud.oracle.com/limits?region={target.region}"
        limits, quotas = self._client(oci.limits.LimitsClient), []
        for name, needed in gpus_by_limit(target).items():
            found = limits.get_resource_availability(
                "compute", name, self._compartment, availability_domain=known["availability domain"]
            ).data
            limit = None if found.available is None else found.available + (found.used or 0)
            quotas.append(Quota(f"{name} in {zone}", needed, limit, page, found.used or 0))
        return quotas

    def look_up(self, target: OciTarget, zone: str) -> dict[str, str]:
        identity = self._client(oci.identity.IdentityClient)
        names = [each.name for each in identity.list_availability_domains(self._compartment).data]
        domain = next((name for name in names if name.lower().endswith(zone.lower())), None)
        if domain is None:
            raise NoCapacity(
                f"oci {zone} cannot be used: {target.region} has only {', '.join(names)}"
            )
        offered = self._all("Compute", "list_shapes", availability_domain=domain)
        known = {"availability domain": domain}
        for group in target.node_groups():
            # Launching it there would fail as if for lack of permission.
            if group.machine not in {each.shape for each in offered}:
                raise NoCapacity(
                    f"oci {zone} does not offer you {group.machine}. If the region has that shape, "
                    "ask for a service limit at https://cloud.oracle.com/limits"
                )
            known[f"image {group.image} for {group.machine}"] = self._image(group)
        for subnet_id in target.network.subnet:
            subnet = self._core("VirtualNetwork").get_subnet(subnet_id).data
            known |= {"vcn": subnet.vcn_id, "subnet range": subnet.cidr_block}
        return known

    def find(self, tag: str, value: str, only_instances: bool = False) -> list[CloudResource]:
        found = []
        for kind in ["instance"] if only_instances else _KINDS:
            client, verb = _KINDS[kind]
            for item in self._all(client, f"list_{kind.replace(' ', '_')}s"):
                tags, state = item.freeform_tags or {}, getattr(item, "lifecycle_state", "")
                if tags.get(tag) == value and state not in _GONE:
                    bills, known = verb == "terminate", _STATES.get(state, "ready")
                    found.append(CloudResource(kind, item.id, tags, bills, known, item))
        return found

    def admit(self, store_id: str, run_id: str, source: str) -> bool:
        network, models, has_moved = self._core("VirtualNetwork"), oci.core.models, False
        for group in self._all("VirtualNetwork", "list_network_security_groups"):
            tags = group.freeform_tags or {}
            is_ours = (tags.get(STORE_TAG), tags.get(RUN_TAG)) == (store_id, run_id)
            if not is_ours or group.lifecycle_state in _GONE:
                continue
            # In place, so that each rule keeps the id by which Pulumi knows it.
            changed = [
                models.UpdateSecurityRuleDetails(
                    **{name: getattr(rule, name) for name in _KEPT_OF_A_RULE}, source=source
                )
                for rule in network.list_network_security_group_security_rules(group.id).data
                if rule.tcp_options and rule.source != source
            ]
            if changed:
                rules = models.UpdateNetworkSecurityGroupSecurityRulesDetails(
                    security_rules=changed
                )
                network.update_network_security_group_security_rules(group.id, rules)
                has_moved = True
        return has_moved

    def make_bucket(self, zone: str) -> str:
        """Return the staging bucket's URL. Object Storage encrypts every bucket."""
        storage = self._client(oci.object_storage.ObjectStorageClient)
        namespace, name = storage.get_namespace().data, bucket_name(self._compartment)
        details = oci.object_storage.models.CreateBucketDetails(
            name=name, compartment_id=self._compartment, public_access_type="NoPublicAccess"
        )
        try:
            storage.create_bucket(namespace, details)
        except oci.exceptions.ServiceError as error:
            if error.status not in (404, 409):
                raise
            # OCI answers alike if the bucket exists, and if we may not create one.
            try:
                storage.get_bucket(namespace, name)
            except oci.exceptions.ServiceError as refusal:
                if refusal.status != 404:
                    raise
                raise GpuflowError(f"You may not create or use the bucket {name}") from None
        return f"oci://{name}@{namespace}"

    def addresses(self, instance: CloudResource) -> tuple[str | None, str | None]:
        for each in self._all("Compute", "list_vnic_attachments", instance_id=instance.id):
            if each.lifecycle_state == "ATTACHED":
                vnic = self._core("VirtualNetwork").get_vnic(each.vnic_id).data
                if vnic.is_primary:
                    return vnic.private_ip, vnic.public_ip
        return None, None

    def keep_disk(self, instance: CloudResource, keeps: bool) -> None:
        """Tag the boot volume, so that it can be found if the machine's timer leaves it."""
        where = {"availability_domain": instance.detail.availability_domain}
        attached = self._all(
            "Compute", "list_boot_volume_attachments", instance_id=instance.id, **where
        )
        for each in attached if keeps else ():
            tags = oci.core.models.UpdateBootVolumeDetails(freeform_tags=dict(instance.tags))
            self._core("Blockstorage").update_boot_volume(each.boot_volume_id, tags)

    def stop(self, instance: CloudResource) -> None:
        compute, about = self._core("Compute"), instance.detail
        if PAUSES_BILLING.match(about.shape) and not about.preemptible_instance_config:
            compute.instance_action(instance.id, "STOP")
        else:
            compute.terminate_instance(instance.id, preserve_boot_volume=True)

    def start(self, instance: CloudResource, until: float) -> None:
        self._core("Compute").instance_action(instance.id, "START")

    def delete(self, found: CloudResource) -> None:
        client, verb = _KINDS[found.kind]
        options = {"preserve_boot_volume": False} if found.kind == "instance" else {}
        try:
            getattr(self._core(client), f"{verb}_{found.kind.replace(' ', '_')}")(
                found.id, **options
            )
        except oci.exceptions.ServiceError as error:
            if error.status != 404:
                raise
            raise TryAgain(f"OCI says that {found} is either gone or not yours to delete") from None

    def _client(self, kind: Any) -> Any:
        # The SDK's own retries would take ten minutes over an outage.
        never = oci.retry.NoneRetryStrategy()
        return kind(self._config, signer=self._signer, timeout=_SECONDS, retry_strategy=never)

    def _core(self, name: str) -> Any:
        return self._client(getattr(oci.core, f"{name}Client"))

    def _all(self, client: str, method: str, **filters: str) -> list[Any]:
        call = getattr(self._core(client), method)
        items: list[Any] = []
        page: dict[str, str] = {}
        while True:
            response = call(compartment_id=self._compartment, **filters, **page)
            items += getattr(response.data, "items", response.data)
            if not response.has_next_page:
                return items
            page = {"page": response.next_page}

    def _image(self, group: NodeGroup) -> str:
        if group.image not in IMAGES:
            return group.image
        system, version = IMAGES[group.image]
        wanted = {"operating_system": system, "operating_system_version": version}
        newest_first = {"sort_by": "TIMECREATED", "sort_order": "DESC"}
        images = self._all("Compute", "list_images", shape=group.machine, **wanted, **newest_first)
        if not images:
            raise GpuflowError(
                f"OCI has no {group.image} image for {group.machine}. Set image to another system, "
                "or to an image's OCID."
            )
        return str(images[0].id)
