"""Lightning's Trainer in the manner of its tutorials, with no logger and no checkpoints.

On a GPU it gets what its guide to speed advises: channels last, and cuDNN's choice of kernels.
"""

import lightning
import torch
import workload
from torch.nn import functional

task = workload.given_task()
dataset = workload.tutorial_dataset(task, train=True)
on_gpu = task.device == "cuda"


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = workload.build_model(task)
        if on_gpu:
            self.model.to(memory_format=torch.channels_last)

    def training_step(self, batch, _):
        return functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        steps = workload.steps_per_epoch(task, dataset)
        optimizer, schedule = workload.build_optimizer(task, self.model, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_train_start(self):
        self.clock = workload.Clock()

    def on_train_epoch_end(self):
        self.clock.end_epoch()


module = Classifier()
lightning.Trainer(
    accelerator=task.device,
    devices=task.processes,
    strategy="ddp" if task.processes > 1 else "auto",
    precision="bf16-mixed" if task.precision == "bf16" else "32-true",
    benchmark=on_gpu,
    max_epochs=task.epochs,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
).fit(module, workload.tutorial_loader(task, dataset, shuffle=True))
workload.report(task, module.clock, len(dataset), module.model.to(task.device))
