"""The `data`, `model`, `train`, `evaluate` and `environment` sections."""

from __future__ import annotations

import json
import re
import shlex
from base64 import b64encode
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from gpuflow.core.job.document import Spelled
from gpuflow.core.job.fields import (
    Count,
    LocalPath,
    Name,
    Number,
    OneOrMore,
    Positive,
    Seconds,
    Section,
    Text,
    Texts,
    VariableName,
    Whole,
    absolute,
    absolute_unless_url,
    shaped,
    shorthand_for,
)
from gpuflow.core.job.retraining import REFERENCE

OWN_MODELS = ("mlp", "cnn")
REGISTRY_USER, REGISTRY_PASSWORD = "GPUFLOW_REGISTRY_USER", "GPUFLOW_REGISTRY_PASSWORD"
Augmentation = Literal["crop", "flip", "vflip", "rotate", "color", "trivial", "erase"]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Spelled):
        return (int if isinstance(value, int) else float)(value)  # type: ignore[call-overload,arg-type]
    return str(value) if isinstance(value, str) else value


class Model(Section):
    name: str = "mlp"
    pretrained: bool | str = False
    args: Annotated[dict[str, JsonValue], BeforeValidator(_plain)] = Field(default_factory=dict)

    @property
    def file(self) -> str | None:
        return self.name.rpartition(":")[0] or None

    @property
    def is_torchvision(self) -> bool:
        return self.name not in OWN_MODELS and self.file is None

    @field_validator("name", mode="before")
    @classmethod
    def _locate_file(cls, name: Any, info: ValidationInfo) -> Any:
        if not isinstance(name, str) or not (":" in name or name.endswith(".py")):
            return name
        file, _, function = name.rpartition(":")
        if not file.endswith(".py") or not function.isidentifier():
            raise ValueError(f"your own model is named as file.py:function, not as {name!r}")
        return f"{absolute(type(name)(file), info)}:{function}"

    @field_validator("pretrained", mode="before")
    @classmethod
    def _locate_weights(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) or (isinstance(value, str) and is_weights_name(value)):
            return value
        if not isinstance(value, str):
            raise ValueError("should be true, false, a torchvision weights name, a path or a URL")
        return absolute_unless_url(value, info)


def is_weights_name(text: str) -> bool:
    return re.fullmatch(r"[A-Z][A-Z0-9_]+", text) is not None


