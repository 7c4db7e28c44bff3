"""The built-in trainer beside its peers on one GPU. Arguments: [arrays|jpegs] [REPEATS].

It needs only torch and torchvision, so the data is made up and the trainer runs with no flow.
"""

import math
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch
from contest import ROOT, Task, contest, jpegs_in, peer, print_ratios, run_ranks, torchrun

sys.path.insert(0, str(ROOT / "tests"))

from peers.workload import IMAGENET, MNIST

from gpuflow.training.formats.parts import Part, join_array_features, join_parts
from gpuflow.training.formats.shards import SPLITS
from gpuflow.training.formats.spec import DATASET, SPEC, Settings, TrainerSpec
from gpuflow.training.runner.survey import survey
from support.data import write_idx_pair
from support.ranks import DEFAULTS, Outcome, blobs

TRAIN = "import sys, pathlib, gpuflow.training.trainer.main as m; m.main(pathlib.Path(sys.argv[1]))"
DATA = {"split": {"fraction": 0.2}, "skip_unreadable": False, "features": None, "label": None}


def index(task, shards):
    found = survey(task.data, str(shards), DATA)
    parts = [Part.from_dict(part) for part in found["parts"]]
    features = join_array_features(parts) if found["kind"] == "arrays" else {}
    return join_parts(found["kind"], task.data, "1", parts, features)


def ours(task, dataset, shards, **settings):
    shape, statistics = ([1, 28, 28], MNIST) if task.model == "mlp" else ([3, 224, 224], IMAGENET)
    cosine = {"lr_schedule": {"name": "cosine", "warmup_steps": 0}, "checkpoint_seconds": 5}
    samples = dataset.samples("train")

    def contender():
        attempt = Path(tempfile.mkdtemp(dir=shards.parent))
        spec = TrainerSpec(
            Settings(**DEFAULTS | task.job(**settings)["train"] | cosine),
            {"name": task.model, "args": {}, "input_shape": shape, "num_classes": 10},
            {"kind": dataset.kind, "shape": shape, "scale": 255, **statistics},
            {split: [0, dataset.samples(split)] for split in SPLITS},
            *("cuda", "nccl", str(shards), str(attempt / "code"), str(attempt / "output"), None, 0),
        )
        (attempt / SPEC).write_bytes(spec.dump())
        (attempt / DATASET).write_bytes(dataset.dump())
        run_ranks(task, [*torchrun(1), "--no-python", sys.executable, "-c", TRAIN, attempt])
        outcome, per_epoch = Outcome(attempt, [0]), math.ceil(samples / task.batch_size)
        warm, *_, last = (each for each in outcome.events("progress") if each["step"] >= per_epoch)
        later_samples = (last["step"] - warm["step"]) * samples / per_epoch
        return {
            "samples_per_second": last["samples_per_second"],
            "accuracy": float(outcome.confusion.trace() / outcome.confusion.sum()),
            "after_first_epoch": later_samples / (last["seconds"] - warm["seconds"]),
        }

    return contender


def compare(title, task, folder, repeats, variants):
    dataset = index(task, shards := folder / "shards")
    peers = {"plain DDP": peer(task, "plain_ddp"), "hand-tuned": peer(task, "hand_tuned", "ddp")}
    if find_spec("lightning"):
        peers["Lightning"] = peer(task, "lightning_ddp")
    else:
        print("Lightning is left out, as it is not installed")
    own = {name: ours(task, dataset, shards, **each) for name, each in variants.items()}
    medians = contest(f"{title}, on {torch.cuda.get_device_name()}", peers | own, repeats)
    pairs = ((name, other) for name in own for other in ("plain DDP", "hand-tuned"))
    print_ratios(medians, "after_first_epoch", *pairs)


def arrays(folder, repeats):
    raw = folder / "MNIST" / "raw"
    write_idx_pair(raw, "train", *blobs(60_000, seed=0))
    write_idx_pair(raw, "t10k", *blobs(10_000, seed=1))
    task = Task("mlp", str(raw), 5, 64, 0.05, processes=1, workers=WORKERS, device="cuda")
    compare("The mlp on arrays of MNIST's shape", task, folder, repeats, {"gpuflow": {}})


def jpegs(folder, repeats):
    data = jpegs_in(folder / "jpegs", 10_240, 500)
    task = Task("resnet18", data, 3, 256, 0.05, processes=1, workers=WORKERS, device="cuda")
    variants = {
        "gpuflow fp32": {},
        "gpuflow bf16": {"precision": "bf16"},
        "gpuflow bf16, compiled": {"precision": "bf16", "compile": True},
    }
    compare("ResNet-18 on JPEGs", task, folder, repeats, variants)


WORKERS = min(12, len(os.sched_getaffinity(0)))

if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA GPU")
    chosen = [each for each in (arrays, jpegs) if each.__name__ in sys.argv] or [arrays, jpegs]
    rounds = next((int(each) for each in sys.argv[1:] if each.isdigit()), 3)
    for benchmark in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(Path(scratch), rounds)
