"""Defines the `environment` section."""

from __future__ import annotations

import json
from base64 import b64encode
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from gpuflow.core.job.fields import (
    LocalPath,
    Section,
    Text,
    VariableName,
    absolute,
    shaped,
)
from gpuflow.core.job.retraining import REFERENCE

REGISTRY_USER, REGISTRY_PASSWORD = "GPUFLOW_REGISTRY_USER", "GPUFLOW_REGISTRY_PASSWORD"


def _reference(text: str) -> str:
    if not REFERENCE.fullmatch(text):
        raise ValueError("should be a reference, env:NAME or block:NAME, never the secret itself")
    return text


def _as_block(value: Any) -> Any:
    """Take a list of commands for their lines."""
    is_lines = isinstance(value, list) and all(isinstance(each, str) for each in value)
    return "\n".join(value) if is_lines else value


class Environment(Section):
    requirements: LocalPath | None = None
    python: str | None = None
    image: (
        Annotated[Text, shaped(r"\w[\w.:/@-]*", "an image's name, such as ubuntu:24.04")] | None
    ) = None
    setup: Annotated[Text, BeforeValidator(_as_block)] | None = None
    env: dict[VariableName, Text] = Field(default_factory=dict)
    secrets: dict[VariableName, Annotated[str, AfterValidator(_reference)]] = Field(
        default_factory=dict
    )

    @field_validator("python", mode="before")
    @classmethod
    def _locate_python(cls, value: Any, info: ValidationInfo) -> Any:
        # A bare name is looked up on the node, and so is the home folder.
        on_node = isinstance(value, str) and ("/" not in value or value.startswith("~/"))
        return value if on_node else absolute(value, info)

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.python and self.requirements:
            raise ValueError("python is used as it is, so requirements cannot be given with it")
        if twice := self.env.keys() & self.secrets.keys():
            raise ValueError(f"{min(twice)} is in both env and secrets")
        if self.image and len({REGISTRY_USER, REGISTRY_PASSWORD} & {*self.env, *self.secrets}) == 1:
            raise ValueError(f"a registry's login is {REGISTRY_USER} and {REGISTRY_PASSWORD}")
        if self.image and REGISTRY_PASSWORD in self.env:
            raise ValueError(f"env is stored in plain text, so put {REGISTRY_PASSWORD} in secrets")
        return self


def full_image_name(image: str) -> str:
    """Return the image's name with its registry, which is Docker Hub if it names none."""
    first, slash, _ = image.partition("/")
    has_registry = slash and (first == "localhost" or "." in first or ":" in first)
    return image if has_registry else f"docker.io/{'' if slash else 'library/'}{image}"


def registry_auth(environment: Environment, secrets: dict[str, str]) -> str:
    """Return the registry login in the form of Docker's config.json, or "" if there is none."""
    if not (login := registry_login(environment, secrets)):
        return ""
    registry = full_image_name(str(environment.image)).partition("/")[0]
    registry = "https://index.docker.io/v1/" if registry == "docker.io" else registry
    return json.dumps({"auths": {registry: {"auth": b64encode(":".join(login).encode()).decode()}}})


def registry_login(environment: Environment, secrets: dict[str, str]) -> tuple[str, str] | None:
    if not environment.image or REGISTRY_PASSWORD not in secrets:
        return None
    return (environment.env | secrets)[REGISTRY_USER], secrets[REGISTRY_PASSWORD]