class Optimizer(Section):
    name: Literal["sgd", "adam", "adamw"] = "sgd"
    momentum: Annotated[Number, Field(ge=0, lt=1)] | None = None
    nesterov: bool = False
    weight_decay: Annotated[Number, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _check_momentum(self) -> Self:
        if self.name != "sgd" and (self.momentum is not None or self.nesterov):
            raise ValueError(f"momentum and nesterov belong to sgd, not to {self.name}")
        if self.nesterov and self.momentum == 0:
            raise ValueError("nesterov needs a momentum above 0")
        return self


class Outer(Section):
    """The outer step of diloco, with its published settings."""

    lr: Positive = 0.7
    momentum: Annotated[Number, Field(ge=0, lt=1)] = 0.9


class LrSchedule(Section):
    name: Literal["constant", "cosine", "linear", "step"] = "constant"
    warmup_steps: Whole = 0
    every_epochs: Count = 1
    gamma: Positive = 0.1


class Checkpointing(Section):
    every: Seconds = 300
    every_steps: Count | None = None
    scratch: Texts | None = None


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _command(value: Any) -> Any:
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value and all(isinstance(w, str | int | float) for w in value):
        return value
    raise ValueError("should be a line for the shell, or a list of a program and its arguments")


class Train(Section):
    strategy: Literal["ddp", "average", "diloco", "fsdp"] = "ddp"
    sync_every: Count = 50
    outer: Outer = Outer()
    epochs: Count = 5
    max_steps: Count | None = None
    batch_size: Count = 64
    accumulate: Count = 1
    lr: Positive | None = None
    optimizer: Annotated[Optimizer, shorthand_for("name")] = Optimizer()
    lr_schedule: Annotated[LrSchedule, shorthand_for("name")] = LrSchedule()
    clip_norm: Positive | None = None
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    compile: bool = False
    cuda_graphs: bool = True
    gpu_decode: bool = False
    augment: Annotated[list[Augmentation], OneOrMore] = Field(default_factory=list)
    workers: Whole | None = None
    seed: Annotated[Whole, Field(lt=2**62)] = 0
    checkpoint: Checkpointing = Checkpointing()
    warm_start: bool = False

    script: LocalPath | None = None
    command: Annotated[list[Text] | str, BeforeValidator(_command)] | None = None
    # On Databricks: a notebook's path in the workspace, or the main class of a JAR.
    notebook: Annotated[Text, shaped(r"/.+", "an absolute path in the workspace")] | None = None
    main_class: Name | None = None
    args: Annotated[list[Text], BeforeValidator(_words)] = Field(default_factory=list)
    workdir: LocalPath | None = None

    @model_validator(mode="after")
    def _check_own_code(self) -> Self:
        if self.script and self.command:
            raise ValueError("give script or command, not both")
        if sum(map(bool, (self.script or self.command, self.notebook, self.main_class))) > 1:
            raise ValueError("give only one of script, command, notebook and main_class")
        if self.args and not (self.script or self.command or self.notebook or self.main_class):
            raise ValueError("args are passed to a script or a command, and there is neither")
        return self


class Evaluate(Section):
    script: LocalPath | None = None
    args: Annotated[list[Text], BeforeValidator(_words)] = Field(default_factory=list)


def _reference(text: str) -> str:
    if not REFERENCE.fullmatch(text):
        raise ValueError("should be a reference, env:NAME or block:NAME, never the secret itself")
    return text


class Environment(Section):
    requirements: LocalPath | None = None
    python: str | None = None
    image: (
        Annotated[Text, shaped(r"\w[\w.:/@-]*", "an image's name, such as ubuntu:24.04")] | None
    ) = None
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
    """With its registry, which is Docker Hub if it names none."""
    first, slash, _ = image.partition("/")
    has_registry = slash and (first == "localhost" or "." in first or ":" in first)
    return image if has_registry else f"docker.io/{'' if slash else 'library/'}{image}"


def registry_auth(environment: Environment, secrets: dict[str, str]) -> str:
    """The login as Docker's config.json has it, or nothing."""
    if not (login := registry_login(environment, secrets)):
        return ""
    registry = full_image_name(str(environment.image)).partition("/")[0]
    registry = "https://index.docker.io/v1/" if registry == "docker.io" else registry
    return json.dumps({"auths": {registry: {"auth": b64encode(":".join(login).encode()).decode()}}})


def registry_login(environment: Environment, secrets: dict[str, str]) -> tuple[str, str] | None:
    if not environment.image or REGISTRY_PASSWORD not in secrets:
        return None
    return (environment.env | secrets)[REGISTRY_USER], secrets[REGISTRY_PASSWORD]


NAMED_SOURCES = ("sklearn:", "torchvision:")


def _source(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str) and value.startswith(NAMED_SOURCES):
        return value
    return absolute_unless_url(value, info)


class HeldOut(Section):
    fraction: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    by: Text | None = None
    test: Texts | None = None


class Image(Section):
    size: Count | None = None
    mean: Annotated[list[Number] | None, OneOrMore] = None
    std: Annotated[list[Positive] | None, OneOrMore] = None


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"should be a name such as cp1251 or shift_jis, not {name!r}") from None
    return name


class Data(Section):
    source: Annotated[str, BeforeValidator(_source)] | None = None
    on_nodes: str | None = None
    split: HeldOut = HeldOut()
    image: Image = Image()
    skip_unreadable: bool = False
    label: Text | None = None
    features: Texts | None = None
    drop: Texts = Field(default_factory=list)
    categorical: Texts = Field(default_factory=list)
    missing: Texts = Field(default_factory=list)
    decimal: Literal[".", ","] | None = None
    encoding: Annotated[Text, AfterValidator(_encoding)] | None = None
    each_node: Literal["all", "share"] = "all"

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.source and self.on_nodes:
            raise ValueError("give source or on_nodes, not both")
        if self.on_nodes is not None and not self.on_nodes.startswith("/"):
            raise ValueError("on_nodes should be an absolute path on the nodes")
        if self.on_nodes and self.split.test is not None:
            raise ValueError("split.test is for a source. On nodes, name the folder test.")
        if self.features is not None and self.drop:
            raise ValueError("give features or drop, not both")
        if self.label is not None and self.label in (self.features or ()):
            raise ValueError(f"the label, {self.label}, cannot also be one of the features")
        return self
