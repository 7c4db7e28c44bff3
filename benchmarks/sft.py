"""Fine-tuning beside TRL's SFTTrainer, in one process with no flow, on the CPU or on one GPU."""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from random import Random

import torch
from contest import ROOT, contest, print_ratios, torchrun

sys.path.insert(0, str(ROOT / "tests"))

from peft import PeftModel
from transformers import AutoModelForCausalLM, logging

from gpuflow.training.formats.hub import fetch_model
from gpuflow.training.formats.tokens import TRAINED
from support import ranks
from support.language import TextBench, tickets, write_rows

MODEL, RANK, BATCH, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 8, 2e-4
# The whole rank, with its scoring. It leaves its peak memory in its attempt's folder.
TRAIN = f"""
import pathlib, runpy, sys, gpuflow.training.trainer.main as trainer
trainer.main(attempt := pathlib.Path(sys.argv[1]))
peak_bytes = runpy.run_path({str(ROOT / "benchmarks/peers/peak.py")!r})["peak_bytes"]
(attempt / "peak").write_text(str(peak_bytes()))
"""
FAST = {"activation_checkpointing": False}
TRL_SETTINGS = {
    "defaults": {},
    "padding_free": FAST | {"padding_free": True},
    "one row at a time": FAST
    | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
    # Its batch is then one of packs, of which one holds about as many rows as a batch did.
    "packing": FAST | {"packing": True, "per_device_train_batch_size": 1},
}


def mixed_rows(count, seed):
    """Rows of 1 to 12 messages and their tickets. Most are short, as in real data."""
    dice, rows = Random(seed), []
    for number in range(count):
        several = tickets(min(12, max(1, round(dice.lognormvariate(0.7, 0.8)))), f"{seed}/{number}")
        said = ["\n\n".join(each["messages"][at]["content"] for each in several) for at in (0, 1)]
        turns = zip(("user", "assistant"), said, strict=True)
        rows.append({"messages": [{"role": role, "content": text} for role, text in turns]})
    return rows


def run(argv):
    if (ended := subprocess.run(argv, capture_output=True, text=True)).returncode:
        raise SystemExit(f"{argv} failed:\n{ended.stdout[-2000:]}{ended.stderr[-4000:]}")
    return [0]


class Contest:
    def __init__(self, folder, device, rows, base):
        self.folder, self.device, self.base = folder, device, base
        train, self.held_out = mixed_rows(rows, 0), mixed_rows(24, 1)
        write_rows(folder / "train.jsonl", train)
        lora = {"rank": RANK, "alpha": 2 * RANK, "dropout": 0, "targets": None}
        # Both are scored below, alike. So the trainer's own scoring is given only one short row.
        self.bench = TextBench(folder, self.base, train, tickets(1), lora=lora)
        self.lengths = sorted(len(self.bench.encoder.encode(row).tokens) for row in train)

    def ours(self, cuda_graphs=False):
        ranks.run_ranks = lambda _, __, attempt: run([*torchrun(1), "-c", TRAIN, attempt])
        outcome = self.bench.train(
            1,
            spec={"base_name": f"hf:{MODEL}"},
            device=self.device,
            backend="nccl" if self.device == "cuda" else "gloo",
            **{"batch_size": BATCH, "lr": LR, "clip_norm": 1, "precision": "auto"},
            cuda_graphs=cuda_graphs,
            optimizer={"name": "adamw"},
            lr_schedule={"name": "cosine", "warmup_steps": 0},
        )
        if cuda_graphs and "eagerly" in outcome.notes:
            raise SystemExit(outcome.notes)
        seconds = sum(self.lengths) / outcome.report["tokens_per_second"]
        return self.figures(outcome.attempt, seconds, int((outcome.attempt / "peak").read_text()))

    def trl(self, config):
        own = Path(tempfile.mkdtemp(dir=self.folder))
        task = {"model": str(self.base), "device": self.device, "config": config}
        task |= {"rank": RANK, "batch_size": BATCH, "lr": LR, "epochs": 1, "folder": str(own)}
        task |= {"train": str(self.folder / "train.jsonl"), "result": str(own / "result")}
        run([sys.executable, ROOT / "benchmarks/peers/trl_sft.py", json.dumps(task)])
        return self.figures(own, *json.loads((own / "result").read_text()).values())

    @torch.no_grad()
    def figures(self, folder, seconds, peak):
        base = AutoModelForCausalLM.from_pretrained(self.base, dtype=torch.float32)
        network = PeftModel.from_pretrained(base, folder / "output").merge_and_unload()
        network, total, tokens = network.to(self.device), 0, 0
        for row in map(self.bench.encoder.encode, self.held_out):
            inputs = torch.tensor(row.tokens, device=self.device).long()[None]
            labels = inputs.masked_fill(inputs.new_tensor(row.marks & TRAINED) == 0, -100)
            total += network(input_ids=inputs, labels=labels).loss.item() * row.trained
            tokens += row.trained
        speed = sum(self.lengths) / seconds
        return {"tokens_per_second": speed, "held_out_loss": total / tokens, "peak_mb": peak / 1e6}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rows", type=int, help="By default 48 on the CPU, and 1,600 on a GPU")
    parser.add_argument("--trl", nargs="*", choices=TRL_SETTINGS, default=TRL_SETTINGS)
    parser.add_argument("--base", type=Path, help=f"A model's folder, in place of {MODEL}")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        rows = given.rows or (48 if given.device == "cpu" else 1600)
        own = Contest(Path(scratch), given.device, rows, given.base or fetch_model(MODEL))
        peers = {f"TRL, {n}": lambda n=n: own.trl(TRL_SETTINGS[n]) for n in given.trl}
        lengths = f"{own.lengths[0]} to {own.lengths[-1]} tokens, {sum(own.lengths):,} in all"
        title = f"LoRA on {given.base or MODEL}, for {rows} rows of {lengths}"
        ours = {"gpuflow": own.ours}
        if given.device == "cuda":
            ours["cuda_graphs"] = lambda: own.ours(cuda_graphs=True)
        medians = contest(title, ours | peers, given.rounds)
        for key in ("tokens_per_second", "held_out_loss", "peak_mb"):
            print_ratios(medians, key, *product(ours, peers))
