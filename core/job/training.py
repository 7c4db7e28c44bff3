"""Defines the `model`, `train` and `evaluate` sections."""

from __future__ import annotations

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    WrapValidator,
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
    Whole,
    absolute,
    absolute_unless_url,
    shaped,
    shorthand_for,
)
from gpuflow.core.job.problems import suggestion
from gpuflow.training.formats.spec import HF, TIMM, is_users_model
from gpuflow.training.tasks.base import Task
from gpuflow.training.tasks.registry import TASKS

OWN_MODELS = ("mlp", "cnn")
_ON_THE_HUB = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")
StopSignal = Literal["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"]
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
        return self.name.rpartition(":")[0] if is_users_model(self.name) else None

    @property
    def is_timm(self) -> bool:
        return self.name.startswith(TIMM)

    @property
    def is_hf(self) -> bool:
        return self.name.startswith(HF)

    @property
    def folder(self) -> str | None:
        """Return the folder of an hf: model that is not on the Hub."""
        return self.name.removeprefix(HF) if self.name.startswith(f"{HF}/") else None

    @property
    def is_torchvision(self) -> bool:
        return self.name not in OWN_MODELS and ":" not in self.name

    @property
    def takes_rgb(self) -> bool:
        return self.is_torchvision or self.is_timm

    @field_validator("name", mode="before")
    @classmethod
    def _locate_file(cls, name: Any, info: ValidationInfo) -> Any:
        if isinstance(name, str) and name.startswith(HF):
            return HF + _hf_name(type(name)(name.removeprefix(HF).strip()), info)
        if not isinstance(name, str) or not (is_users_model(name) or name.endswith(".py")):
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


def _hf_name(name: str, info: ValidationInfo) -> str:
    if name.startswith((".", "/", "~")):
        return str(absolute(name, info))
    # As it is copied from a browser.
    bare = name.removeprefix("https://huggingface.co/").strip("/")
    if not _ON_THE_HUB.fullmatch(bare):
        raise ValueError(
            f"should be hf:ORG/NAME, hf:ORG/NAME@REVISION or hf:./folder, not {name!r}"
        )
    return bare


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


class EarlyStop(Section):
    metric: Name = "loss"
    patience: Count = 3


class Lora(Section):
    rank: Count = 16
    # By default, twice the rank.
    alpha: Positive | None = None
    dropout: Annotated[Number, Field(ge=0, lt=1)] = 0
    # The names of the layers to adapt. By default, all linear ones but the output layer.
    targets: Texts | None = None

    @field_validator("targets")
    @classmethod
    def _read_pefts_word(cls, targets: list[str] | None) -> list[str] | None:
        return None if targets == ["all-linear"] else targets


def _lora(value: Any, _: Any) -> Lora | Literal[False] | None:
    """Read the field by its type, so that a mistake is not reported for each type in turn."""
    if value is None or value is False:
        return value
    return Lora.model_validate({} if value is True else value)


