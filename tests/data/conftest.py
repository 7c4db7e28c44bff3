from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from gpuflow.core.job.schema import job_from
from gpuflow.data.sharding import shard_dataset
from gpuflow.data.source import Source
from gpuflow.training.formats.shards import even_bounds
from gpuflow.training.trainer.samples import Samples


class Sharded:
    """A dataset, read back as the trainer reads it."""

    def __init__(self, dataset, store):
        self.dataset, self.folder = dataset, Path(store.location, "shards")

    def read(self, split, start=0, stop=None):
        stop = self.dataset.samples(split) if stop is None else stop
        samples = Samples(self.dataset, split, start, stop, self.folder)
        x, y = (samples.files if samples.are_files else samples.arrays)(np.arange(start, stop))
        return x, [self.dataset.classes[label] for label in y] if self.dataset.classes else list(y)

    def samples(self, split):
        x, y = self.read(split)
        return sorted(zip(map(bytes, x), y, strict=True))

    def class_counts_by_rank(self, ranks):
        bounds = even_bounds(self.dataset.samples("train"), ranks)
        return [Counter(self.read("train", *bounds[r : r + 2])[1]) for r in range(ranks)]


@pytest.fixture
def shard(store):
    def shard(source, train=None, **data):
        job = job_from({"name": "x", "data": {"source": str(source), **data}, "train": train})
        return Sharded(shard_dataset(job, store), store)

    return shard


@pytest.fixture
def table(shard, tmp_path):
    def table(content, name="table.csv", **data):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return shard(tmp_path / name, **data)

    return table


@pytest.fixture
def reads(monkeypatch):
    """The source files that are opened."""
    seen = []
    for name in ("open", "read"):

        def spy(source, path, original=getattr(Source, name)):  # noqa: B008
            seen.append(path)
            return original(source, path)

        monkeypatch.setattr(Source, name, spy)
    return seen
