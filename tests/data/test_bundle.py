import shutil

import pytest
import torch

from gpuflow.core import BadInput
from gpuflow.core.job.schema import job_from, overridden
from gpuflow.data.bundle import CodeBundle, packed_inputs, store_bundle


def test_all_of_a_jobs_own_files_outlive_their_folder(store, tmp_path):
    (folder := tmp_path / "project").mkdir()
    for name in ("net.py", "requirements.txt", "recipe.sh"):
        (folder / name).write_text("# content\n")
    torch.save({}, folder / "weights.pt")
    document = {
        "name": "test",
        "target": {"kind": "ssh", "hosts": ["a"], "recipes": ["recipe.sh"]},
        "data": {"source": "sklearn:digits"},
        "model": {"name": "net.py:build", "pretrained": "weights.pt"},
        "environment": {"requirements": "requirements.txt"},
    }
    job = job_from(document, folder=folder)
    before, key = packed_inputs(job, store, CodeBundle()), store_bundle(job, store)
    weights = (folder / "weights.pt").read_bytes()
    shutil.rmtree(folder)
    bundle = CodeBundle.load(store, key)
    assert (packed_inputs(job, store, bundle), len(before)) == (before, 3)
    assert store.read(bundle.files[job.model.pretrained]) == weights
    with pytest.raises(BadInput, match="not among the deployed files"):
        packed_inputs(overridden(job, {"model.name": f"{folder}/new.py:build"}), store, bundle)
    store.delete("shipments")
    with pytest.raises(BadInput, match="access to the same store"):
        CodeBundle.load(store, key)
