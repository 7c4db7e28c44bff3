"""The example and a classifier, on the published models that `make test-models` fetches."""

import csv
import json
import re
import sys

import pytest

from support.command import EXAMPLES
from support.fine_tuning import TICKET, documented_answer, kill_a_rank
from support.language import tickets

pytestmark = [pytest.mark.slow, pytest.mark.models, pytest.mark.timeout(1500)]

JOB = EXAMPLES / "chat/job.yaml"
SAVES_OFTEN = "--set", "train.checkpoint.every_steps=4"


@pytest.fixture
def gpuflow(gpuflow, tools):
    gpuflow.env["HF_HUB_CACHE"] = str(tools / "huggingface")
    return gpuflow


def check_tickets(gpuflow, result):
    assert result["verdict"]["passed"] and result["metrics"]["finished"] == 1
    assert result["metrics"]["loss"] < result["base_metrics"]["loss"] / 10
    found = gpuflow("predict", "tickets", EXAMPLES / "chat/prompts.jsonl", "--json").json
    print(
        json.dumps([result["metrics"], result["base_metrics"], result["stages"], found], indent=1)
    )
    for each, order in zip(found["predictions"], ("8213", "5520", "3047"), strict=True):
        assert re.fullmatch(TICKET, each["answer"]) and order in each["answer"] and each["finished"]


def test_the_example_survives_a_kill_on_two_local_nodes_and_its_export_writes_tickets(gpuflow):
    run = gpuflow.start("run", JOB, "--set", "target.nodes=2", *SAVES_OFTEN, "--json")
    kill_a_rank(gpuflow, run)
    assert run.process.wait(900) == 0, run.stderr
    assert "was killed by SIGKILL" in run.stderr and "Continuing from the checkpoint" in run.stderr
    check_tickets(gpuflow, run.json)
    print(gpuflow("export", "tickets", "merged", "--format", "merged").stdout)
    assert re.fullmatch(TICKET + re.escape("<|im_end|>"), documented_answer(gpuflow, "merged")[1])


def test_the_example_goes_on_with_one_of_two_ssh_hosts(gpuflow, network, tools):
    _, second = network.add(2)
    cache = {"HF_HUB_CACHE": str(tools / "huggingface"), "HF_HUB_OFFLINE": "1"}
    target = network.target(min_nodes=1, wait_for_node="10s")
    sections = {"target": target, "environment": {"python": sys.executable, "env": cache}}
    given = (f"--set={name}={json.dumps(each, default=str)}" for name, each in sections.items())
    run = gpuflow.start("run", JOB, *given, *SAVES_OFTEN, "--json")
    run.until_said("Stored the checkpoint")
    second.stop()
    run.until_said("Going on with 1 node")
    run.until_said("[evaluate] started")
    second.start()
    assert run.process.wait(900) in (0, 4), run.stderr
    assert len(run.json["nodes"]) == 1 and "Continuing from the checkpoint" in run.stderr
    check_tickets(gpuflow, run.json)


def test_distilbert_classifies_and_is_served_by_onnx(gpuflow):
    turns = [[turn["content"] for turn in row["messages"]] for row in tickets(300)]
    with (gpuflow.cwd / "messages.csv").open("w") as file:
        csv.writer(file).writerows([("message", "team"), *((q, a.split()[1]) for q, a in turns)])
    data = {"source": "messages.csv", "text": "message", "label": "team"}
    job = gpuflow.job({"data": data, "model": {"name": "hf:distilbert/distilbert-base-uncased"}})
    result = gpuflow("run", job, "--json").json
    assert result["metrics"]["accuracy"] > 0.95
    (gpuflow.cwd / "new.txt").write_text("My tent is broken, order 1234.\n")
    assert (
        gpuflow("predict", "test", "new.txt", "--json").json["predictions"][0]["label"] == "repairs"
    )
    print(result["metrics"], gpuflow("export", "test", "served").stdout)
    about = json.loads((gpuflow.cwd / "served/preprocessing.json").read_text())
    assert about["classes"] == ["billing", "repairs", "returns", "shipping"]
