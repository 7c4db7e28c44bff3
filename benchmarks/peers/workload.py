"""What all peers share: the task, the tutorials' data sets, the clock and the result."""

import json
import math
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

MNIST = {"mean": [0.1307], "std": [0.3081]}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def given_task():
    """The first argument: JSON with the fields of contest.Task, and `result`, a file to write."""
    return SimpleNamespace(**json.loads(sys.argv[1]))


def build_model(task):
    torch.manual_seed(0)
    if task.model != "mlp":
        import torchvision

        return torchvision.models.get_model(task.model, num_classes=10)
    layers = nn.Linear(784, 500), nn.ReLU(), nn.Linear(500, 100), nn.ReLU(), nn.Linear(100, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def build_optimizer(task, model, steps_per_epoch, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=task.lr, momentum=0.9, **options)
    steps = task.epochs * steps_per_epoch
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def tutorial_dataset(task, train):
    from torchvision import datasets, transforms

    if task.model == "mlp":
        steps = [transforms.ToTensor(), transforms.Normalize(**MNIST)]
        return datasets.MNIST(Path(task.data).parents[1], train, transforms.Compose(steps))
    if train:
        steps = [transforms.RandomResizedCrop(224, (0.35, 1)), transforms.RandomHorizontalFlip()]
    else:
        steps = [transforms.Resize(224), transforms.CenterCrop(224)]
    steps += [transforms.ToTensor(), transforms.Normalize(**IMAGENET)]
    folder = Path(task.data, "train" if train else "test")
    return datasets.ImageFolder(folder, transforms.Compose(steps))


def tutorial_loader(task, dataset, **options):
    options |= {"pin_memory": task.device == "cuda", "persistent_workers": task.workers > 0}
    return torch.utils.data.DataLoader(
        dataset, task.batch_size, num_workers=task.workers, **options
    )


def autocast(task):
    return torch.autocast(task.device, torch.bfloat16, enabled=task.precision == "bf16")


def steps_per_epoch(task, dataset):
    return math.ceil(len(dataset) / task.processes / task.batch_size)


class Clock:
    """From before the first batch is asked for to the end of each epoch."""

    def __init__(self):
        if dist.is_initialized():
            dist.barrier()
        self._start, self.epoch_ends = time.monotonic(), []

    def end_epoch(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.epoch_ends.append(time.monotonic() - self._start)


@torch.no_grad()
def report(task, clock, samples, model):
    """Rank 0 scores the model, and writes the result."""
    if dist.is_initialized() and dist.get_rank():
        return
    torch.backends.cudnn.benchmark = False
    device, right, seen = next(model.eval().parameters()).device, 0, 0
    for x, y in tutorial_loader(task, tutorial_dataset(task, train=False)):
        right += int((model(x.to(device)).argmax(1) == y.to(device)).sum())
        seen += len(y)
    ends = clock.epoch_ends
    result = {"samples_per_second": samples * len(ends) / ends[-1], "accuracy": right / seen}
    if len(ends) > 1:
        result["after_first_epoch"] = samples * (len(ends) - 1) / (ends[-1] - ends[0])
    Path(task.result).write_text(json.dumps(result))
