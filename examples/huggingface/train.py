"""A Trainer script in which a small ResNet classifies digits. Only its callback is for gpuflow."""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
from transformers import (
    ResNetConfig,
    ResNetForImageClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint


class SaveOnNotice(TrainerCallback):
    """Saves and stops at the end of a step, once the machine is about to go."""

    def on_train_begin(self, args, state, control, **_):
        if state.global_step:
            print(f"Resuming after step {state.global_step}")

    def on_step_end(self, args, state, control, **_):
        # Nodes see the file at slightly different times, and have to stop at the same step.
        is_told = torch.tensor(int(Path(os.environ.get("GPUFLOW_STOP_FILE", "stop")).exists())).to(
            args.device
        )
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(is_told)
        if is_told:
            print(f"Saving and stopping after step {state.global_step}")
            control.should_save = control.should_training_stop = True


parser = argparse.ArgumentParser()
for name in ("--data", "--output_dir", "--model_dir"):
    parser.add_argument(name, required=True)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=0.005)
args = parser.parse_args()

rows = torch.from_numpy(np.loadtxt(args.data, delimiter=",", dtype=np.float32))
samples = [{"pixel_values": row[:-1].view(1, 8, 8) / 16, "labels": int(row[-1])} for row in rows]
config = ResNetConfig(
    num_channels=1, embedding_size=16, hidden_sizes=[32], depths=[1], num_labels=10
)
set_seed(0)
trainer = Trainer(
    ResNetForImageClassification(config),
    TrainingArguments(
        args.output_dir,
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=64,
        logging_steps=10,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=[each for index, each in enumerate(samples) if index % 5],
    eval_dataset=samples[::5],
    callbacks=[SaveOnNotice()],
    compute_metrics=lambda out: {"accuracy": np.mean(out.predictions.argmax(1) == out.label_ids)},
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
trainer.save_metrics("eval", trainer.evaluate())
trainer.save_model(args.model_dir)
