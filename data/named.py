"""Sources that have a name instead of a path: `sklearn:digits` and `torchvision:NAME`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.core.errors import BadInput
from gpuflow.core.home import gpuflow_home
from gpuflow.core.job.data import NAMED_SOURCES
from gpuflow.core.job.problems import suggestion
from gpuflow.core.torch_environment import make_importable
from gpuflow.data.shard_store import ShardStore
from gpuflow.training.formats.array_files import Chunk
from gpuflow.training.formats.array_shards import rows_per_chunk
from gpuflow.training.formats.files import digest_of
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.parts import Part, join_array_features, join_parts, shard_arrays
from gpuflow.training.formats.shards import SPLITS, Dataset

DIGITS = "sklearn:digits"
# "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI
# repository under CC BY 4.0. This is scikit-learn's file of it, without that library's 150 MB.
_DIGITS_FILE = Path(__file__).with_name("digits.csv.gz")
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
        return str(_DIGITS_FILE)
    _download(source)
    return str(_download_folder(source))


def _digits() -> Iterator[Chunk]:
    rows = np.loadtxt(_DIGITS_FILE, delimiter=",")
    images, labels = rows[:, :-1].reshape(-1, 8, 8), rows[:, -1].astype(int)
    yield (images * (255 / 16)).round().astype(np.uint8), labels, None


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
    make_importable()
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
