from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from gpuflow.core import BadInput
from gpuflow.core.job.schema import job_from, overridden
from gpuflow.core.job.trainer import architecture_for, preprocessing_for
from gpuflow.data.pretrained import (
    _defined_classifiers,
    check_model_name,
    store_pretrained,
    with_expected_input,
)
from gpuflow.training.formats.shards import Dataset
from gpuflow.training.trainer.models import build_model, logits_of
from gpuflow.training.trainer.weights import load_pretrained, save_weights
from support.servers import web_server

IMAGES = Dataset("images", "", "", ["a", "b", "c"], [], [])


def job_with(**model):
    return job_from({"name": "x", "data": {"source": "d"}, "model": model})


def built(job):
    return build_model(architecture_for(job, IMAGES, preprocessing_for(job, IMAGES)), Path())


@pytest.fixture
def web(tmp_path):
    with web_server(tmp_path) as url:
        yield url


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1", "mobilenet_v3_small"])
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_pretrained_weights_are_loaded_under_a_new_head(store, tmp_path, name, save):
    published = torchvision.models.get_model(name).state_dict()
    save(published, tmp_path / "weights")
    job = job_with(name=name, pretrained=str(tmp_path / "weights"))
    model, key = built(job), store_pretrained(job.model, store)
    load_pretrained(model, {"name": name}, Path(store.url(key)))
    *body, head, _ = model.state_dict().items()
    assert all(torch.equal(tensor, published[name]) for name, tensor in body)
    assert len(head[1]) == 3


def test_published_weights_are_fetched_once_and_set_the_input(store, tmp_path, web, monkeypatch):
    torch.save({}, tmp_path / "weights.pth")
    weights = torchvision.models.EfficientNet_V2_L_Weights.DEFAULT.value
    monkeypatch.setattr(weights, "url", f"{web}/weights.pth")
    job = with_expected_input(job_with(name="efficientnet_v2_l", pretrained=True))
    key = store_pretrained(job.model, store)
    spec = preprocessing_for(job, IMAGES)
    assert (spec["shape"], spec["mean"]) == ([3, 480, 480], [0.5] * 3)
    (tmp_path / "weights.pth").unlink()
    assert store_pretrained(job.model, store) == key


def test_unusable_weights_are_refused(store, tmp_path, web):
    (tmp_path / "page.html").write_text("<html>not found</html>")
    for pretrained, message in (
        (f"{web}/absent.pth", "404"),
        (f"{web}/page.html", "neither safetensors"),
        ("IMAGENET9", "has IMAGENET1K_V1"),
    ):
        with pytest.raises(BadInput, match=message):
            store_pretrained(job_with(name="resnet18", pretrained=pretrained).model, store)
    torch.save({"other.weight": torch.ones(1)}, tmp_path / "other.pth")
    with pytest.raises(ValueError, match="does not fit"):
        load_pretrained(built(job_with(name="cnn")), {"name": "cnn"}, tmp_path / "other.pth")


def test_a_misspelt_model_gets_the_nearest_name():
    with pytest.raises(BadInput, match="Did you mean resnet18"):
        check_model_name(job_with(name="resnet-18").model)


def test_a_model_with_side_heads_gives_plain_logits():
    assert logits_of(built(job_with(name="googlenet"))(torch.zeros(2, 3, 32, 32))).shape == (2, 3)


def test_saved_weights_open_with_the_safetensors_library(tmp_path):
    model = built(job_with(name="cnn"))
    model[0].bfloat16()
    save_weights(model.state_dict(), tmp_path / "model.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(loaded, dict(model.state_dict()), rtol=0, atol=0)


def test_the_names_read_from_torchvisions_source_are_those_of_its_classifiers():
    assert _defined_classifiers() == set(torchvision.models.list_models(torchvision.models))


def test_timm_fits_its_published_weights_to_another_image_size(store, tmp_path, monkeypatch):
    name = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    published = timm.create_model(name).state_dict()
    safetensors.torch.save_file(published, tmp_path / "weights")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: tmp_path / "weights")
    job = job_with(name=f"timm:{name}", pretrained=True)
    job = with_expected_input(overridden(job, {"data.image.size": 64}))
    key, inputs = store_pretrained(job.model, store), preprocessing_for(job, IMAGES)
    assert (inputs["mean"], inputs["fit"]["crop_pct"]) == ([0.5] * 3, 0.9)
    load_pretrained(
        model := built(job), architecture_for(job, IMAGES, inputs), Path(store.url(key))
    )
    assert torch.equal(model.blocks[0].attn.qkv.weight, published["blocks.0.attn.qkv.weight"])
    assert model(torch.zeros(2, 3, 64, 64)).shape == (2, 3)
    (tmp_path / "weights").unlink()
    assert store_pretrained(job.model, store) == key


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet-18", "Did you mean resnet18"),
        ("timm:resnet18.a9", "That model has .*resnet18.a1_in1k"),
        ("timm:resnet18.a1_in1k", "cannot be fetched from Hugging Face"),
    ],
)
def test_a_timm_model_that_cannot_be_had_is_refused(store, tmp_path, monkeypatch, name, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(BadInput, match=message):
        store_pretrained(job_with(name=name, pretrained=True).model, store)


def test_new_weights_at_the_same_address_are_fetched(store, tmp_path, web):
    model, keys = job_with(name="resnet18", pretrained=f"{web}/latest.pth").model, []
    for value in (1, 1, 2):
        torch.save({"w": torch.tensor(value)}, tmp_path / "latest.pth")
        keys.append(store_pretrained(model, store))
        assert store.read(keys[-1]) == (tmp_path / "latest.pth").read_bytes()
    assert keys[0] == keys[1] != keys[2]
