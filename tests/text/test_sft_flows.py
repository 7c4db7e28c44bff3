"""Fine-tuning as a user runs it, with tiny models on a stand-in for the Hub."""

import json
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from support.fine_tuning import documented_answer, kill_a_rank
from support.hub import TOKEN, hub_server
from support.language import tickets, tiny_model, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.models]

LEARNS = {"lr": 0.01, "epochs": 12, "batch_size": 8}


@pytest.fixture
def hub(gpuflow, tmp_path):
    with hub_server() as server:
        own = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        gpuflow.env |= own
        write_rows(tmp_path / "rows.jsonl", tickets(200))
        yield server


def job_for(gpuflow, model, **sections):
    document = {"data": {"source": "rows.jsonl"}, "model": {"name": f"hf:{model}"}}
    # Two threads spin for each other whenever another test takes a core.
    environment = {"env": {"OMP_NUM_THREADS": 1}, **sections.pop("environment", {})}
    return gpuflow.job(document | sections | {"environment": environment})


def test_a_gated_model_is_pinned_tuned_through_a_kill_and_exported(gpuflow, hub, base):
    commit = hub.publish("org/chat", base, gated=True)
    train = LEARNS | {"checkpoint": {"every_steps": 10}}
    job = job_for(gpuflow, "org/chat", target={"nodes": 2}, train=train)
    gpuflow.env["HF_TOKEN"] = TOKEN
    run = gpuflow.start("run", job, "--json")
    run.until_said("The model is")
    # The repository moves on, and the run does not.
    hub.publish("org/chat", tiny_model(gpuflow.cwd / "later", hidden_size=32))
    kill_a_rank(gpuflow, run)
    result = run.ends().json
    assert "Continuing from the checkpoint" in run.stderr and "⟦team: " in run.stderr
    assert hub.downloads.count("model.safetensors") == 1
    record = json.loads((gpuflow.only_run() / "record.json").read_text())
    assert record["job"]["model"]["name"] == f"hf:org/chat@{commit}"
    stored = (each.read_bytes() for each in gpuflow.only_run().rglob("*") if each.is_file())
    assert not any(TOKEN.encode() in content for content in stored)

    assert list(result["metrics"]) == ["loss", "perplexity", "token_accuracy", "finished"]
    assert result["metrics"]["loss"] < result["base_metrics"]["loss"] / 3
    assert (
        result["verdict"]["passed"] and result["tokens_per_second"] > result["samples_per_second"]
    )
    adapter = json.loads(Path(result["model"], "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("org/chat", commit)

    gpuflow("export", "test", "merged", "--format", "merged")
    assert not list(gpuflow.cwd.glob("merged/adapter*"))
    prompt, answer = documented_answer(gpuflow, "merged")
    assert answer.startswith("team: ") and answer.endswith("<|im_end|>")
    write_rows(gpuflow.cwd / "prompts.jsonl", [{"id": 7, "prompt": prompt}])
    (found,) = gpuflow("predict", "test", "prompts.jsonl", "--keep", "id", "--json").json[
        "predictions"
    ]
    said = answer.removesuffix("<|im_end|>")
    assert found == {"input": "prompts.jsonl", "row": 1, "id": 7, "answer": said, "finished": True}


def test_plan_names_what_is_wrong_with_a_model_or_a_machine(gpuflow, hub, base):
    hub.publish("org/gated", base, gated=True)
    hub.publish("org/large", base, parameters=70_000_000_000)
    target = {"kind": "aws", "region": "us-east-1", "zones": ["us-east-1a"], "machine": "g6.xlarge"}

    def plan(model, *options, code=2):
        return gpuflow("plan", job_for(gpuflow, model, target=target), *options, code=code)

    assert "Accept its terms" in plan("org/gated").stderr
    assert "the Hub has no model org/absent" in plan("org/absent").stderr
    assert "need 140 GB on each GPU, and its l4 has 25.8 GB" in plan("org/large").stderr
    larger = "--set", "target.machine=p5.48xlarge", "--set", "train.quantize=4bit"
    assert "GPU memory: about 37.1 GB each" in plan("org/large", *larger, code=0).stdout


@pytest.mark.parametrize(
    ("kind", "train"),
    [
        ("distilbert", {"task": "classification"}),
        ("distilbert", {"task": "regression", "lora": True}),
    ],
)
def test_texts_are_labelled_alike_by_predict_transformers_and_onnx(gpuflow, tmp_path, kind, train):
    import onnxruntime
    import pandas as pd

    from gpuflow.cli.prediction import predict

    turns = [[turn["content"] for turn in row["messages"]] for row in tickets(300)]
    frame = pd.DataFrame(
        [(q, 1 + 4 * ("high" in a)) for q, a in turns], columns=["review", "stars"]
    )
    frame.to_csv(tmp_path / "reviews.csv")
    data = {"source": "reviews.csv", "text": "review", "label": "stars"}
    train = train | {"lr": 0.003, "epochs": 12}
    job = job_for(gpuflow, tiny_model(tmp_path / "base", kind), data=data, train=train)
    result = gpuflow("run", job, "--json").json
    has_classes = train["task"] == "classification"
    assert result["metrics"]["accuracy" if has_classes else "r2"] > 0.8

    found = predict(result["model"], tmp_path / "reviews.csv", probabilities=has_classes)[:5]
    expected = [[*e["probabilities"].values()] if has_classes else e["label"] for e in found]
    gpuflow("export", "test", "served", "--format", "onnx")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "served")
    given = tokenizer([*frame.review[:5]], padding=True, return_tensors="pt")
    session = onnxruntime.InferenceSession(tmp_path / "served/model.onnx")
    (served,) = session.run(
        None, {each.name: given[each.name].numpy() for each in session.get_inputs()}
    )
    assert served == pytest.approx(pd.DataFrame(expected).to_numpy().squeeze(), abs=1e-4)
    if has_classes:
        plain = AutoModelForSequenceClassification.from_pretrained(result["model"])
        labels = [plain.config.id2label[at] for at in plain(**given).logits.argmax(1).tolist()]
        assert labels == [each["label"] for each in found]


def test_hosts_fetch_the_weights_once_and_a_retrain_starts_from_the_champion(
    gpuflow, network, base
):
    network.add(2)
    write_rows(gpuflow.cwd / "rows.jsonl", tickets(200))
    with hub_server(network.address) as hub:
        hub.publish("org/chat", base, gated=True)
        # As `hf auth login` leaves it.
        (home := gpuflow.cwd / "hf").mkdir()
        (home / "token").write_text(TOKEN)
        gpuflow.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0"}
        sections = {"target": network.target(), "environment": {"python": sys.executable}}
        job = job_for(gpuflow, "org/chat", train=LEARNS | {"strategy": "average"}, **sections)
        first = gpuflow("run", job, "--json").json
        again = "train.warm_start=true", "train.max_steps=1", "train.lr=1e-6"
        second = gpuflow("run", job, *(f"--set={each}" for each in again), "--json").json
    assert hub.downloads.count("model.safetensors") == 2 and not list(home.rglob("*.safetensors"))
    assert second["metrics"]["loss"] == pytest.approx(first["metrics"]["loss"], rel=0.01)
