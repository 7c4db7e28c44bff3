"""Lists the files of an hf: model's folder, and puts them in the store."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from gpuflow.core.errors import BadInput
from gpuflow.core.home import scratch_folder
from gpuflow.core.progress import note
from gpuflow.core.store import Store, keys
from gpuflow.core.units import size
from gpuflow.training.formats import hub
from gpuflow.training.formats.files import FormatError, digest_of
from gpuflow.training.formats.tensorfile import read_header

CONFIG = "config.json"
# In a folder's stored files, this one holds its number of parameters.
PARAMETERS = "gpuflow-parameters"


def store_folder(location: str, store: Store) -> str:
    """Put a model's folder in the store as one archive, unless it is there. Return the key."""
    files = model_files(folder := Path(location))
    key, parameters = keys.pretrained(version := version_of(files)), count_weights(files)
    if version not in store.children(keys.PRETRAINED):
        note(f"Storing {location} ({size(sum(each.stat().st_size for each in files))})")
        with scratch_folder() as scratch:
            with _zip(scratch / "small", small_files(folder)) as archive:
                archive.writestr(PARAMETERS, str(parameters))
            store.take(scratch / "small", keys.without_weights(key))
            _zip(scratch / "whole", files).close()
            store.take(scratch / "whole", key)
    return key


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def small_files(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_file() and matches(p.name, hub.SMALL_FILES))


def model_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise BadInput(f"model.name: there is no folder {folder}")
    weights = hub.weights_among(sorted(each.name for each in folder.iterdir()))
    if not weights and (folder / CONFIG).exists():
        raise BadInput(f"model.name: {folder} has no weights, such as model.safetensors")
    return [*small_files(folder), *(folder / name for name in weights)]


def version_of(files: list[Path]) -> str:
    return digest_of([(str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in files])


def count_weights(files: list[Path]) -> int:
    """Count the weights in the files. A pickle is taken to hold 32-bit numbers."""
    try:
        headers = [read_header(each) for each in files if each.suffix == ".safetensors"]
    except FormatError as error:
        raise BadInput(f"model.name: {error}") from None
    pickled = sum(each.stat().st_size // 4 for each in files if each.suffix == ".bin")
    return pickled + sum(math.prod(at.shape) for each in headers for at in each.extents.values())


def _zip(path: Path, files: list[Path]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(path, "w", strict_timestamps=False)
    for file in files:
        archive.write(file, file.name)
    return archive
