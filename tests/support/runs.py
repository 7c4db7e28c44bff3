"""Runs that never trained, for what is decided from their records."""

import math
from datetime import UTC, datetime

from gpuflow.core.job.schema import job_from
from gpuflow.core.run.lease import Lease
from gpuflow.core.run.record import RunRecord, new_run_id
from gpuflow.core.run.run import Run


def made_up_record(sections=None, **fields):
    job = job_from({"name": "test", "data": {"source": "sklearn:digits"}, **(sections or {})})
    known = {"run_id": new_run_id(job.name), "name": job.name, "started_at": datetime.now(UTC)}
    return RunRecord(**known, target="local", job=job.model_dump(mode="json"), **fields)


def write_model(folder, classes, columns=None, inputs=None):
    """A real model folder. Its answer is the first class, whatever the row."""
    import torch

    from gpuflow.training.formats.model import ModelDescription
    from gpuflow.training.formats.spec import input_shape
    from gpuflow.training.trainer.weights import save_weights

    columns = columns or [{"name": "x", "mean": 0, "std": 1, "flag_missing": False}]
    inputs = inputs or {"kind": "table", "columns": columns}
    shape = input_shape(inputs)
    kind = {
        "name": "mlp",
        "args": {"hidden": []},
        "input_shape": shape,
        "num_classes": len(classes),
    }
    weight, bias = torch.zeros(len(classes), math.prod(shape)), -torch.arange(len(classes)).float()
    save_weights({"1.weight": weight, "1.bias": bias}, folder / "model.safetensors")
    about = ModelDescription("run", made_up_record().job, None, kind, classes, inputs)
    (folder / "gpuflow.json").write_bytes(about.dump())
    return folder


def made_up_run(store, sections=None, **fields):
    record = made_up_record(sections, **fields)
    return Run(store, record, Lease.take(store, record.run_id, "run"))
