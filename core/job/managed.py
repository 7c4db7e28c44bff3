"""Defines the `target` section for platforms that run a job themselves."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gpuflow.core.job.clouds import (
    FIRST_GROUP,
    GroupName,
    MachineGroup,
    NodeGroup,
    Project,
    RentedTarget,
    inheriting,
)
from gpuflow.core.job.fields import (
    Count,
    Name,
    OneOrMore,
    Positive,
    Seconds,
    Section,
    Text,
    Whole,
    shaped,
    shorthand_for,
)

_Region = Annotated[Text, shaped(r"[a-z]+-[a-z]+\d+", "a region such as us-central1")]
_Volume = Annotated[Text, shaped(r"/Volumes(/[^/]+){3,}/?", "/Volumes/CATALOG/SCHEMA/VOLUME")]


class ManagedTarget(RentedTarget):
    nodes: Count = 1
    gpus: Whole | None = None
    price: Positive | None = None
    create_timeout: Seconds = 1800


class WorkerPool(MachineGroup):
    name: GroupName = "worker"
    reservation: Name | None = None


class VertexTarget(ManagedTarget):
    kind: Literal["vertex"]
    project: Project
    regions: Annotated[list[_Region], Field(min_length=1), OneOrMore]
    machine: Name
    gpu: Name | None = None
    disk_gb: Count = 100
    reservation: Name | None = None
    groups: Annotated[list[WorkerPool], Field(max_length=1)] = Field(default_factory=list)
    image: Name = "pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime"
    spot: bool = False
    flex_start: bool = False
    service_account: Name | None = None
    network: Name | None = None

    @property
    def node_count(self) -> int:
        return self.nodes + sum(group.nodes for group in self.groups)

    @property
    def zones_to_try(self) -> list[str]:
        return self.regions

    def node_groups(self) -> list[NodeGroup]:
        first = {"recovery": "auto", "recipes": []} | dict(self)
        return inheriting(first, self.groups)

    @model_validator(mode="after")
    def _check_pools(self) -> Self:
        if self.nodes != 1:
            raise ValueError(
                "Vertex AI's primary pool has exactly one replica. Set nodes to 1, and add "
                f"groups: [{{name: worker, nodes: {self.nodes - 1}}}]"
            )
        if any(group.name == FIRST_GROUP for group in self.groups):
            raise ValueError(f"the primary pool is named {FIRST_GROUP}, so the other cannot be")
        return self


class Autoscale(Section):
    min_workers: Count
    max_workers: Count


class Library(Section):
    pypi: Name | None = None
    maven: Name | None = None
    whl: Name | None = None
    jar: Name | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("give one of pypi, maven, whl and jar")
        return self


Attributes = dict[str, str | int | float | bool]


class DatabricksTarget(ManagedTarget):
    kind: Literal["databricks"]
    cloud: Literal["aws", "azure", "gcp"]
    volume: _Volume
    host: Annotated[Text, shaped(r"(https://)?[\w.-]+/?", "the workspace's address")] | None = None
    profile: Name | None = None
    # `job`, `all_purpose`, or the id of one that exists.
    cluster: Name = "job"
    machine: Name | None = None
    driver_machine: Name | None = None
    single_node: bool = False
    spot: bool = False
    autoscale: Autoscale | None = None
    runtime: Name | None = None
    autotermination: Annotated[Seconds, Field(ge=600, le=600_000)] = 600
    libraries: list[Annotated[Library, shorthand_for("pypi")]] = Field(default_factory=list)
    spark_conf: dict[str, Text] = Field(default_factory=dict)
    aws_attributes: Attributes = Field(default_factory=dict)
    azure_attributes: Attributes = Field(default_factory=dict)
    gcp_attributes: Attributes = Field(default_factory=dict)
    policy: Name | None = None

    @property
    def node_count(self) -> int:
        return self.nodes

    @property
    def zones_to_try(self) -> list[str]:
        return ["workspace"]

    @property
    def has_own_cluster(self) -> bool:
        return self.cluster in ("job", "all_purpose")


def volume_url(host: str | None, profile: str | None, path: str) -> str:
    """Return the URL of a path in a Databricks volume."""
    return f"databricks://{profile or ''}@{(host or '').removeprefix('https://').rstrip('/')}{path}"
