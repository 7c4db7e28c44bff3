"""How sharding and a training rank scale with the data. Usage: sharding.py [KIND...]

Each figure comes from a fresh process. A time is the fastest of three, since a shared disk only
ever adds to it. Memory is the peak of anonymous resident memory, which leaves mapped files out.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

SMALL = {"images": 5_000, "npz": 50_000, "csv": 100_000}
REPEATS = 3
SHARD = """
import sys, time
from gpuflow.core import Job
from gpuflow.core.store import open_store
from gpuflow.data.sharding import shard_dataset
from gpuflow.data.source import Source
import gpuflow.data.tables.sharding, gpuflow.training.formats.images
opened = set()
for name in ("open", "read"):
    def counted(source, path, original=getattr(Source, name)):
        opened.add(path)
        return original(source, path)
    setattr(Source, name, counted)
job, start = Job.load(sys.argv[1]), time.perf_counter()
shard_dataset(job, open_store(job.store))
print(time.perf_counter() - start, len(opened))
"""


def write_data(kind, folder, samples, first=0):
    dice = np.random.default_rng(first)
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "npz":
        x = dice.integers(0, 256, (samples, 28, 28), np.uint8)
        np.savez(folder / f"{first}.npz", x=x, y=np.arange(samples) * 10 // samples)
    elif kind == "csv":
        rows = np.column_stack([dice.normal(size=(samples, 10)), np.arange(samples) % 10])
        header = ",".join([*"abcdefghij", "label"])
        np.savetxt(folder / f"{first}.csv", rows, "%.5g", ",", header=header, comments="")
    else:
        buffer = io.BytesIO()
        noise = Image.fromarray(dice.integers(0, 256, (40, 40, 3), np.uint8))
        noise.resize((256, 256)).save(buffer, "JPEG")
        for number in range(first, first + samples):
            path = folder / str(number % 10) / f"{number}.jpg"
            path.parent.mkdir(exist_ok=True)
            # Bytes after a JPEG's end are ignored, and make each file differ.
            path.write_bytes(buffer.getvalue() + str(number).encode())


def anonymous_megabytes(pid):
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1000
    return 0


def peak_while(process, pids):
    peak = 0
    while process.poll() is None:
        peak = max([peak, *map(anonymous_megabytes, pids())])
        time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"{process.args} failed")
    return peak


def shard(job):
    # Or this run would pay for writing out what came before it.
    os.sync()
    process = subprocess.Popen(
        [sys.executable, "-c", SHARD, job], stdout=subprocess.PIPE, text=True
    )
    peak = peak_while(process, lambda: [process.pid])
    seconds, opened = process.stdout.read().split()
    return float(seconds), peak, int(opened)


def rank_memory(job):
    import psutil

    argv = [Path(sys.executable).with_name("gpuflow"), "run", job]
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    ranks = []

    def find_ranks():
        if not ranks:
            time.sleep(0.2)
            for each in psutil.process_iter(["cmdline"]):
                words = each.info["cmdline"] or []
                if words[2:3] == ["train"] and words[1].startswith(os.environ["GPUFLOW_HOME"]):
                    # The ranks are forks of their launcher.
                    ranks.extend(child.pid for child in each.children())
        return ranks

    return peak_while(process, find_ranks)


def measure(kind, samples, folder):
    data, store, job = folder / "data", folder / "store", folder / "job.json"
    write_data(kind, data, samples)
    document = {"name": "bench", "store": "store", "data": {"source": "data"}}
    document |= {"model": {"args": {"hidden": [16]}}, "train": {"epochs": 1, "lr": 0.001}}
    # The data is noise, so no model is better than guessing.
    job.write_text(json.dumps(document | {"gate": {"baseline": False}}))
    shardings = []
    for _ in range(REPEATS):
        shutil.rmtree(store, ignore_errors=True)
        shardings.append(shard(job))
    seconds, memory = min(each[0] for each in shardings), max(each[1] for each in shardings)
    unchanged, rank, growths = shard(job)[2], rank_memory(job), []
    for turn in range(REPEATS):
        write_data(kind, data, samples // 100, first=samples * (turn + 1))
        growths.append(shard(job)[0])
    return seconds, memory, rank, unchanged, min(growths) / seconds


def main():
    print("| Data | Samples | Sharding, s | Sharding, MB | Rank, MB | Files read again | 1% more |")
    print("|---|---|---|---|---|---|---|")
    for kind in sys.argv[1:] or SMALL:
        figures = []
        for samples in (SMALL[kind], 10 * SMALL[kind]):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["GPUFLOW_HOME"] = f"{folder}/home"
                figures.append(measure(kind, samples, Path(folder)))
            cells = "{:.2f} | {:.0f} | {:.0f} | {} | {:.0%}".format(*figures[-1])
            print(f"| {kind} | {samples:,} | {cells} |", flush=True)
        ratios = (f"{figures[1][at] / figures[0][at]:.2f}x" for at in range(3))
        print(f"| {kind} | 10x | {' | '.join(ratios)} | | |", flush=True)


if __name__ == "__main__":
    main()
