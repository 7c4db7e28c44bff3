"""Describes a Pulumi program as plain data, so that `plan` shows exactly what a run sends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Ref:
    """An output of another resource."""

    resource: str
    # It may be a path, with dots.
    attribute: str = "id"
    prefix: str = ""

    def __str__(self) -> str:
        return f"{self.prefix}${{{self.resource}.{self.attribute}}}"


@dataclass(frozen=True)
class Secret:
    """A value that Pulumi encrypts in its state, and leaves out of its output."""

    text: str = field(repr=False)


@dataclass(frozen=True)
class Resource:
    # As in gcp:compute/network:Network. A program begins with its provider.
    type: str
    name: str
    # By the names of Pulumi's Python SDK.
    inputs: dict[str, Any]
    # What it needs and does not refer to.
    after: tuple[str, ...] = ()
    # Whether a later `up` may change it. A working machine must never be replaced over drift.
    follows_changes: bool = False
    secret_outputs: tuple[str, ...] = ()
    # The name of its provider, if that is not the first.
    provider: str | None = None
    # Whether it stays when the stack is destroyed, or no longer has it.
    is_kept: bool = False

    @property
    def is_function(self) -> bool:
        """Return whether this is a provider's function, which only computes a value for others."""
        return self.type.endswith("_output")


def shown(resource: Resource) -> dict[str, Any]:
    """Return a resource as `gpuflow plan` shows it."""
    inputs = filled_in(resource.inputs, str, str)
    return {"type": resource.type, "name": resource.name, "inputs": inputs}


def filled_in(value: Any, ref: Callable[[Ref], Any], secret: Callable[[str], Any]) -> Any:
    """Return the value with its references and secrets replaced, and its None values dropped."""
    if isinstance(value, Ref):
        return ref(value)
    if isinstance(value, Secret):
        return secret(value.text)
    if isinstance(value, dict):
        return {k: filled_in(v, ref, secret) for k, v in value.items() if v is not None}
    if isinstance(value, list):
        return [filled_in(each, ref, secret) for each in value]
    return value
