"""A small job whose ranks can be made to die, raise or pause at a given step."""

import shutil
from pathlib import Path


class FaultyJob:
    def __init__(self, gpuflow, strategy="ddp", faults=None, **sections):
        code = gpuflow.cwd / "code"
        code.mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("faulty_model.py"), code)
        self.faults = faults or gpuflow.cwd / "faults"
        self.faults.mkdir(exist_ok=True)
        # On two ranks an epoch has 23 steps, so no checkpoint falls on an epoch's end or a sync.
        train = {"strategy": strategy, "sync_every": 4, "epochs": 3, "batch_size": 32}
        document = {
            "target": {"nodes": 2},
            "data": {"source": "sklearn:digits"},
            "model": {"name": f"{code}/faulty_model.py:build"},
            "train": train | {"checkpoint": {"every_steps": 7}, "workdir": code},
            "environment": {"env": {"FAULTS": self.faults, "OMP_NUM_THREADS": 1}},
        }
        for name, fields in sections.items():
            is_section = isinstance(fields, dict)
            document[name] = document.get(name, {}) | fields if is_section else fields
        self.path = gpuflow.job(document)

    def plan(self, fault, step=33, rank=1):
        (self.faults / f"{step}-{rank}").write_text(fault)
        return self

    def is_paused(self):
        return (self.faults / "paused").exists()

    def go(self):
        (self.faults / "go").touch()


def weights_of(result):
    return Path(result["model"], "model.safetensors").read_bytes()


SLOW_MODEL = """
import time, torch

def build():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    model.register_forward_hook(lambda *_: time.sleep(0.1))
    return model
"""


def slow_training(folder, epochs):
    """A job's sections. On two nodes an epoch takes a second, and it saves only when it is told."""
    (folder / "slow").mkdir()
    (folder / "slow/net.py").write_text(SLOW_MODEL)
    train = {"epochs": epochs, "checkpoint": {"every": "1h"}, "workdir": folder / "slow"}
    model = {"name": f"{folder}/slow/net.py:build"}
    return {"data": {"source": "sklearn:digits"}, "model": model, "train": train}
