"""The built-in trainer beside its peers on one GPU.

It needs only torch and torchvision, since the trainer runs with no flow.
"""

import argparse
import math
import os
import sys
import tempfile
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch
from contest import ROOT, Task, contest, jpegs_in, mnist_in, peer, print_ratios, run_ranks, torchrun

sys.path.insert(0, str(ROOT / "tests"))

from peers.workload import IMAGENET, MNIST

from gpuflow.training.formats.shards import SPLITS
from gpuflow.training.formats.spec import DATASET, SPEC, Settings, TrainerSpec
from support.ranks import DEFAULTS, Outcome, indexed

TRAIN = "import sys, pathlib, gpuflow.training.trainer.main as m; m.main(pathlib.Path(sys.argv[1]))"
CORES = sorted(os.sched_getaffinity(0))


def ours(task, dataset, shards, **settings):
    shape, statistics = ([1, 28, 28], MNIST) if task.model == "mlp" else ([3, 224, 224], IMAGENET)
    own = {"lr_schedule": {"name": "cosine", "warmup_steps": 0}, "workers": None}
    samples = dataset.samples("train")

    def contender():
        attempt = Path(tempfile.mkdtemp(dir=shards.parent))
        spec = TrainerSpec(
            Settings(**DEFAULTS | task.job(**own, **settings)["train"]),
            {"name": task.model, "args": {}, "input_shape": shape, "num_classes": 10},
            {"kind": dataset.kind, "shape": shape, "scale": 255, **statistics},
            {split: [0, dataset.samples(split)] for split in SPLITS},
            *("cuda", "nccl", str(shards), str(attempt / "code"), str(attempt / "output"), None, 0),
        )
        (attempt / SPEC).write_bytes(spec.dump())
        (attempt / DATASET).write_bytes(dataset.dump())
        run_ranks(task, [*torchrun(1), "-c", TRAIN, attempt])
        outcome, per_epoch = Outcome(attempt, [0]), math.ceil(samples / task.batch_size)
        warm, *_, last = (each for each in outcome.events("progress") if each["step"] >= per_epoch)
        later_samples = (last["step"] - warm["step"]) * samples / per_epoch
        return {
            "samples_per_second": last["samples_per_second"],
            "accuracy": float(outcome.confusion.trace() / outcome.confusion.sum()),
            "after_first_epoch": later_samples / (last["seconds"] - warm["seconds"]),
        }

    return contender


def compare(title, task, folder, others):
    dataset = indexed(task.data, shards := folder / "shards")
    others = others | {"hand-tuned": peer(task, "hand_tuned", "ddp")}
    if find_spec("lightning"):
        others["Lightning"] = peer(task, "lightning_ddp")
    else:
        print("Lightning is left out, as it is not installed")
    title = f"{title}, on {torch.cuda.get_device_name()} with torch {torch.__version__}"
    own = {"gpuflow": ours(task, dataset, shards)}
    if dataset.kind == "images":
        own["gpu_decode"] = ours(task, dataset, shards, gpu_decode=True)
    own, others = (
        {name: each for name, each in side.items() if name not in given.without}
        for side in (own, others)
    )
    medians = contest(title, own | others, given.rounds)
    print_ratios(medians, "after_first_epoch", *product(own, others))


def mnist(folder):
    task = Task("mlp", mnist_in(folder), 5, 64, 0.05, 1, min(8, len(CORES)), "cuda")
    compare("The mlp on MNIST", task, folder, {"plain DDP": peer(task, "plain_ddp")})


def resnet(folder, cores=CORES):
    data = jpegs_in(folder / "jpegs", 7_680, 500)
    os.sched_setaffinity(0, cores)
    task = Task("resnet50", data, 4, 256, 0.01, 1, len(cores), "cuda", "bf16")
    title = f"ResNet-50 on JPEGs, with {len(cores)} cores"
    compare(title, task, folder, {"ceiling": peer(task, "ceiling")})
    os.sched_setaffinity(0, CORES)


def resnet_on_4_cores(folder):
    resnet(folder, CORES[:4])


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (mnist, resnet, resnet_on_4_cores)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    parser.add_argument("--without", nargs="+", default=[], metavar="CONTENDER")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA GPU")
    for name in given.only:
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](Path(scratch))
