"""Defines the `target` section for Kubernetes and Slurm."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from gpuflow.core.job.fields import (
    Count,
    LocalPath,
    Name,
    OneOrMore,
    Seconds,
    TargetSection,
    Text,
    Whole,
    shaped,
)
from gpuflow.core.job.logins import Login
from gpuflow.core.units import parse_duration

_ObjectName = Annotated[
    Text, shaped(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", "in small letters, digits, dashes and dots")
]
_Word = Annotated[Text, shaped(r"\w[\w.,:+/@=-]*", "one word")]
_Folder = Annotated[Text, shaped(r'[^\n"\\%]+', 'a path with none of ", \\ and %')]
_Option = Annotated[
    Text, shaped(r'--[a-z][a-z-]*(=[^\n"\\]+)?', "as in --exclusive or --constraint=a100")
]
# gpuflow's own, and those that have a field.
_TAKEN_OPTIONS = (
    *("array", "chdir", "error", "export", "job-name", "no-requeue", "ntasks", "ntasks-per-node"),
    *("open-mode", "output", "signal", "wait", "wrap", "clusters", "nodes", "time"),
)


def _time_limit(value: Any) -> float:
    # To Slurm a bare number is minutes, and 2:00 two minutes.
    if not isinstance(value, str) or not value.strip()[-1:].isalpha():
        raise ValueError("should have its unit, as in 90m, 4h or 2d")
    if (seconds := parse_duration(value)) < 120:
        raise ValueError("should be at least 2m, to leave time for a last checkpoint")
    return seconds


class QueuedTarget(TargetSection):
    kind: str
    # These three are for each node.
    gpus: Whole = 0
    cpus: Count | None = None
    memory: str | None = None
    nodes: Count = 1
    create_timeout: Seconds | None = None

    @property
    def node_count(self) -> int:
        return self.nodes


_Quantity = Annotated[Text, shaped(r"\d+(\.\d+)?[MGT]i?", "a size such as 512Mi or 64Gi")]


class KubernetesTarget(QueuedTarget):
    needs_deadline = True

    kind: Literal["kubernetes"]
    kubeconfig: LocalPath | None = None
    context: Name | None = None
    namespace: _ObjectName | None = None
    memory: _Quantity | None = None
    shared_memory: _Quantity | None = None
    node_selector: dict[Text, Text] = Field(default_factory=dict)
    tolerations: list[dict[str, JsonValue]] = Field(default_factory=list)
    service_account: _ObjectName | None = None
    pull_secrets: Annotated[list[_ObjectName], OneOrMore] = Field(default_factory=list)
    queue: _ObjectName | None = None
    claim: _ObjectName | None = None
    claim_path: Annotated[Text, shaped(r"[^/].*", "a path from the claim's top")] | None = None
    store_secret: _ObjectName | None = None
    pod: dict[Literal["metadata", "spec"], dict[str, JsonValue]] = Field(default_factory=dict)

    @property
    def files(self) -> dict[str, str | None]:
        return {"kubeconfig": self.kubeconfig}


class SlurmTarget(QueuedTarget):
    kind: Literal["slurm"]
    login: Login | None = None
    key: LocalPath | None = None
    known_hosts: LocalPath | None = None
    ssh_config: LocalPath | None = None
    jump: Login | None = None
    folder: _Folder = "~/.gpuflow"
    scratch: _Folder | None = None
    partition: _Word | None = None
    account: _Word | None = None
    qos: _Word | None = None
    gpu: _Word | None = None
    memory: Annotated[Text, shaped(r"0|\d+[MGT]", "a size such as 512M or 64G")] | None = None
    # It stays as it is typed, since its seconds could not be told from a bare number.
    time: Annotated[str, BeforeValidator(lambda value: _time_limit(value) and value)] | None = None
    modules: Annotated[list[_Word], OneOrMore] = Field(default_factory=list)
    options: Annotated[list[_Option], OneOrMore] = Field(default_factory=list)

    @property
    def files(self) -> dict[str, str | None]:
        return {"key": self.key, "known_hosts": self.known_hosts, "ssh_config": self.ssh_config}

    @property
    def time_seconds(self) -> float | None:
        return parse_duration(self.time) if self.time else None

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for option in self.options:
            if (name := option[2:].partition("=")[0]) in _TAKEN_OPTIONS:
                remedy = f"Use target.{name}." if name in ("nodes", "time") else "Remove it."
                raise ValueError(f"options: --{name} is gpuflow's to set. {remedy}")
        if self.gpu and not self.gpus:
            raise ValueError("gpu names a type. Say in gpus how many of it each node needs.")
        return self
