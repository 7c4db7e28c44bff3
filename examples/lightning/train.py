"""An ordinary Lightning script, which knows nothing of gpuflow. It classifies 8x8 digits."""

import argparse
import json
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
    callbacks=ModelCheckpoint(args.checkpoints, "last", enable_version_counter=False),
)
trainer.fit(model, training, validation, ckpt_path=last if last.exists() else None)
(scores,) = trainer.validate(model, validation)
if trainer.is_global_zero:
    torch.save(model.state_dict(), args.out / "model.pt")
    (args.out / "metrics.json").write_text(json.dumps(scores))
