"""The whole flow on this machine's GPU, with a rank that is killed in mid-training."""

import os
import signal

import numpy as np
import pytest
from PIL import Image

from gpuflow.training.formats.events import JOURNAL, JournalParser
from support.ranks import blobs

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SCRIPT = """
import json, os, pathlib, time, torch, torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
saved = pathlib.Path(os.environ["GPUFLOW_CHECKPOINT_DIR"], "last.pt")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).cuda())
optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0
if saved.exists():
    weights, first = torch.load(saved)
    model.load_state_dict(weights)
for step in range(first, 200):
    x = torch.randn(64, 8, device="cuda")
    optimizer.zero_grad()
    (loss := (model(x)[:, 0] - x.sum(1)).square().mean()).backward()
    optimizer.step()
    time.sleep(0.05)
    if step % 50 == 10:
        torch.save((model.state_dict(), step + 1), saved)
output = pathlib.Path(os.environ["GPUFLOW_OUTPUT_DIR"])
torch.save(model.state_dict(), output / "model.pt")
(output / "metrics.json").write_text(json.dumps({"loss": loss.item(), "first": first}))
dist.destroy_process_group()
"""


def killed_once(gpuflow, **sections):
    del gpuflow.env["CUDA_VISIBLE_DEVICES"]
    run = gpuflow.start("run", gpuflow.job({"target": {"gpus": 1}, **sections}), "--json")
    run.until_said("Stored ")
    journal = max(gpuflow.home.glob(f"nodes/*/*/*/{JOURNAL}"))
    events = JournalParser().feed(journal.read_bytes())
    (rank,) = (each for each in events if each["kind"] == "started" and each["rank"] == 0)
    os.kill(rank["pid"], signal.SIGKILL)
    run.ends()
    print(run.stderr)
    for text in ("Training on 1 GPU over NCCL", "was killed by SIGKILL", "Continuing from"):
        assert text in run.stderr
    return run


def test_arrays(gpuflow):
    x, y = blobs(20_000)
    np.savez(gpuflow.cwd / "blobs.npz", x=x, y=y)
    train = {"epochs": 120, "lr": 0.01, "precision": "auto", "checkpoint": {"every": "1s"}}
    run = killed_once(gpuflow, data={"source": "blobs.npz"}, train=train)
    assert run.stderr.count("replayed as CUDA graphs") == 2
    assert run.json["metrics"]["accuracy"] == 1


def test_jpegs(gpuflow):
    for number, (pixels, label) in enumerate(zip(*blobs(1000, shape=(8, 8, 3)), strict=True)):
        (folder := gpuflow.cwd / f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((160, 120)).save(folder / f"{number}.jpg")
    train = {"epochs": 30, "lr": 0.01, "precision": "auto", "augment": ["crop", "flip"]}
    run = killed_once(
        gpuflow,
        data={"source": "images", "image": {"size": 64}},
        model={"name": "resnet18"},
        train=train
        | {"checkpoint": {"every_steps": 100}, "lr_schedule": "cosine", "gpu_decode": True},
    )
    assert "nvJPEG" not in run.stderr
    assert run.json["metrics"]["accuracy"] > 0.95
    # The model is of use without a GPU.
    gpuflow.env["CUDA_VISIBLE_DEVICES"] = ""
    answer = gpuflow("predict", run.json["run_id"], "images/3/3.jpg", "--json").json
    assert answer["predictions"][0]["label"] == "3"


def test_a_users_script(gpuflow):
    (gpuflow.cwd / "code").mkdir()
    (gpuflow.cwd / "code/train.py").write_text(SCRIPT)
    metrics = killed_once(gpuflow, train={"script": "code/train.py"}).json["metrics"]
    assert metrics["first"] > 0 and metrics["loss"] < 1e-6


@pytest.mark.parametrize("graphs", [False, True])
def test_a_language_model(gpuflow, graphs):
    from support.language import tickets, tiny_model, write_rows

    tiny_model(gpuflow.cwd / "base", hidden_size=64, intermediate_size=128)
    write_rows(gpuflow.cwd / "tickets.jsonl", tickets(2000))
    train = {"epochs": 8, "lr": 0.005, "cuda_graphs": graphs, "checkpoint": {"every_steps": 100}}
    sections = {"data": {"source": "tickets.jsonl"}, "model": {"name": "hf:./base"}}
    run = killed_once(gpuflow, **sections, train=train)
    assert run.stderr.count("replayed as CUDA graphs") == 2 * graphs
    assert run.json["metrics"]["loss"] < 0.5 * run.json["base_metrics"]["loss"]
    write_rows(gpuflow.cwd / "new.jsonl", tickets(1, seed=1))
    answer = gpuflow("predict", run.json["run_id"], "new.jsonl", "--json").json
    assert answer["predictions"][0]["answer"].startswith("team:")
