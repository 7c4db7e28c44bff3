"""Wherever a script leaves its weights, they are not lost."""

import json
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

SNAPSHOT = """
import json, os, pathlib, signal, sys, time, torch, torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
first = torch.load("snapshot.pt")["epoch"] if os.path.exists("snapshot.pt") else 0
dist.all_gather_object(firsts := [None] * 2, (first, sorted(os.listdir())))
assert firsts[0] == firsts[1], firsts
pathlib.Path(f"rank-{rank}.log").touch()
for epoch in range(first, 4):
    if rank == 0:
        torch.save({"epoch": epoch + 1}, "snapshot.pt")
    dist.barrier()
    if epoch == 1:
        time.sleep(2)
        if rank == int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)
output = pathlib.Path(os.environ["GPUFLOW_OUTPUT_DIR"])
(output / "metrics.json").write_text(json.dumps({"first": first}))
"""


@pytest.mark.long
@pytest.mark.parametrize("rank", [0, 1])
def test_a_snapshot_in_the_working_folder_survives_a_kill(gpuflow, rank):
    (gpuflow.cwd / "code").mkdir()
    (gpuflow.cwd / "code/train.py").write_text(SNAPSHOT)
    train = {"script": "train.py", "args": [rank]}
    run = gpuflow(
        "run", gpuflow.job({"target": {"nodes": 2}, "train": train}, "code/job.json"), "--json"
    )
    assert run.json["metrics"] == {"first": 2}
    assert Path(run.json["model"], "snapshot.pt").exists()
    assert "Restored the working folder's save" in run.stderr


def test_a_model_has_its_last_checkpoint_and_an_empty_one_is_none(gpuflow):
    def run(command):
        (gpuflow.cwd / "code").mkdir(exist_ok=True)
        job = {"train": {"command": command}, "retention": {"runs": 1}}
        return gpuflow("run", gpuflow.job(job, "code/job.json"), "--json")

    logs = "mkdir lightning_logs; echo {} > lightning_logs/hparams.yaml"
    first = run(f"{logs}; cd $GPUFLOW_CHECKPOINT_DIR; echo weights > last.ckpt; echo > a.tmp").json
    second = run(logs)
    assert (second.json["status"], second.json["version"]) == ("completed", None)
    assert "No model: nothing can become the champion. Version 1 stays" in second.stderr
    assert json.loads(gpuflow("models", "test", "--json").stdout)["champion"] == 1
    saved = {each.name: each.read_text() for each in Path(first["model"], "checkpoint").iterdir()}
    assert saved == {"last.ckpt": "weights\n"}


LIGHTNING = """
import os, lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, x):
        return self.layer(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

saving = ModelCheckpoint(dirpath=os.environ["GPUFLOW_CHECKPOINT_DIR"])
trainer = lightning.Trainer(max_epochs=3, callbacks=[saving], accelerator="cpu")
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(8, 2), 4))
"""


@pytest.mark.long
def test_lightnings_checkpoint_is_its_model(gpuflow):
    (gpuflow.cwd / "code").mkdir()
    (gpuflow.cwd / "code/train.py").write_text(LIGHTNING)
    job = gpuflow.job({"train": {"script": "train.py"}, "retention": {"runs": 1}}, "code/job.json")
    first, _ = (gpuflow("run", job, "--json").json for _ in range(2))
    (weights,) = Path(first["model"], "checkpoint").glob("*.ckpt")
    assert torch.load(weights)["epoch"] == 2
    assert not (gpuflow.home / "store/runs" / first["run_id"] / "checkpoints").exists()
