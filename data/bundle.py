"""Packs a job's own files, at the start of a run or beforehand for a deployment's workers."""

from __future__ import annotations

import hashlib
import io
import urllib.request
import zipfile
from dataclasses import asdict, dataclass, field
from http.client import HTTPException
from pathlib import Path

from gpuflow.core.errors import BadInput
from gpuflow.core.home import gpuflow_home
from gpuflow.core.job.fields import is_url
from gpuflow.core.job.schema import Job, code_files, runs_own_program, uses_transformers
from gpuflow.core.job.targets import all_recipes
from gpuflow.core.job.training import is_weights_name
from gpuflow.core.progress import note
from gpuflow.core.store import Store, keys
from gpuflow.core.torch_environment import requirements_of, text_modules
from gpuflow.core.units import size
from gpuflow.data.pretrained import store_pretrained
from gpuflow.data.requirements import pack_packages, pack_requirements
from gpuflow.data.source import Source
from gpuflow.data.workdir import pack_workdir
from gpuflow.training.formats.files import dump_versioned, load_versioned

FORMAT = 1
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class CodeBundle:
    """Keys in the store, by the paths that they were packed from."""

    files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, store: Store, key: str) -> CodeBundle:
        return cls(**load_versioned(_read(store, key), FORMAT, store.url(key)))


def store_bundle(job: Job, store: Store) -> str:
    """Store the job's code and return the bundle's key. Each run fetches URLs for itself."""
    files = {
        origin: _keep(store, _pack(name, origin, job, store))
        for name, origin in _origins(job).items()
        if not is_url(origin)
    }
    weights = job.model.folder or job.model.pretrained
    is_file = isinstance(weights, str) and not (is_url(weights) or is_weights_name(weights))
    if is_file and not runs_own_program(job):
        files[str(weights)] = str(store_pretrained(job.model, store))
    return _keep(store, dump_versioned(asdict(CodeBundle(files)), FORMAT))


def packed_inputs(job: Job, store: Store, bundle: CodeBundle) -> dict[str, bytes]:
    """Return the job's code, requirements and recipes, by their names in a run's folder."""
    inputs = {
        name: _read(store, key)
        if (key := bundle.files.get(origin))
        else _pack(name, origin, job, store)
        for name, origin in _origins(job).items()
    }
    # An image or a platform's runtime may lack them.
    if uses_transformers(job) and not (job.environment.requirements or job.environment.python):
        inputs[keys.REQUIREMENTS] = pack_packages(requirements_of(text_modules(job.train.quantize)))
    if job.train.workdir in bundle.files:
        members = zipfile.ZipFile(io.BytesIO(inputs[keys.CODE])).namelist()
        for name, file in code_files(job).items():
            if Path(file).relative_to(job.train.workdir or "").as_posix() not in members:
                raise BadInput(f"{name}: {file} is not among the deployed files. Deploy again.")
    return inputs


def _origins(job: Job) -> dict[str, str]:
    recipes = (each.script for target in job.targets().values() for each in all_recipes(target))
    named = {keys.CODE: job.train.workdir, keys.REQUIREMENTS: job.environment.requirements}
    named |= {keys.recipe_name(script): script for script in recipes}
    return {name: origin for name, origin in named.items() if origin}


def _pack(name: str, origin: str, job: Job, store: Store) -> bytes:
    elsewhere = (
        store.location,
        gpuflow_home(),
        job.data.source,
        job.model.pretrained,
        job.model.folder,
        *(each.source for each in job.inputs.values()),
    )
    leave_out = [Path(each) for each in elsewhere if isinstance(each, str | Path)]
    if name == keys.REQUIREMENTS:
        return pack_requirements(Path(origin), leave_out)
    if name != keys.CODE:
        return read_recipe(origin)
    archive = pack_workdir(Path(origin), [Path(f) for f in code_files(job).values()], leave_out)
    note(f"Packed {origin} ({size(len(archive))})")
    return archive


def _keep(store: Store, content: bytes) -> str:
    key = keys.code_bundle(hashlib.sha256(content).hexdigest())
    store.write(key, content)
    return key


def _read(store: Store, key: str) -> bytes:
    if (content := store.read(key)) is None:
        raise BadInput(
            f"{store.url(key)}, which `gpuflow deploy` wrote, is not there. Give this worker "
            "access to the same store, or deploy again."
        )
    return content


def read_recipe(location: str) -> bytes:
    if location.startswith(("http://", "https://")):
        try:
            with urllib.request.urlopen(location, timeout=_TIMEOUT_SECONDS) as response:
                content = bytes(response.read())
        except (OSError, HTTPException) as error:
            raise BadInput(f"target.recipes: {location} cannot be fetched: {error}") from None
    else:
        source = Source(location, "target.recipes")
        if not source.is_one_file:
            raise BadInput(f"target.recipes: {location} is a folder, not a script")
        content = source.read(next(source.files()).path)
    # As an editor on Windows saves it, no shell would run it.
    return content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
