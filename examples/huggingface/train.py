"""An ordinary Trainer script, which knows nothing of gpuflow. A small ResNet classifies digits."""

import argparse

import numpy as np
import torch
from transformers import (
    ResNetConfig,
    ResNetForImageClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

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
    compute_metrics=lambda out: {"accuracy": np.mean(out.predictions.argmax(1) == out.label_ids)},
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
trainer.save_metrics("eval", trainer.evaluate())
trainer.save_model(args.model_dir)
