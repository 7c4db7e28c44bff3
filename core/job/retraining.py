"""Defines the sections for a recurring job: its schedule, gate, retention and notifications."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import Field, WrapValidator, field_validator, model_validator

from gpuflow.core.job.fields import (
    Count,
    Name,
    Number,
    OneOrMore,
    Section,
    Text,
    shaped,
)
from gpuflow.core.job.metrics import Better, direction_of
from gpuflow.core.job.problems import suggestion

Occasion = Literal["promoted", "held", "rejected", "failed", "may-still-be-billing"]
Share = Annotated[Number, Field(ge=0, le=1)]
REFERENCE = re.compile(r"env:[A-Za-z_]\w*|block:[a-z0-9-]+")


class Compare(Section):
    metric: Name
    better: Better = "higher"
    tolerance: Annotated[Number, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _find_direction(self) -> Self:
        if "better" not in self.model_fields_set and (better := direction_of(self.metric)):
            self.better = better
        return self

    @property
    def has_direction(self) -> bool:
        return "better" in self.model_fields_set


def _compare(value: Any, _: Any) -> Compare | Literal[False] | None:
    """Read the field by its type, so that a mistake is not reported for each type in turn."""
    if value is None or isinstance(value, bool):
        return False if value is False else None
    return Compare.model_validate({"metric": value} if isinstance(value, str) else value)


class Gate(Section):
    min: dict[str, Number] = Field(default_factory=dict)
    max: dict[str, Number] = Field(default_factory=dict)
    # With None, the main metric is compared within its noise.
    compare: Annotated[Compare | Literal[False] | None, WrapValidator(_compare)] = None
    baseline: bool = True
    allow_drift: bool = False
    # By metric: a floor for every class, or floors for some.
    per_class: dict[Literal["precision", "recall", "f1"], Share | dict[Text, Share]] = Field(
        default_factory=dict
    )
    allow_lost_classes: bool = False
    max_shrink: Share = 0.3
    approve: bool = False

    @property
    def metrics(self) -> list[str]:
        return [*self.min, *self.max, *([self.compare.metric] if self.compare else [])]

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        for name, floor in self.min.items():
            if floor > self.max.get(name, floor):
                raise ValueError(f"min.{name} is above max.{name}, so no model could pass")
        return self


class Schedule(Section):
    cron: Name
    timezone: Name = "UTC"

    @field_validator("cron")
    @classmethod
    def _check_cron(cls, cron: str) -> str:
        shape = "five fields (minute, hour, day, month, weekday), such as '0 3 * * 1'"
        # Libraries disagree on where a sixth field goes.
        if len(cron.split()) != 5:
            raise ValueError(f"should be {shape}, not {cron!r}")
        try:
            CronSim(cron, datetime.now(UTC))
        except CronSimError as error:
            raise ValueError(f"{str(error).lower()} in {cron!r}. It should be {shape}") from None
        return " ".join(cron.split())

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        if name != "UTC" and name not in (known := available_timezones()):
            hint = suggestion(name, known)
            raise ValueError(f"should be a time zone such as Europe/Berlin, not {name!r}.{hint}")
        return name

    def next_time(self) -> datetime | None:
        return next(CronSim(self.cron, datetime.now(ZoneInfo(self.timezone))), None)


class Retention(Section):
    runs: Count


class Mlflow(Section):
    uri: Name
    experiment: Name | None = None

    @field_validator("uri")
    @classmethod
    def _check_uri(cls, uri: str) -> str:
        parts = urlsplit(uri)
        if parts.password or re.search("password|token|secret|pwd", parts.query, re.IGNORECASE):
            raise ValueError("holds a secret. Give it by reference, as env:NAME or block:NAME")
        if not (REFERENCE.fullmatch(uri) or uri == "databricks" or "://" in uri):
            raise ValueError(
                "should be a tracking URI, such as https://HOST, sqlite:////PATH or databricks"
            )
        return uri


class Notify(Section):
    block: Annotated[Name, shaped(r"[a-z0-9-]+/[a-z0-9-]+", "TYPE/NAME, as in slack-webhook/ml")]
    events: Annotated[list[Occasion], OneOrMore] = Field(
        default_factory=lambda: list(get_args(Occasion))
    )
