"""The job's settings for an hf: model, and the estimate of its GPU memory."""

import pytest

from gpuflow.core.errors import BadInput
from gpuflow.core.job.schema import job_from, overridden
from gpuflow.core.job.shareable import shareable
from gpuflow.core.job.trainer import settings_for, text_architecture
from gpuflow.infra.targets.gpu_memory import with_room_for
from gpuflow.training.formats.memory import ModelSize, footprint

LLAMA_8B = ModelSize(8_030_000_000, layers=32, width=4096, inner=14_336, vocabulary=128_256)


def job(model="hf:org/name", data=None, **sections):
    data = {"source": "rows.jsonl", **(data or {})}
    return job_from({"name": "x", "data": data, "model": {"name": model}, **sections})


def test_three_lines_are_lora_with_packing_and_adamw():
    train, settings = job().train, settings_for(job())
    assert (train.task, train.lora.rank, train.packing) == ("sft", 16, True)
    assert (settings.optimizer, settings.lr, settings.cuda_graphs) == (
        {"name": "adamw"},
        2e-4,
        False,
    )
    assert settings_for(job(train={"cuda_graphs": True})).cuda_graphs
    assert overridden(job(), {}) == job()
    assert settings_for(overridden(job(), {"train.lora": False})).lr == 2e-5
    assert text_architecture(job(train={"lora": {"rank": 4}}), 0)["lora"]["alpha"] == 8
    assert job(train={"optimizer": {"weight_decay": 0.1}}).train.optimizer.name == "adamw"
    labelled = job(data={"text": "review", "label": "stars"}).train
    assert (labelled.task, labelled.lora, labelled.optimizer.name) == (
        "classification",
        None,
        "adamw",
    )


def test_a_model_is_named_on_the_hub_or_by_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert job("hf:https://huggingface.co/org/name/").model.name == "hf:org/name"
    assert job("hf:gpt2@refs/pr/1").model.folder is None
    assert job("hf:./models/mine").model.folder == str(tmp_path / "models/mine")
    assert shareable(job("hf:./models/mine"))["model"]["name"] == "hf:./mine"


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"model": "hf:a/b/c"}, "should be hf:ORG/NAME"),
        ({"model": "mlp", "train": {"task": "sft"}}, "sft needs a model of transformers"),
        ({"model": "mlp", "train": {"lora": True}}, "train.lora needs a model of transformers"),
        ({"model": "mlp", "data": {"text": "a"}}, "data.text needs a model of transformers"),
        ({"train": {"lora": {"r": 8}}}, "train.lora.*rank"),
        ({"train": {"lora": False, "quantize": "4bit"}}, "cannot be trained"),
        ({"train": {"strategy": "fsdp", "quantize": "4bit"}}, "fsdp cannot divide"),
        ({"train": {"compile": True}}, "train.compile does not apply"),
        ({"data": {"label": "y"}, "train": {"cuda_graphs": True}}, "applies only to sft"),
        ({"train": {"early_stop": "finished"}}, "and no finished"),
        ({"train": {"task": "sft"}, "data": {"label": "a"}}, "data.label is for classification"),
        ({"gate": {"min": {"accuracy": 0.9}}}, "loss, perplexity, token_accuracy, finished"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(given, problem):
    with pytest.raises(BadInput, match=f"(?s){problem}"):
        job(**given)


@pytest.mark.parametrize(("quantize", "measured_gib"), [(None, 16.2), ("4bit", 7.4)])
def test_the_estimate_is_near_what_torchtune_has_measured(quantize, measured_gib):
    own = job(train={"quantize": quantize, "precision": "bf16", "lora": {"rank": 8}})
    needs = footprint(LLAMA_8B, settings_for(own), text_architecture(own, 0), 1)
    assert needs.fixed < measured_gib * 2**30
    assert (needs.fixed + 2048 * needs.recomputed) / 2**30 == pytest.approx(measured_gib, rel=0.2)


def aws(machine, **more):
    return {"kind": "aws", "region": "us-east-1", "machine": machine, **more}


@pytest.mark.parametrize(
    ("target", "train", "problem"),
    [
        (aws("g6.xlarge"), {}, None),
        (aws("g6.xlarge"), {"lora": False}, "need 128 GB on each GPU, and its l4 has 25.8 GB"),
        (aws("g6.48xlarge"), {"lora": False, "strategy": "fsdp"}, None),
        (aws("g4dn.xlarge"), {"lora": {"rank": 64}}, "set train.quantize to 4bit"),
        (aws("g4dn.xlarge"), {"lora": {"rank": 64}, "quantize": "4bit"}, None),
        (aws("unknown.xlarge"), {"lora": False}, None),
    ],
)
def test_only_a_machine_that_plainly_cannot_hold_the_job_is_refused(target, train, problem):
    own = job(target=target, train=train)
    if problem:
        with pytest.raises(BadInput, match=problem):
            with_room_for(own, LLAMA_8B, 2048)
    else:
        assert with_room_for(own, LLAMA_8B, 2048) == own


def test_a_fallback_that_has_room_takes_the_place_of_a_target_that_has_none():
    own = job(target=aws("g4dn.xlarge"), fallbacks=[aws("g6.xlarge")], train={"lora": {"rank": 64}})
    assert [each.machine for each in with_room_for(own, LLAMA_8B, 2048).targets().values()] == [
        "g6.xlarge"
    ]
