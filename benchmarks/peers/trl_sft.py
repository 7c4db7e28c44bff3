"""TRL's SFTTrainer. Its argument is the task in JSON, with the SFTConfig to add to the defaults."""

import json
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from peak import peak_bytes
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

task = json.loads(sys.argv[1])
on_gpu = task["device"] == "cuda"


def rows_of(name):
    turns = (json.loads(line)["messages"] for line in Path(task[name]).read_text().splitlines())
    return Dataset.from_list([{"prompt": each[:-1], "completion": each[-1:]} for each in turns])


class Stopwatch(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.began = time.monotonic()

    def on_train_end(self, *_, **__):
        if on_gpu:
            torch.cuda.synchronize()
        self.seconds = time.monotonic() - self.began


same_as_ours = {
    "num_train_epochs": task["epochs"],
    "per_device_train_batch_size": task["batch_size"],
    "learning_rate": task["lr"],
    "lr_scheduler_type": "cosine",
    "weight_decay": 0.01,
    # A CPU with no bf16 instructions would be many times slower with TRL's default.
    "bf16": on_gpu,
    "use_cpu": not on_gpu,
    "model_init_kwargs": {"dtype": "bfloat16" if on_gpu else "float32"},
}
quiet = {"output_dir": task["folder"], "save_strategy": "no", "disable_tqdm": True}
trainer = SFTTrainer(
    task["model"],
    SFTConfig(**same_as_ours | quiet | task["config"]),
    train_dataset=rows_of("train"),
    peft_config=LoraConfig(
        r=task["rank"], lora_alpha=2 * task["rank"], target_modules="all-linear"
    ),
    callbacks=[stopwatch := Stopwatch()],
)
trainer.train()
peak = peak_bytes()
trainer.model.save_pretrained(Path(task["folder"], "output"))
Path(task["result"]).write_text(json.dumps({"seconds": stopwatch.seconds, "bytes": peak}))
