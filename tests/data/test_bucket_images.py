"""Images that the nodes shard from their bucket."""

import numpy as np
import pytest

from gpuflow.core import BadInput
from gpuflow.core.job.schema import overridden
from gpuflow.data.bucket_images import PINNED
from gpuflow.data.sharding import shard_dataset
from gpuflow.data.source import Source
from gpuflow.training.formats.inputs import listing_key
from gpuflow.training.formats.shards import SPLITS, Dataset
from gpuflow.training.runner.bucket_images import join_verdicts
from gpuflow.training.runner.diagnosis import Failure
from gpuflow.training.trainer.samples import Samples
from support.data import write_images
from support.nodes import Node
from support.runs import made_up_run

pytestmark = pytest.mark.slow


@pytest.fixture
def put(bucket, tmp_path):
    import s3fs

    def write(files):
        s3fs.S3FileSystem().pipe({f"{bucket}/{name}": data for name, data in files.items()})

    folder = write_images(tmp_path / "pets", ["cat", "dog"], range(15))
    write({str(each.relative_to(folder)): each.read_bytes() for each in folder.glob("*/*")})
    return write


def prepared(store, bucket, train=None, **data):
    target = {"kind": "ssh", "hosts": ["a", "b"]}
    run = made_up_run(store, {"target": target, "data": {"source": bucket, **data}, "train": train})
    run.lease.release()
    dataset = shard_dataset(run.job, store)
    pinned, listing = dataset.features.pop(PINNED)
    store.write(listing_key(run.key("inputs"), pinned.name), listing.dump())
    store.write(run.key("data.json"), dataset.dump())
    run.record.inputs = [pinned]
    return run


def samples_of(dataset, split, start, stop, folder):
    samples = Samples(dataset, split, start, stop, folder)
    return list(zip(*samples.files(np.arange(start, stop)), strict=True))


def sharded_on(nodes, run, machines):
    """Return the dataset, and by split all that the nodes' ranks read."""
    made = [Node(run, machines / str(rank), rank, nodes) for rank in range(nodes)]
    for node in made:
        node.supplies.fetch_rest()
    verdicts, _ = join_verdicts([node.supplies.check_images() for node in made], run.dataset())
    found = {split: [] for split in SPLITS}
    for rank, node in enumerate(made):
        node.supplies.write_image_shards(verdicts)
        dataset = Dataset.load((node.folder / "attempt-1/data.json").read_bytes())
        folder, bounds = node.host.images.values()
        for split in SPLITS:
            found[split] += samples_of(
                dataset, split, *bounds[split][rank : rank + 2], machines / folder
            )
    return dataset, found


@pytest.mark.parametrize("has_table", [False, True])
def test_any_number_of_nodes_has_the_samples_that_the_controller_would_make(
    store, bucket, put, tmp_path, has_table
):
    data, train = {"split": {"validation": 0.2}}, None
    if has_table:
        rows = (f"{kind}/{n}.png,{n / 2}" for kind in ("cat", "dog") for n in range(15))
        (tmp_path / "ages.csv").write_text("\n".join(["file,label", *rows]))
        data["labels"], train = str(tmp_path / "ages.csv"), {"task": "regression"}
    run = prepared(store, bucket, train, **data)
    assert store.children("shards") == []
    (one, alone), (two, shared) = (sharded_on(n, run, tmp_path / f"{n} hosts") for n in (1, 2))
    assert (one.layout, alone) == (two.layout, shared)

    usual = shard_dataset(overridden(run.job, {"data.shard_on": "controller"}), store)
    assert (usual.version, usual.classes) == (one.version, one.classes)
    for split in SPLITS:
        theirs = samples_of(usual, split, 0, usual.samples(split), tmp_path / store.url("shards"))
        assert sorted(theirs) == sorted(shared[split]) != []


def test_a_sample_is_checked_first_and_the_nodes_name_the_rest(
    store, bucket, put, tmp_path, monkeypatch
):
    put({"cat/torn.png": b"no image"})
    with pytest.raises(BadInput, match=r"(?s)a sample of 31 images.*cat/torn\.png"):
        prepared(store, bucket)
    read, real = [], Source.read
    monkeypatch.setattr("gpuflow.data.bucket_images._SAMPLE", 2)
    monkeypatch.setattr(Source, "read", lambda self, path: read.append(path) or real(self, path))
    with pytest.raises(Failure, match=r"(?s)1 of its images cannot be read.*cat/torn\.png"):
        sharded_on(1, prepared(store, bucket), tmp_path)
    assert len(read) == 2
    _, found = sharded_on(1, prepared(store, bucket, skip_unreadable=True), tmp_path)
    assert sum(map(len, found.values())) == 30
