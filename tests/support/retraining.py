"""Takes a job through the real sharding, trainer and gate in about a second, with no flow."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

from gpuflow.core.registry.versions import Versions
from gpuflow.infra.attempts.launch import launch_for
from gpuflow.infra.lifecycle.finish import pass_gate, take_scores
from gpuflow.tasks.prepare import dataset_for
from gpuflow.training.formats.spec import DATASET, SPEC
from gpuflow.training.trainer.main import main
from support.ranks import run_ranks
from support.runs import made_up_run


def retrain(store, source, data=None, train=None, spoil=None, ranks=1, **sections):
    """Return the run's record. `spoil` may change the model's folder before it is judged."""
    data = {"source": str(source), **(data or {})}
    run = made_up_run(store, {"data": data, "train": train, **sections})
    dataset, profile = dataset_for(run.job, store, False)
    store.write(run.key("data.json"), dataset.dump())
    if profile:
        store.write(run.key("columns.json"), profile.dump())
    champion = Versions(store, run.job.name).champion()
    run.record.data_version, run.record.champion = dataset.version, champion and champion.version

    launch = launch_for(run, 1, "train", {f"node-{rank}": 0 for rank in range(ranks)})
    attempt, model = Path(tempfile.mkdtemp()), Path(store.url(run.key("model")))
    places = {"shard_dir": store.url("shards"), "code_dir": str(attempt), "output_dir": str(model)}
    places["champion_dir"] = champion and store.url(champion.folder)
    rest = {"device": "cpu", "backend": "gloo", "restored_ranks": 0}
    places["pretrained"] = run.job.model.folder
    (attempt / SPEC).write_text(json.dumps(launch.trainer | places | rest))
    (attempt / DATASET).write_bytes(dataset.dump())
    assert not any(run_ranks(ranks, main, attempt))
    shutil.rmtree(attempt)
    (model / "gpuflow.json").write_text(launch.description)
    if spoil:
        spoil(model)

    take_scores(run)
    pass_gate(run, score_late=None)
    run.save()
    run.lease.release()
    return run.record


def churn_rows(count, seed=0, cents_from=None):
    """Rows of a table in which about a quarter of the customers leave, mostly big spenders."""
    dice = np.random.default_rng(seed)
    spend, calls = dice.lognormal(3.8, 0.5, count), dice.poisson(2, count)
    plans = dice.choice(["basic", "plus", "pro"], count, p=[0.6, 0.3, 0.1])
    risk = 5 * (np.log(spend) - 4.2) + 0.6 * (calls - 2) + dice.logistic(size=count)
    if cents_from is not None:
        spend[cents_from:] *= 100
    labels = np.where(risk > 0, "left", "stayed")
    return [
        {"monthly_spend": f"{s:.2f}", "calls": c, "plan": p, "label": y}
        for s, c, p, y in zip(spend, calls, plans, labels, strict=True)
    ]


def write_rows(path, rows):
    lines = [rows[0], *(row.values() for row in rows)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path
