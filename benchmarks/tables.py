"""Sharding a CSV of a million rows beside release 210f0af, and one of ten million.

Each run is a fresh process. A time is the median of three, and memory is the peak resident set.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from sharding import write_data

ROOT = Path(__file__).parents[1]
RELEASE, ROWS, ROUNDS = "210f0af", 1_000_000, 3
SHARD = """
import json, sys, time
from gpuflow.core import Job
from gpuflow.core.store import open_store
from gpuflow.data.{0} import {1} as shard
import gpuflow.data.tables.{0}
job, start = Job.load(sys.argv[1]), time.perf_counter()
dataset = shard(job, open_store(sys.argv[2]))
seconds = time.perf_counter() - start
kilobytes = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
checksums = [each.sha256 for each in dataset.train + dataset.test]
print(json.dumps([seconds, kilobytes / 1000, checksums]))
"""


def shard(folder, rows, release=None):
    if not (job := folder / f"{rows}.json").exists():
        write_data("csv", folder / str(rows), rows)
        job.write_text(json.dumps({"name": "bench", "data": {"source": str(rows)}}))
    names = ("cutting", "cut_dataset") if release else ("sharding", "shard_dataset")
    env = os.environ | {"GPUFLOW_HOME": str(folder / "home"), "PYTHONPATH": str(release or "")}
    with tempfile.TemporaryDirectory(dir=folder) as store:
        os.sync()
        argv = [sys.executable, "-P", "-c", SHARD.format(*names), job, store]
        return json.loads(subprocess.check_output(argv, env=env))


def main(folder):
    (folder / "release/gpuflow").mkdir(parents=True)
    code = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder / "release/gpuflow"], input=code, check=True)
    contenders = [(ROWS, folder / "release"), (ROWS, None), (10 * ROWS, None)]
    rounds = [[shard(folder, *each) for each in contenders] for _ in range(ROUNDS)]
    if rounds[0][0][2] != rounds[0][1][2]:
        raise SystemExit(f"The shards are not those that {RELEASE} makes")
    print("| | Rows | Sharding, s | Memory, MB |\n|---|---|---|---|")
    times = []
    for (rows, release), runs in zip(contenders, zip(*rounds, strict=True), strict=True):
        times.append(statistics.median(run[0] for run in runs))
        name, memory = RELEASE if release else "Now", max(run[1] for run in runs)
        print(f"| {name} | {rows:,} | {times[-1]:.1f} | {memory:.0f} |")
    print(
        f"{times[0] / times[1]:.1f} times as fast. Ten times the rows: {times[2] / times[1]:.1f}x"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
