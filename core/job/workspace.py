"""Defines the file that describes a Databricks workspace."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

from gpuflow.core.errors import BadInput
from gpuflow.core.job.clouds import OWN_TAG_PREFIX, Project
from gpuflow.core.job.document import read_document
from gpuflow.core.job.fields import Location, Name, Section, Text, shaped
from gpuflow.core.job.problems import explain

_REGIONS = {"aws": r"[a-z]{2}-[a-z]+-\d+", "gcp": r"[a-z]+-[a-z]+\d+"}


class Workspace(Section):
    # Short, as the names of buckets and roles are made of it.
    name: Annotated[
        Text,
        shaped(r"[a-z][a-z0-9-]{1,28}[a-z0-9]", "3 to 30 lower-case letters, digits and dashes"),
    ]
    cloud: Literal["aws", "gcp"]
    region: Name
    account_id: Annotated[
        Text, shaped(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "the Databricks account's id")
    ]
    project: Project | None = None
    service_account: Name | None = None
    tags: dict[Text, Text] = Field(default_factory=dict)
    store: Location | None = None

    @classmethod
    def load(cls, path: Path) -> Workspace:
        try:
            return cls.model_validate(
                read_document(path), context={"folder": path.resolve().parent}
            )
        except ValidationError as error:
            raise BadInput(explain(error, cls, str(path))) from None

    @model_validator(mode="after")
    def _check_cloud(self) -> Self:
        if not re.fullmatch(_REGIONS[self.cloud], self.region):
            raise ValueError(f"region: {self.region} is not the name of a region of {self.cloud}")
        for name in ("project", "service_account"):
            if (getattr(self, name) is None) == (self.cloud == "gcp"):
                raise ValueError(f"{name} is required on gcp, and is not for aws")
        if ours := [key for key in self.tags if key.lower().startswith(OWN_TAG_PREFIX)]:
            raise ValueError(f"tags: {ours[0]} begins with {OWN_TAG_PREFIX}, as only gpuflow's may")
        return self
