"""What a cloud's own folder supplies, and what a cluster's record holds of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Generic, Literal, Protocol, TypeVar

from pydantic import Field

from gpuflow.core.job.clouds import OWN_TAG_PREFIX, CloudTarget, NodeGroup
from gpuflow.core.run.cluster import Lenient, Place
from gpuflow.infra.pulumi.resources import Resource
from gpuflow.infra.remote.node import Fabric
from gpuflow.infra.targets.base import GpuMachine, Unsupported
from gpuflow.infra.targets.cloud.errors import ErrorTable
from gpuflow.training.formats.grant import Grant, Scope

STORE_TAG = f"{OWN_TAG_PREFIX}store"
RUN_TAG = f"{OWN_TAG_PREFIX}run"
DEADLINE_TAG = f"{OWN_TAG_PREFIX}deadline"
NODE_TAG = f"{OWN_TAG_PREFIX}node"
# The key in `known` of what `make_identity` has answered.
IDENTITY = "identity"
# A reservation that is in use cannot be deleted, so it expires after its machines.
RESERVATION_LAG_SECONDS = 300

HOURS_A_MONTH = 730
# The addresses of a network that a run makes for itself.
OWN_RANGE = "10.90.0.0/20"

_Target = TypeVar("_Target", bound=CloudTarget)

State = Literal["starting", "ready", "stopped", "going"]


def own_tags(store_id: str, run_id: str, deadline: int) -> dict[str, str]:
    return {STORE_TAG: store_id, RUN_TAG: run_id, DEADLINE_TAG: str(deadline)}


def built_in_gpus(group: NodeGroup, own: tuple[str, int] | None, remedy: str) -> int:
    """For a machine whose GPUs are fixed. A job may name them, or leave them unused."""
    model, gpus = own or (None, 0)
    has = f"{gpus} x {model}" if gpus else "no GPU"
    wrong_model = group.gpu is not None and short_name(group.gpu) != short_name(model or "")
    if wrong_model or group.gpus not in (None, 0, gpus):
        asked = f"{group.gpus or gpus or 1} x {group.gpu or model or 'a GPU'}"
        raise Unsupported(
            f"{group.machine} has {has}, and cannot take {asked}. Remove gpu and gpus, or {remedy}."
        )
    return gpus if group.gpus is None else group.gpus


def short_name(gpu: str) -> str:
    return gpu.lower().replace("_", "-").removeprefix("nvidia-").removeprefix("tesla-")


@dataclass(frozen=True)
class Offer:
    """One node of a group, as the catalog knows it."""

    # None for a machine that it does not know.
    gpus: int | None
    # US dollars an hour: for the machine with its GPUs, and for its disk and address.
    machine_price: float | None
    other_prices: float
    fabric: Fabric | None = None
    needs_fabric: bool = False
    has_scratch: bool = False
    # What NCCL has to be told of its fabric.
    fabric_env: Mapping[str, str] = field(default_factory=dict)
    # For `plan`.
    note: str | None = None


@dataclass(frozen=True)
class SignIn:
    who: str
    # Whether they end and cannot be renewed, and when, if they say.
    is_temporary: bool = False
    expires_at: float | None = None


@dataclass(frozen=True)
class Quota:
    name: str
    needed: float
    # None if the vendor's API does not say.
    limit: float | None
    # Where to ask for more.
    page: str
    used: float = 0


@dataclass(frozen=True)
class StackSpec:
    """One try at a cluster, in one zone."""

    # The names of its resources begin with this.
    prefix: str
    zone: str
    deadline: int
    tags: Mapping[str, str]
    nodes: Mapping[str, NodeGroup]
    # What `Account.look_up` has answered.
    known: Mapping[str, str]
    # Takes the program that ends a machine at the deadline, then further scripts.
    boot_script: Callable[..., str]

    @property
    def groups(self) -> list[NodeGroup]:
        return list({group.name: group for group in self.nodes.values()}.values())

    def name(self, part: str) -> str:
        return f"{self.prefix}-{part}"

    def time(self, later_by: int = 0) -> str:
        return f"{datetime.fromtimestamp(self.deadline + later_by, UTC):%Y-%m-%dT%H:%M:%SZ}"


@dataclass(frozen=True)
class CloudResource:
    """A resource that a cloud lists, and that has not finished going."""

    kind: str
    id: str
    tags: Mapping[str, str] = field(compare=False)
    bills: bool = False
    # A stopped machine is of no use to a run, and has yet to be deleted.
    state: State = "ready"
    # The SDK's own object.
    detail: Any = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.kind} {self.id}"


class Account(Protocol):
    """A place, through the cloud's own SDK. Calls block, and raise the SDK's errors."""

    # The place that was asked for, with details such as the credentials' account id.
    place: Place

    def sign_in(self) -> SignIn:
        """Raises unless the vendor accepts the credentials."""

    def look_up(self, target: Any, zone: str) -> dict[str, str]:
        """The ids of images and existing networks, which the program reads as `StackSpec.known`."""

    def permissions(self, target: Any, zone: str, known: Mapping[str, str]) -> dict[str, bool]:
        """Of those that the run needs and that can be asked about, whether the user has each."""

    def quotas(self, target: Any, zone: str, known: Mapping[str, str]) -> list[Quota]: ...

    def find(self, tag: str, value: str, only_instances: bool = False) -> list[CloudResource]:
        """In an order in which they can be deleted. A machine's kind is `instance`."""

    def delete(self, found: CloudResource) -> None:
        """Begin to delete it. Only a later listing shows that it is gone."""


