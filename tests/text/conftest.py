from pathlib import Path

import numpy as np
import pytest

from gpuflow.core.job.schema import job_from
from gpuflow.core.progress import Note, listening
from gpuflow.data.sharding import shard_dataset
from gpuflow.training.trainer.samples import Samples


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    from support.language import tiny_model

    return tiny_model(tmp_path_factory.mktemp("base"))


class Sharded:
    def __init__(self, dataset, store, notes):
        self.dataset, self._folder, self.said = dataset, Path(store.location, "shards"), notes

    def read(self, split):
        samples = Samples(self.dataset, split, 0, self.dataset.samples(split), self._folder)
        return samples.tokens(np.arange(len(samples.ids)))

    def rows(self, split):
        return sorted((row.tokens.tolist(), row.marks.tolist()) for row in self.read(split)[0])


@pytest.fixture
def shard(store, base):
    def shard(source, train=None, model=base, **data):
        sections = {"data": {"source": str(source), **data}, "train": train}
        job, notes = job_from({"name": "x", "model": {"name": f"hf:{model}"}, **sections}), []
        with listening(lambda each: notes.append(each.text) if isinstance(each, Note) else None):
            return Sharded(shard_dataset(job, store), store, "\n".join(notes))

    return shard
