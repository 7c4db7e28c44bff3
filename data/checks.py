"""Makes the quick checks of a job, which need neither torch nor Prefect."""

from __future__ import annotations

import ast
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from gpuflow.core.errors import BadInput
from gpuflow.core.job.fields import is_url
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.schema import Job, code_files, runs_own_program, uses_transformers
from gpuflow.core.job.targets import all_recipes
from gpuflow.core.job.training import is_weights_name
from gpuflow.core.store.filesystems import require_extra

_OWN_MODEL_ARGS = {"mlp": ("hidden",), "cnn": ("channels", "dropout")}


def check_inputs(job: Job) -> None:
    check_code(job)
    check_surroundings(job)


def check_code(job: Job) -> None:
    """Check the code and other files that a deployment takes along to its workers."""
    locations = {
        "environment.requirements": job.environment.requirements,
        "train.workdir": job.train.workdir,
        **code_files(job),
    }
    for path, target in job.targets().items():
        for number, recipe in enumerate(all_recipes(target)):
            locations[f"{path}.recipes[{number}]"] = recipe.script
    if isinstance(job.model.pretrained, str) and not is_weights_name(job.model.pretrained):
        locations["model.pretrained"] = job.model.pretrained
    if uses_transformers(job):
        locations["model.name"] = job.model.folder
    for field, location in locations.items():
        if location:
            _check_location(field, location)
    for field, file in code_files(job).items():
        _check_code(field, Path(file), job)
    if job.train.module:
        _check_module(job.train.module, job)
    check_model_args(job)


def check_surroundings(job: Job) -> None:
    """Check the data, extras and secrets that must exist wherever the flow runs."""
    if job.store and is_url(job.store):
        require_extra(job.store, "store")
    for field, location in outside_locations(job).items():
        _check_location(field, location)
    python = None if job.environment.image else job.environment.python
    if python and job.target.is_this_machine and not shutil.which(Path(python).expanduser()):
        raise BadInput(f"environment.python: there is no program {python}")
    references = {f"environment.secrets.{k}": v for k, v in job.environment.secrets.items()}
    if job.mlflow:
        references["mlflow.uri"] = job.mlflow.uri
        if find_spec("mlflow") is None:
            raise BadInput("mlflow: install gpuflow with its mlflow extra, gpuflow[mlflow]")
    for field, reference in references.items():
        if reference.startswith("env:") and reference[4:] not in os.environ:
            raise BadInput(f"{field}: the variable {reference[4:]} is not set")


def outside_locations(job: Job) -> dict[str, str]:
    """Return the files and URLs that a run reads in place, by field."""
    locations = {f"target.{name}": file for name, file in job.target.files.items()}
    if job.data.source is not None:
        from gpuflow.data.named import check_name, is_named

        if is_named(job.data.source):
            check_name(job.data.source)
        else:
            locations["data.source"] = job.data.source
    locations |= {f"inputs.{name}": each.source for name, each in job.inputs.items()}
    # One that is not there may yet be in the source.
    if (labels := job.data.labels) and (is_url(labels) or Path(labels).exists()):
        locations["data.labels"] = labels
    return {field: location for field, location in locations.items() if location}


def _check_location(field: str, location: str) -> None:
    if is_url(location):
        require_extra(location, field)
    elif not (path := Path(location)).exists():
        beside = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
        raise BadInput(f"{field}: {location} does not exist.{suggestion(path.name, beside)}")


def _check_code(field: str, file: Path, job: Job) -> None:
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except OSError as error:
        raise BadInput(f"{field}: {file} cannot be read: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        # The nodes' own Python may be newer than this one, and know more syntax.
        if job.environment.python or job.environment.image:
            return
        remedy = "" if file.suffix == ".py" else " For other programs, use train.command."
        raise BadInput(f"{field}: {file} is not valid Python: {error}.{remedy}") from None
    if field == "model.name":
        function = job.model.name.rpartition(":")[2]
        names = {
            getattr(node, attribute, None)
            for node in ast.walk(tree)
            for attribute in ("name", "asname", "id")
        }
        if not names & {function, "*"}:
            hint = suggestion(function, filter(None, names))
            raise BadInput(f"model.name: {file} defines no {function}.{hint}")


def _check_module(name: str, job: Job) -> None:
    """Refuse a module that the working folder lacks, unless it may be installed or built."""
    workdir, environment, parts = Path(job.train.workdir or ""), job.environment, name.split(".")
    places = [top.joinpath(*parts) for top in (workdir, workdir / "src")]
    for file in (f for each in places for f in (Path(f"{each}.py"), each / "__main__.py")):
        if file.is_file():
            return _check_code("train.module", file, job)
    is_ours = any((top / parts[0]).is_dir() for top in (workdir, workdir / "src"))
    has_others = environment.requirements or environment.python or environment.image
    may_be_installed = not is_ours and (has_others or find_spec(parts[0]))
    if not (may_be_installed or environment.setup):
        beside = (each.stem for place in places for each in place.parent.glob("*.py"))
        raise BadInput(
            f"train.module: {workdir} has no {'/'.join(parts)}.py, and no __main__.py in such a "
            f"folder.{suggestion(parts[-1], beside)}"
        )


def check_model_args(job: Job) -> None:
    known = None if runs_own_program(job) else _OWN_MODEL_ARGS.get(job.model.name)
    for name, value in job.model.args.items() if known else ():
        if name not in (known or ()):
            raise BadInput(f"model.args.{name}: {job.model.name} takes {' and '.join(known or ())}")
        if name == "dropout":
            if not isinstance(value, int | float) or not 0 <= value < 1:
                raise BadInput("model.args.dropout: should be a number from 0 up to 1")
        elif not isinstance(value, list) or not all(type(n) is int and n > 0 for n in value):
            raise BadInput(f"model.args.{name}: should be a list of widths, such as [64, 32]")
