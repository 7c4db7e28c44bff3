"""The work of three nodes, of which one is lost every ten minutes for three. Needs root.

A step waits instead of computing, so that each host adds as much as a machine of its own would.
"""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

from contest import ROOT

sys.path.insert(0, str(ROOT / "tests"))

from support.command import Command
from support.faults import SLOW_MODEL, slow_training
from support.hosts import Network
from support.servers import prefect_server

PERIOD_SECONDS, AWAY_SECONDS, CALM_SECONDS = 600, 180, 60


def samples_done(run):
    """Wait for the next checkpoint. Return the time, and the work that it holds."""
    import torch

    def newest():
        return max(run.folder.glob("checkpoints/*/manifest.json"), default=None)

    before = newest()
    run.until(lambda: newest() != before)
    seen, file = time.monotonic(), next(newest().parent.glob("0/rank-0.pt"))
    return seen, torch.load(file, weights_only=False)["tally"]["samples"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, Network() as network:
        os.environ["PREFECT_HOME"] = f"{name}/prefect"
        folder, hosts = Path(name), network.add(3)
        sections = {
            "target": network.target(min_nodes=2),
            "environment": {"python": sys.executable},
        }
        job = slow_training(folder, 10**6) | sections
        del job["train"]["checkpoint"]
        # Steps so long that what the hosts compute on their shared cores counts for little.
        (folder / "slow/net.py").write_text(SLOW_MODEL.replace("sleep(0.1)", "sleep(2)"))
        # Small batches, so that an epoch's last one, which is short, counts for little.
        job["train"] |= {"batch_size": 4, "lr": 0.001}
        with (
            prefect_server() as url,
            Command(folder / "home", folder, PREFECT_API_URL=url) as gpuflow,
        ):
            run = gpuflow.start("run", gpuflow.job(job))
            run.until_said("Stored the checkpoint")
            run.folder = gpuflow.only_run()
            calm = samples_done(run)
            time.sleep(CALM_SECONDS)
            first = samples_done(run)
            undisturbed = (first[1] - calm[1]) / (first[0] - calm[0])
            # The first node leads, and its loss is the hardest to tell.
            for cycle in range(int(sys.argv[1]) if sys.argv[1:] else 2):
                ends = time.monotonic() + PERIOD_SECONDS
                # Between two checkpoints.
                time.sleep(2.5)
                (host := hosts[2 * cycle % 3]).stop()
                host.wipe()
                time.sleep(AWAY_SECONDS)
                host.start()
                time.sleep(ends - time.monotonic())
            last = samples_done(run)
            run.process.terminate()
            run.process.wait()
            print(*re.findall(r".*(?:Going on|Grown back|Continuing).*\n", run.stderr), sep="")
    disturbed = (last[1] - first[1]) / (last[0] - first[0])
    print(f"Samples/s: {undisturbed:.1f} undisturbed, {disturbed:.1f} with losses")
    print(f"That is {disturbed / undisturbed:.3f}. With no cost of a change it would be 0.9.")