def _early_stop(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


def _class_weights(value: Any) -> Any:
    if value not in (None, "balanced") and not isinstance(value, dict):
        raise ValueError("should be balanced, or weights by class, such as {fraud: 10}")
    return value


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _command(value: Any) -> Any:
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value and all(isinstance(w, str | int | float) for w in value):
        return value
    raise ValueError("should be a line for the shell, or a list of a program and its arguments")


def _module(name: str) -> str:
    if name.endswith(".py") or not re.fullmatch(r"\w[\w-]*(\.\w[\w-]*)*", name):
        raise ValueError(f"should be a name for `python -m`, such as pkg.train, not {name!r}")
    return name


def _signal(value: Any) -> Any:
    return f"SIG{value.upper().removeprefix('SIG')}" if isinstance(value, str) else value


def _pattern(text: str) -> str:
    try:
        groups = re.compile(text).groups
    except re.error as error:
        raise ValueError(f"{text!r} is no regular expression: {error}") from None
    if groups != 1:
        raise ValueError(r"should have one group, around the number, as in 'loss: (\S+)'")
    return text


class Train(Section):
    task: Literal[tuple(TASKS)] = "classification"  # type: ignore[valid-type]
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
    # By default they are used for every model but the user's own.
    cuda_graphs: bool | None = None
    gpu_decode: bool = False
    augment: Annotated[list[Augmentation], OneOrMore] = Field(default_factory=list)
    workers: Whole | None = None
    seed: Annotated[Whole, Field(lt=2**62)] = 0
    checkpoint: Checkpointing = Checkpointing()
    warm_start: bool = False
    early_stop: Annotated[
        EarlyStop | None, shorthand_for("metric"), BeforeValidator(_early_stop)
    ] = None
    class_weights: Annotated[
        dict[Text, Positive] | Literal["balanced"] | None, BeforeValidator(_class_weights)
    ] = None

    # For an hf: model.
    lora: Annotated[Lora | Literal[False] | None, WrapValidator(_lora)] = None
    quantize: Literal["4bit"] | None = None
    max_length: Annotated[Count, Field(ge=8)] | None = None
    packing: bool = True
    # By default it is used where the activations would not fit.
    activation_checkpointing: bool | None = None

    script: LocalPath | None = None
    module: Annotated[Text, AfterValidator(_module)] | None = None
    command: Annotated[list[Text] | str, BeforeValidator(_command)] | None = None
    # On Databricks: a notebook's path in the workspace, or the main class of a JAR.
    notebook: Annotated[Text, shaped(r"/.+", "an absolute path in the workspace")] | None = None
    main_class: Name | None = None
    args: Annotated[list[Text], BeforeValidator(_words)] = Field(default_factory=list)
    resume_args: Annotated[list[Text], BeforeValidator(_words)] = Field(default_factory=list)
    workdir: LocalPath | None = None
    stop_signal: Annotated[StopSignal | None, BeforeValidator(_signal)] = None
    metrics: dict[Name, Annotated[Text, AfterValidator(_pattern)]] = Field(default_factory=dict)

    @property
    def runs_on_node(self) -> bool:
        """Return whether it names a program of the user's that our runner starts."""
        return bool(self.script or self.module or self.command)

    @property
    def uses_torchrun(self) -> bool:
        return bool(self.script or self.module)

    @property
    def kind(self) -> Task:
        return TASKS[self.task]

    @model_validator(mode="before")
    @classmethod
    def _add_tasks_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict) or str(given.get("task")) not in TASKS:
            return given
        usual = TASKS[given["task"]].train_defaults
        return given | {key: value for key, value in usual.items() if given.get(key) is None}

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if self.class_weights and not self.kind.has_classes:
            raise ValueError(f"class_weights need classes, and the task is {self.task}")
        # Validation generates nothing.
        known = [
            n for n in dict.fromkeys(["loss", *self.kind.metrics]) if n not in self.kind.floors
        ]
        if self.early_stop and (metric := self.early_stop.metric) not in known:
            raise ValueError(
                f"early_stop.metric: {self.task} has {', '.join(known)}, and no {metric}."
                f"{suggestion(metric, known)}"
            )
        return self

    @model_validator(mode="after")
    def _check_own_code(self) -> Self:
        if self.script and self.command:
            raise ValueError("give script or command, not both")
        programs = self.script, self.module, self.command, self.notebook, self.main_class
        if sum(map(bool, programs)) > 1:
            raise ValueError("give only one of script, module, command, notebook and main_class")
        if self.args and not any(programs):
            raise ValueError("args are passed to a script or a command, and there is neither")
        if self.resume_args and not self.runs_on_node:
            raise ValueError(
                "resume_args are passed to a script or a command, and there is neither"
            )
        if (self.stop_signal or self.metrics) and not self.runs_on_node:
            field = "stop_signal" if self.stop_signal else "metrics"
            raise ValueError(f"{field} is for a script, a module or a command, and there is none")
        return self


class Evaluate(Section):
    script: LocalPath | None = None
    args: Annotated[list[Text], BeforeValidator(_words)] = Field(default_factory=list)
