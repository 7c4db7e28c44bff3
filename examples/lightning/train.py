"""A Lightning script that classifies 8x8 digits. Only its callback is for gpuflow."""

import argparse
import json
import os
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, _):
        is_right = self.layers(batch[0]).argmax(dim=1) == batch[1]
        self.log("accuracy", is_right.float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class SaveOnNotice(lightning.Callback):
    """Saves and stops at the end of a step, once the machine is about to go."""

    def on_train_start(self, trainer, _):
        if trainer.global_step:
            print(f"Resuming after step {trainer.global_step}")

    def on_train_batch_end(self, trainer, *_):
        # Nodes see the file at slightly different times, and have to stop at the same step.
        is_told = Path(os.environ.get("GPUFLOW_STOP_FILE", "stop")).exists()
        if trainer.strategy.reduce_boolean_decision(is_told, all=False):
            print(f"Saving and stopping after step {trainer.global_step}")
            trainer.save_checkpoint(last)
            raise SystemExit


parser = argparse.ArgumentParser()
for name in ("--data", "--checkpoints", "--out"):
    parser.add_argument(name, type=Path, required=True)
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

rows = torch.from_numpy(np.loadtxt(args.data, delimiter=",", dtype=np.float32))
x, y, held_out = rows[:, :-1] / 16, rows[:, -1].long(), torch.arange(len(rows)) % 5 == 0
training = DataLoader(TensorDataset(x[~held_out], y[~held_out]), batch_size=32, shuffle=True)
validation = DataLoader(TensorDataset(x[held_out], y[held_out]), batch_size=64)

model, last = Classifier(), args.checkpoints / "last.ckpt"
trainer = lightning.Trainer(
    max_epochs=args.epochs,
    num_nodes=args.nodes,
    strategy="ddp",
    logger=CSVLogger("logs"),
    log_every_n_steps=10,
    callbacks=[
        ModelCheckpoint(args.checkpoints, "last", enable_version_counter=False),
        SaveOnNotice(),
    ],
)
trainer.fit(model, training, validation, ckpt_path=last if last.exists() else None)
(scores,) = trainer.validate(model, validation)
if trainer.is_global_zero:
    torch.save(model.state_dict(), args.out / "model.pt")
    (args.out / "metrics.json").write_text(json.dumps(scores))
