"""Checks, tokenises and shards conversations, at one size and at ten times that."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def shard(rows):
    from peers.peak import peak_bytes

    from gpuflow.core.job.schema import job_from
    from gpuflow.core.store import open_store
    from gpuflow.data.hf_models import find_base_model
    from gpuflow.data.sharding import shard_dataset

    job = job_from({"name": "rows", "data": {"source": rows}, "model": {"name": MODEL}})
    base = find_base_model(job)
    base.max_length(job)
    before, began = peak_bytes(), time.monotonic()
    dataset = shard_dataset(job, open_store(f"{rows}.store"), base)
    seconds, count = time.monotonic() - began, dataset.samples("train") + dataset.samples("test")
    print(f"| {count:,} | {seconds:.1f} | {before / 1e6:,.0f} | {peak_bytes() / 1e6:,.0f} |")


if __name__ == "__main__" and sys.argv[1:]:
    shard(sys.argv[1])
elif __name__ == "__main__":
    write = Path(__file__).parents[1] / "examples/chat/write_tickets.py"
    print("| Rows | Seconds | Peak before, MB | Peak after, MB |\n|---|---|---|---|", flush=True)
    for size in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, write, f"{folder}/rows.jsonl", str(size)], check=True)
            subprocess.run([sys.executable, __file__, f"{folder}/rows.jsonl"], check=True)
