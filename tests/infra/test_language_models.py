"""Fine-tuning on each kind of target, with tiny models."""

import sys
import uuid
from importlib.metadata import version

import pytest

from support.hub import TOKEN, hub_server
from support.language import tickets, tiny_model, write_rows
from support.waiting import wait_for
from support.wheels import write_trainers_wheels, write_wheel

pytestmark = [pytest.mark.slow, pytest.mark.models]


@pytest.fixture
def tuning(tmp_path):
    """A job's sections, with its model in a folder."""
    return {
        "data": {"source": str(write_rows(tmp_path / "rows.jsonl", tickets(120)))},
        "model": {"name": f"hf:{tiny_model(tmp_path / 'base')}"},
        "train": {"lr": 0.01, "epochs": 8, "batch_size": 4},
    }


def test_a_rented_machine_installs_and_fetches_a_gated_model_with_the_laptop_closed(
    cloud, impatient, tuning, tmp_path
):
    write_trainers_wheels(wheels := cloud.network.shared / "wheels")
    for name in ("transformers", "peft"):
        write_wheel(wheels, name, version(name), with_tests_packages=True)
    cloud.guest_variables = {"UV_OFFLINE": "1", "UV_FIND_LINKS": "/shared/wheels"}
    with hub_server(cloud.network.address) as hub:
        hub.publish("org/chat", tmp_path / "base", gated=True)
        impatient.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}
        impatient.env |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": TOKEN}
        own = {"model": {"name": "hf:org/chat"}, "target": {"kind": "aws", "gpu": "l4"}}
        run = impatient("run", impatient.job(tuning | own), "--detach", "--json")
        wait_for(lambda: not cloud.billing, seconds=240)
    assert "The l4 has 25.8 GB" in run.stderr and hub.downloads.count("model.safetensors") == 1
    assert impatient("attach", run.json["run_id"], "--json").json["verdict"]["passed"]
    assert cloud.left == []


def test_two_pods_tune_a_model(gpuflow, kubernetes, tuning):
    sections = kubernetes.sections(uuid.uuid4().hex, sys.executable, nodes=2)
    assert gpuflow("run", gpuflow.job(tuning | sections), "--json").json["verdict"]["passed"]


def test_a_sweep_ranks_by_the_loss_and_its_best_trial_meets_the_gate(gpuflow, tuning):
    grid = "--grid", "train.lora.rank=[1, 16]", "--metric", "loss"
    found = gpuflow("sweep", gpuflow.job(tuning), *grid, "--json").json
    narrow, wide = found["runs"]
    assert found["best"] == wide["run_id"] and wide["verdict"]["passed"]
    assert wide["metrics"]["loss"] < narrow["metrics"]["loss"] and narrow["verdict"] is None
