"""How soon each strategy reaches 0.97 on MNIST between two test hosts at 100 Mbit/s. Needs root.

The link changes no result, so the steps that a strategy needs are found on this machine first.
"""

import json
import os
import re
import sys
import tempfile
from itertools import count
from pathlib import Path

from contest import ROOT, Task, contest, mnist_in, print_ratios

sys.path.insert(0, str(ROOT / "tests"))

from support.command import Command
from support.hosts import Network
from support.servers import prefect_server

ACCURACY, MEGABITS = 0.97, 100
STEP_GRID = 100
# A shorter run, or another strategy's, may be worse than the one before it.
UNCOMPARED = {"gate": {"compare": False}}


def fewest_steps(gpuflow, task, strategy):
    for steps in count(STEP_GRID * 2, STEP_GRID):
        job = gpuflow.job(task.job(strategy=strategy, max_steps=steps) | UNCOMPARED)
        if gpuflow("run", job, "--json").json["metrics"]["accuracy"] >= ACCURACY:
            return steps
        if steps * task.processes * task.batch_size > task.epochs * 60_000:
            raise SystemExit(f"{strategy} does not reach {ACCURACY}")


def count_bytes(host, peer):
    chain = "add table ip sent; add chain ip sent out { type filter hook output priority 0; }"
    host.in_network("nft", f"{chain}; flush chain ip sent out")
    host.in_network("nft", f"add rule ip sent out ip daddr {peer.address} counter")


def on_hosts(gpuflow, network, task, strategy, steps):
    first, second = network.hosts
    document = task.job(strategy=strategy, max_steps=steps) | {
        **UNCOMPARED,
        "target": network.target(gpus=0),
        # The hosts share this machine's cores.
        "environment": {"python": sys.executable, "env": {"OMP_NUM_THREADS": 1}},
    }

    def contender():
        run = gpuflow.start("run", gpuflow.job(document), "--json")
        run.until_said("[train] started")
        count_bytes(first, second)
        result = run.ends().json
        record = Path(result["model"]).with_name("record.json")
        sent = re.search(r"bytes (\d+)", first.in_network("nft", "list table ip sent"))[1]
        return {
            "steps": steps,
            "accuracy": result["metrics"]["accuracy"],
            "training_seconds": json.loads(record.read_text())["history"]["step_seconds"],
            "megabytes_per_host": int(sent) / 1e6,
        }

    return contender


def main(folder, repeats):
    os.environ["PREFECT_HOME"] = str(folder / "prefect")
    task = Task("mlp", mnist_in(folder), epochs=10, batch_size=64, lr=0.05)
    with (
        prefect_server() as url,
        Network() as network,
        Command(folder / "home", folder, PREFECT_API_URL=url) as gpuflow,
    ):
        needed = {each: fewest_steps(gpuflow, task, each) for each in ("ddp", "average", "diloco")}
        for host in network.add(2):
            host.cap(MEGABITS)
        contenders = {s: on_hosts(gpuflow, network, task, s, steps) for s, steps in needed.items()}
        medians = contest(f"To {ACCURACY} at {MEGABITS} Mbit/s", contenders, repeats)
    print_ratios(medians, "training_seconds", ("ddp", "average"), ("ddp", "diloco"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 3)
