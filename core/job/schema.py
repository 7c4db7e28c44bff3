"""Defines the job as a whole."""

from __future__ import annotations

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from gpuflow.core.errors import BadInput
from gpuflow.core.job.clouds import CloudTarget
from gpuflow.core.job.data import Data
from gpuflow.core.job.document import read_document, with_overrides
from gpuflow.core.job.environment import Environment
from gpuflow.core.job.fields import (
    Location,
    Positive,
    Seconds,
    Section,
    TargetSection,
    Text,
    Whole,
    job_folder,
    shorthand_for,
)
from gpuflow.core.job.inputs import Inputs
from gpuflow.core.job.managed import DatabricksTarget, volume_url
from gpuflow.core.job.problems import explain, suggestion
from gpuflow.core.job.retraining import Gate, Mlflow, Notify, Retention, Schedule
from gpuflow.core.job.targets import Fallback, LocalTarget, SshTarget, Target
from gpuflow.core.job.text import check_text_settings, with_text_defaults
from gpuflow.core.job.training import Evaluate, Model, Train

# Within the 120 days for which GCP accepts a deadline.
_LONGEST_SECONDS = 100 * 86400
_USUAL_VALIDATION = 0.1
# The fields of `train` that put the user's own program in the built-in trainer's place.
OWN_PROGRAMS = ("script", "module", "command", "notebook", "main_class")
# With those, the fields that only such a program has a use for.
OF_OWN_PROGRAMS = {*OWN_PROGRAMS, "args", "resume_args", "stop_signal", "metrics"}
NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


class Limits(Section):
    retries: Whole = 3
    recoveries: Whole = 3
    stall: Seconds = 1800
    max_duration: Seconds | None = None
    max_cost: Positive | None = None

    @field_validator("max_duration")
    @classmethod
    def _check_duration(cls, seconds: float | None) -> float | None:
        if (seconds or 0) > _LONGEST_SECONDS:
            raise ValueError("should be at most 100d")
        return seconds


