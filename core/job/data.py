"""Defines the `data` section."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from gpuflow.core.job.fields import (
    Count,
    Location,
    Number,
    OneOrMore,
    Positive,
    Section,
    Text,
    Texts,
    absolute_unless_url,
)

NAMED_SOURCES = ("sklearn:", "torchvision:")


def _source(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str) and value.startswith(NAMED_SOURCES):
        return value
    return absolute_unless_url(value, info)


class HeldOut(Section):
    fraction: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    by: Text | None = None
    test: Texts | None = None
    time: Text | None = None
    validation: Annotated[Number, Field(ge=0, lt=1)] | None = None

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.by and self.time:
            raise ValueError("give by or time, not both")
        if self.fraction + (self.validation or 0) >= 1:
            raise ValueError("fraction and validation together leave nothing to train on")
        return self


class Image(Section):
    size: Count | None = None
    mean: Annotated[list[Number] | None, OneOrMore] = None
    std: Annotated[list[Positive] | None, OneOrMore] = None
    # For timm's models, in its words.
    crop_pct: Annotated[Number, Field(ge=0.1, le=2)] | None = None
    crop_mode: Literal["center", "squash", "border"] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None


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
    text: Text | None = None
    labels: Location | None = None
    features: Texts | None = None
    drop: Texts = Field(default_factory=list)
    categorical: Texts = Field(default_factory=list)
    missing: Texts = Field(default_factory=list)
    decimal: Literal[".", ","] | None = None
    encoding: Annotated[Text, AfterValidator(_encoding)] | None = None
    sheet: Text | None = None
    day_first: bool | None = None
    each_node: Literal["all", "share"] = "all"
    # For images in a bucket. By default the nodes shard them, unless they are this machine.
    shard_on: Literal["nodes", "controller"] | None = None

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.source and self.on_nodes:
            raise ValueError("give source or on_nodes, not both")
        if self.on_nodes is not None and not self.on_nodes.startswith("/"):
            raise ValueError("on_nodes should be an absolute path on the nodes")
        if self.on_nodes and self.split.test is not None:
            raise ValueError("split.test is for a source. On nodes, name the folder test.")
        if self.on_nodes and (self.labels or self.split.time):
            raise ValueError("labels and split.time are for a source, and not for on_nodes")
        if self.features is not None and self.drop:
            raise ValueError("give features or drop, not both")
        if self.label is not None and self.label in (self.features or ()):
            raise ValueError(f"the label, {self.label}, cannot also be one of the features")
        return self
