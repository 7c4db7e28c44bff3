"""Defines the `target` section, which says where a job runs."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    SerializeAsAny,
    Tag,
    ValidationInfo,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from gpuflow.core.job.clouds import AwsTarget, CloudTarget, GcpTarget, OciTarget
from gpuflow.core.job.fields import (
    Count,
    LocalPath,
    Number,
    OneOrMore,
    Recipe,
    Recipes,
    Seconds,
    Section,
    TargetSection,
    Text,
    Whole,
    shorthand_for,
)
from gpuflow.core.job.logins import Login
from gpuflow.core.job.managed import DatabricksTarget, VertexTarget
from gpuflow.core.job.plugins import load_plugin, plugin_kinds
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.queued import KubernetesTarget, SlurmTarget


class LocalTarget(TargetSection):
    is_this_machine = True

    kind: Literal["local"] = "local"
    nodes: Count = 1
    gpus: Whole | None = None

    @property
    def node_count(self) -> int:
        return self.nodes


class Host(Section):
    host: Login
    address: str | None = None
    interface: str | None = None


Hosts = Annotated[list[Annotated[Host, shorthand_for("host")]], Field(min_length=1), OneOrMore]


class HostGroup(Section):
    name: Text
    hosts: Hosts
    recipes: Recipes | None = None


class SshTarget(TargetSection):
    kind: Literal["ssh"]
    hosts: Hosts
    groups: list[HostGroup] = Field(default_factory=list)
    nodes: Count | None = None
    min_nodes: Count | None = None
    gpus: Whole | None = None
    key: LocalPath | None = None
    known_hosts: LocalPath | None = None
    ssh_config: LocalPath | None = None
    jump: Login | None = None
    allow_install: bool = False
    allow_reboot: bool = False
    recipes: Recipes = Field(default_factory=list)
    recovery: Literal["auto", "manual"] = "auto"
    wait_for_node: Seconds = 300
    folder: Annotated[str, Field(min_length=1)] = "~/.gpuflow"
    cache_gb: Annotated[Number, Field(ge=0)] = 100

    @property
    def node_count(self) -> int:
        return self.nodes or len(self.named_hosts())

    @property
    def files(self) -> dict[str, str | None]:
        return {"key": self.key, "known_hosts": self.known_hosts, "ssh_config": self.ssh_config}

    def named_hosts(self) -> dict[str, Host]:
        """Return all hosts in order, by node name."""
        return {node_name(host.host): host for host in self._all_hosts()}

    def recipes_of(self, name: str) -> list[Recipe]:
        for group in self.groups:
            if group.recipes is not None and name in (node_name(host.host) for host in group.hosts):
                return group.recipes
        return self.recipes

    def _all_hosts(self) -> list[Host]:
        return [*self.hosts, *(host for group in self.groups for host in group.hosts)]

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        names = [node_name(host.host) for host in self._all_hosts()]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the host {twice[0]} is listed twice")
        if self.node_count > len(names):
            raise ValueError(f"nodes is {self.nodes}, but only {len(names)} hosts are listed")
        if (self.min_nodes or 0) > self.node_count:
            raise ValueError(f"min_nodes is more than the {self.node_count} nodes")
        return self


def node_name(login: str) -> str:
    return login.rpartition("@")[2]


def _kind_of(value: Any) -> Any:
    return (
        value.get("kind") or "local" if isinstance(value, dict) else getattr(value, "kind", "local")
    )


def _check_kind(value: Any, kinds: tuple[str, ...]) -> Any:
    # Looking for plug-ins takes time, which a job on a built-in target is spared.
    if (kind := _kind_of(value)) not in kinds and kind not in (kinds := _with_plugins(kinds)):
        known = f"{', '.join(kinds[:-1])} or {kinds[-1]}"
        raise ValueError(f"kind should be {known}, not {kind!r}.{suggestion(str(kind), kinds)}")
    if kind == "local" and isinstance(value, dict) and "hosts" in value:
        raise ValueError("hosts needs `kind: ssh`")
    return value


def _with_plugins(kinds: tuple[str, ...]) -> tuple[str, ...]:
    return *kinds, *(kind for kind in plugin_kinds() if kind not in _BUILT_IN_KINDS)


def _plugins_section(value: Any, _: object, info: ValidationInfo) -> Any:
    return load_plugin(_kind_of(value)).section.model_validate(value, context=info.context)


def _tag_of(value: Any) -> str:
    return f"<{kind}>" if (kind := _kind_of(value)) in _BUILT_IN_KINDS else "<plugin>"


# Those that may have no capacity.
_FALLBACK_KINDS = ("gcp", "aws", "oci", "vertex", "databricks", "kubernetes", "slurm")
_BUILT_IN_KINDS = ("local", "ssh", *_FALLBACK_KINDS)
_BY_KIND = Discriminator(_tag_of)
# Prefect's server checks a flow's parameters by this schema, and may not have the plug-in.
_OTHER_KIND = {"kind": {"type": "string", "not": {"enum": list(_BUILT_IN_KINDS)}}}
_Plugin = Annotated[
    SerializeAsAny[TargetSection],
    WrapValidator(_plugins_section),
    WithJsonSchema({"type": "object", "required": ["kind"], "properties": _OTHER_KIND}),
]
_Shared = (
    Annotated[GcpTarget, Tag("<gcp>")]
    | Annotated[AwsTarget, Tag("<aws>")]
    | Annotated[OciTarget, Tag("<oci>")]
    | Annotated[VertexTarget, Tag("<vertex>")]
    | Annotated[DatabricksTarget, Tag("<databricks>")]
    | Annotated[KubernetesTarget, Tag("<kubernetes>")]
    | Annotated[SlurmTarget, Tag("<slurm>")]
    | Annotated[_Plugin, Tag("<plugin>")]
)

Target = Annotated[
    Annotated[LocalTarget, Tag("<local>")] | Annotated[SshTarget, Tag("<ssh>")] | _Shared,
    _BY_KIND,
    BeforeValidator(lambda value: _check_kind(value, _BUILT_IN_KINDS)),
]
Fallback = Annotated[
    _Shared, _BY_KIND, BeforeValidator(lambda value: _check_kind(value, _FALLBACK_KINDS))
]


def all_recipes(target: TargetSection) -> list[Recipe]:
    if not isinstance(target, SshTarget | CloudTarget):
        return []
    return [*target.recipes, *(recipe for group in target.groups for recipe in group.recipes or ())]


def stops_at_any_lost_node(target: TargetSection) -> bool:
    if isinstance(target, CloudTarget):
        return all(group.recovery == "manual" for group in target.node_groups())
    return isinstance(target, SshTarget) and target.recovery == "manual"