class MachineAccount(Account, Protocol):
    def addresses(self, instance: CloudResource) -> tuple[str | None, str | None]:
        """Private and public, as far as it has them yet."""

    def keep_disk(self, instance: CloudResource, keeps: bool) -> None:
        """Have the cloud keep the machine's disk when the machine ends itself, or not."""

    def stop(self, instance: CloudResource) -> None:
        """End the machine's billing and keep its disk. One that cannot be stopped is deleted."""

    def start(self, instance: CloudResource, until: float) -> None:
        """Start a stopped machine. A cloud that keeps the deadline itself gets this one."""

    def make_identity(self, target: Any, tags: Mapping[str, str]) -> str | None:
        """Who the machines are to the cloud's API, if that has to be made first. `find` has it."""
        return None

    def allow_ending(
        self, who: str | None, found: list[CloudResource], until: float
    ) -> dict[str, Any] | None:
        """Let the machines end what bills of that. Returns their Host's `release`, if any."""
        return None

    def bind(self, who: str, location: str, scope: Scope, until: float) -> Grant:
        """Let that identity use one of the cloud's `bindable_stores`."""
        raise Unsupported(f"{self.place['kind']} has no store to which {who} could be bound")


@dataclass(frozen=True)
class Vendor:
    """What a cloud and a managed platform both supply."""

    kind: str
    errors: ErrorTable
    # Takes a target and one of its zones.
    place: Callable[[Any, str], Place]
    # Signs in to a place. Only this imports the vendor's SDK.
    account: Callable[[Place], Account]
    # The modules that its extra installs.
    needs: tuple[str, ...]
    # For `plan`: how the deadline works, and where the prices come from.
    deadline_terms: str
    price_terms: str
    # What Pulumi's provider needs in its environment, to sign in as the SDK does.
    provider_env: Callable[[], dict[str, str]] = field(default=dict, kw_only=True)


@dataclass(frozen=True)
class Cloud(Vendor, Generic[_Target]):
    # These three need neither the SDK nor a network. The first two raise Unsupported.
    check: Callable[[_Target], None]
    offer: Callable[[_Target, NodeGroup], Offer]
    program: Callable[[_Target, StackSpec], list[Resource]]
    gpu_machines: Callable[[], list[GpuMachine]]
    # Whether the cloud itself ends a machine at its deadline. Else a timer on the machine does.
    keeps_deadline: bool
    # A shell line that succeeds on a spot machine that is about to be taken.
    spot_notice: str | None = None
    # Whether the machines' files are on a disk that can outlive them.
    can_keep_disks: Callable[[dict[str, Any]], bool] = field(default=lambda _: True)
    # How the URLs begin for which `bind` gives a grant.
    bindable_stores: tuple[str, ...] = ()
    # The longest that the cloud lets the target's machines run.
    longest_seconds: Callable[[_Target], float] = field(default=lambda _: math.inf)


class Machine(Lenient):
    id: str
    private_address: str | None = None
    public_address: str | None = None
    # Our folder there, once it has answered.
    root: str = ""


class ZoneState(Lenient):
    number: int
    place: Place
    zone: str
    deadline: int
    known: dict[str, str]
    # The keys are derived from the salt. The public one shows whether a passphrase is right.
    salt: str
    login_public: str
    # The nodes that it is to have, with their machines once the cloud lists them.
    nodes: dict[str, Machine | None] = Field(default_factory=dict)
    # On a managed platform.
    job_id: str | None = None
    # Set from before a create until it has succeeded: there may be things that no state knows.
    is_creating: bool = True
    # False until the first request that could create something, and after its outright refusal.
    has_asked: bool = True
    # A create has failed, and the run went on with fewer nodes.
    had_failed_create: bool = False
    # Whether the machines have been told to keep their disks at the deadline.
    keeps_disks: bool = False
    # When stopped machines were started to store what they hold, in seconds since 1970.
    restarted_at: list[float] = Field(default_factory=list)
