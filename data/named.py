"""Sources that have a name instead of a path: `sklearn:digits` and `torchvision:NAME`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.core.errors import BadInput
from gpuflow.core.home import gpuflow_home
from gpuflow.core.job.data import NAMED_SOURCES
from gpuflow.core.job.problems import suggestion
from gpuflow.data.shard_store import ShardStore
from gpuflow.training.formats.array_files import Chunk
from gpuflow.training.formats.array_shards import rows_per_chunk
from gpuflow.training.formats.files import digest_of
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.parts import Part, join_array_features, join_parts, shard_arrays
from gpuflow.training.formats.shards import SPLITS, Dataset

DIGITS = "sklearn:digits"
_TORCHVISION = ("MNIST", "FashionMNIST", "KMNIST", "QMNIST", "EMNIST", "CIFAR10", "CIFAR100")
_KNOWN = (DIGITS, *(f"torchvision:{name}" for name in _TORCHVISION))


def is_named(source: str) -> bool:
    return source.startswith(NAMED_SOURCES)


def check_name(source: str) -> None:
    if source not in _KNOWN:
        raise BadInput(
            f"data.source: {source} is not known.{suggestion(source, _KNOWN)} "
            f"The named sources are {', '.join(_KNOWN)}."
        )


def shard_named(source: str, shard_store: ShardStore, holdout: Holdout) -> Dataset:
    identity = [source, holdout.identity if source == DIGITS or holdout.validation else None]

    def shard(chunks: Iterator[Chunk]) -> Part:
        return shard_arrays(source, chunks, None, holdout, shard_store.scratch, shard_store.keep)

    def make_part() -> Part:
        if source == DIGITS:
            return shard(_digits())
        sets = _download(source)
        names = [name.partition(" - ")[0] for name in sets[0].classes]
        return replace(shard(_chunks(sets, names)), classes=names)

    part = shard_store.part(identity, make_part)
    dataset = join_parts("arrays", source, digest_of(identity), [part], join_array_features([part]))
    # In their publishers' order, which everybody's confusion matrices use.
    return dataset if source == DIGITS else replace(dataset, classes=part.classes)


def files_of(source: str) -> str:
    """Return the path of a named dataset's own files, for a script that reads them itself."""
    if source == DIGITS:
        spec = find_spec("sklearn")
        assert spec is not None and spec.origin is not None
        return str(Path(spec.origin).parent / "datasets" / "data" / "digits.csv.gz")
    _download(source)
    return str(_download_folder(source))


def _digits() -> Iterator[Chunk]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    yield (digits.images * (255 / 16)).round().astype(np.uint8), digits.target, None


def _chunks(sets: list[Any], names: list[str]) -> Iterator[Chunk]:
    for split, samples in zip(SPLITS[:2], sets, strict=True):
        x, targets = np.asarray(samples.data), np.asarray(samples.targets)
        # QMNIST has further columns, on who wrote each digit.
        y = np.array(names)[targets if targets.ndim == 1 else targets[:, 0]]
        step = rows_per_chunk(x[0].nbytes)
        for start in range(0, len(x), step):
            yield x[start : start + step], y[start : start + step], split


def _download_folder(source: str) -> Path:
    return gpuflow_home() / "downloads" / source.partition(":")[2]


def _download(source: str) -> list[Any]:
    import torchvision
    from filelock import FileLock

    name, folder = source.partition(":")[2], _download_folder(source)
    options = {"split": "balanced"} if name == "EMNIST" else {}
    folder.parent.mkdir(parents=True, exist_ok=True)
    load = getattr(torchvision.datasets, name)
    try:
        with FileLock(folder.with_suffix(".lock")), redirect_stdout(sys.stderr):
            return [load(folder, train=train, download=True, **options) for train in (True, False)]
    except (OSError, RuntimeError, EOFError) as error:
        raise BadInput(
            f"data.source: {source} could not be downloaded into {folder}. Check the network, "
            f"delete that folder, or point data.source at your own copy. The cause: {error}"
        ) from None