class Job(Section):
    """The description of a training run, with absolute paths."""

    name: Text
    store: Location | None = None
    target: Target = LocalTarget()
    fallbacks: list[Fallback] = Field(default_factory=list)
    data: Data = Data()
    inputs: Inputs = Field(default_factory=dict)
    model: Model = Model()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    environment: Environment = Environment()
    limits: Limits = Limits()
    gate: Gate = Gate()
    schedule: Annotated[Schedule | None, shorthand_for("cron")] = None
    retention: Retention | None = None
    mlflow: Annotated[Mlflow | None, shorthand_for("uri")] = None
    notify: Annotated[Notify | None, shorthand_for("block")] = None

    @classmethod
    def load(cls, path: str | PathLike[str], overrides: Mapping[str, Any] | None = None) -> Job:
        """Read a YAML or JSON job file. `overrides` maps names such as `train.lr` to values."""
        file = Path(path).expanduser()
        return job_from(read_document(file), overrides, file.absolute().parent, str(path))

    def targets(self) -> dict[str, TargetSection]:
        """Return the target and then its fallbacks, by their fields in the job."""
        later = {f"fallbacks[{index}]": each for index, each in enumerate(self.fallbacks)}
        return {"target": self.target, **later}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not NAME_PATTERN.fullmatch(name):
            raise ValueError(
                "should be at most 63 letters, digits, dots, dashes and underscores, "
                f"starting with a letter or digit, not {name!r}"
            )
        return name

    @model_validator(mode="before")
    @classmethod
    def _add_text_defaults(cls, given: Any) -> Any:
        return with_text_defaults(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check_whole(self, info: ValidationInfo) -> Self:
        if self.inputs and not self.train.runs_on_node:
            raise ValueError(
                "inputs are for train.script, train.module or train.command. The built-in trainer "
                "reads data.source."
            )
        if not (self.data.source or self.data.on_nodes or runs_own_program(self)):
            raise ValueError("the job needs one of data.source, train.script or train.command")
        if self.evaluate.script and not runs_own_program(self):
            raise ValueError(
                "evaluate.script goes with train.script or train.command; "
                "the built-in trainer scores its own model"
            )
        target = self.target
        if self.fallbacks and isinstance(target, LocalTarget | SshTarget):
            raise ValueError(
                f"fallbacks are for when a cloud or cluster has no capacity, and "
                f" target.kind is {target.kind}"
            )
        if self.data.on_nodes and any(
            isinstance(each, CloudTarget) and each.min_nodes for each in self.targets().values()
        ):
            raise ValueError("with data.on_nodes no node can be left out. Remove min_nodes.")
        if self.data.on_nodes and isinstance(target, SshTarget):
            hosts = len(target.named_hosts())
            if min(target.node_count, target.min_nodes or hosts) < hosts:
                raise ValueError(
                    "with data.on_nodes every host holds a part of the data, so none can be a "
                    "spare or be left out. Remove target.nodes and target.min_nodes."
                )
        if runs_in_workspace(self) and {each.kind for each in self.targets().values()} != {
            "databricks"
        }:
            raise ValueError("train.notebook and train.main_class need a databricks target")
        source = self.data.source or ""
        if isinstance(target, DatabricksTarget) and source.startswith("/Volumes/"):
            source = volume_url(target.host, target.profile, source)
            self.data = self.data.model_copy(update={"source": source})
        for name, each in self.inputs.items():
            if isinstance(target, DatabricksTarget) and each.source.startswith("/Volumes/"):
                source = volume_url(target.host, target.profile, each.source)
                self.inputs[name] = each.model_copy(update={"source": source})
        files = code_files(self)
        if self.train.workdir is None and (files or self.train.runs_on_node):
            folder = job_folder(info)
            if files and not all(Path(file).is_relative_to(folder) for file in files.values()):
                folder = Path(next(iter(files.values()))).parent
            self.train = self.train.model_copy(update={"workdir": str(folder)})
        for field, file in files.items():
            if not Path(file).is_relative_to(self.train.workdir or "/"):
                raise ValueError(
                    f"{field}: {file} is outside train.workdir, {self.train.workdir}, "
                    "and only that folder is sent to the nodes"
                )
        return self

    @model_validator(mode="after")
    def _check_gate(self) -> Self:
        if runs_in_workspace(self) and self.train.warm_start:
            raise ValueError("train.warm_start: a notebook or JAR is not given the champion")
        if self.gate.per_class and (runs_own_program(self) or not self.train.kind.has_classes):
            raise ValueError(
                "gate.per_class is for the built-in trainer's classifiers. Use gate.min."
            )
        if runs_own_program(self):
            if (compare := self.gate.compare) and not compare.has_direction:
                raise ValueError(
                    f"gate.compare: the name {compare.metric} does not say which way is better. "
                    f"Write {{metric: {compare.metric}, better: higher}}, or lower."
                )
            return self
        known, errors = self.train.kind.metrics, self.train.kind.errors
        for name in self.gate.metrics:
            if name not in known:
                raise ValueError(
                    f"gate: the built-in trainer reports {', '.join(known)}, "
                    f"and no {name}.{suggestion(name, known)}"
                )
            if self.gate.min.get(name, 0) > 1 and name not in errors:
                raise ValueError(f"gate.min.{name}: {name} is at most 1, so no model could pass")
        if (compare := self.gate.compare) and compare.metric in errors:
            compare = compare.model_copy(update={"better": "lower"})
            self.gate = self.gate.model_copy(update={"compare": compare})
        return self

    @model_validator(mode="after")
    def _check_trainer(self) -> Self:
        if runs_own_program(self):
            return self
        check_text_settings(self.data, self.model, self.train)
        split, image = self.data.split, self.data.image
        if self.train.early_stop and split.validation == 0:
            raise ValueError("train.early_stop needs a data.split.validation above 0")
        if self.train.early_stop and split.validation is None:
            validation = min(_USUAL_VALIDATION, (1 - split.fraction) / 2)
            split = split.model_copy(update={"validation": validation})
            self.data = self.data.model_copy(update={"split": split})
        if (image.crop_pct or image.crop_mode or image.interpolation) and not self.model.is_timm:
            raise ValueError(
                "data.image: crop_pct, crop_mode and interpolation are for timm models"
            )
        return self


def job_from(
    document: Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    folder: Path | None = None,
    origin: str = "The job",
) -> Job:
    try:
        context = {"folder": (folder or Path.cwd()).resolve()}
        return Job.model_validate(with_overrides(document, overrides or {}), context=context)
    except ValidationError as error:
        raise BadInput(explain(error, Job, origin)) from None


def overridden(job: Job, overrides: Mapping[str, Any] | None) -> Job:
    """Return a validated copy with the overrides, so a job built in code meets the same rules."""
    return job_from(job.model_dump(warnings=False), overrides)


def with_new_limits(job: Job, overrides: Mapping[str, Any] | None) -> Job:
    """Override a job for a resume. Only limits may change, or the checkpoint might not fit."""
    for name in overrides or {}:
        if name.partition(".")[0] != "limits":
            raise BadInput(f"{name}: a resume can change only limits. Start a new run instead.")
    return overridden(job, overrides)


def runs_own_program(job: Job) -> bool:
    return any(getattr(job.train, name) for name in OWN_PROGRAMS)


def runs_in_workspace(job: Job) -> bool:
    """Return whether the job is a notebook or a JAR, which Databricks starts without our runner."""
    return bool(job.train.notebook or job.train.main_class)


def uses_transformers(job: Job) -> bool:
    return job.model.is_hf and not runs_own_program(job)


def code_files(job: Job) -> dict[str, str]:
    """Return the user's source files that the job names, by field."""
    model_file = None if runs_own_program(job) else job.model.file
    named = {
        "train.script": job.train.script,
        "evaluate.script": job.evaluate.script,
        "model.name": model_file,
    }
    return {field: file for field, file in named.items() if file}
