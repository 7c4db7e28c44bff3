"""`export --format merged`, for each way in which a model can have been tuned."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from gpuflow.cli.export import export
from gpuflow.core.errors import BadInput
from gpuflow.training.formats.model import ModelDescription
from gpuflow.training.trainer.text.loading import Loader
from gpuflow.training.trainer.text.saving import add_base, save_model
from support.language import LORA, tiny_model

pytestmark = pytest.mark.slow

INPUTS = torch.arange(5, 25)[None]


def tuned(folder, kind="llama", classes=(), lora=LORA, quantize=None):
    """Store a model whose trainable weights have all moved, and return its logits."""
    base = tiny_model(folder / "base", kind, hidden_size=64)
    architecture = {"name": "hf:./base@1", "args": {}, "num_classes": len(classes)}
    architecture |= {"lora": lora, "quantize": quantize, "size": {"parameters": 1}}
    preprocessing = {"kind": "text", "max_length": 64, "generates": not classes}
    about = ModelDescription("r", {}, "1", architecture, [*classes], preprocessing)
    model = Loader.of(about, torch.device("cpu"), torch.float32).to_train(base).eval()
    with torch.no_grad():
        for each in model.parameters():
            if each.requires_grad:
                each += 0.2 * torch.randn_like(each)
        logits = model.network(input_ids=INPUTS).logits
    save_model(model, iter(model.state_dict().items()), folder / "model", str(base))
    add_base(base, folder / "model")
    (folder / "model/gpuflow.json").write_bytes(about.dump())
    return logits


@pytest.mark.parametrize(
    "settings",
    [
        {"lora": None},
        {"kind": "gpt2"},
        {"quantize": "4bit"},
        {"kind": "distilbert", "classes": "ab"},
        {"kind": "llama", "classes": "abc"},
    ],
    ids=str,
)
def test_plain_transformers_gives_the_tuned_models_logits(tmp_path, settings):
    expected = tuned(tmp_path, **settings)
    export(str(tmp_path / "model"), tmp_path / "merged", "merged")
    assert not list(tmp_path.glob("merged/adapter*"))
    family = AutoModelForSequenceClassification if "classes" in settings else AutoModelForCausalLM
    plain = family.from_pretrained(tmp_path / "merged")
    assert not hasattr(plain.config, "quantization_config")
    torch.testing.assert_close(plain(input_ids=INPUTS).logits, expected, atol=1e-3, rtol=1e-3)


def test_a_merge_that_loses_the_adapter_is_caught(tmp_path, monkeypatch):
    tuned(tmp_path)
    monkeypatch.setattr(Loader, "merged", lambda loader, folder: loader.untuned(folder / "base"))
    with pytest.raises(BadInput, match="outputs differ from its own"):
        export(str(tmp_path / "model"), tmp_path / "merged", "merged")


def test_a_layer_that_the_model_lacks_is_not_passed_over(tmp_path):
    with pytest.raises(SystemExit, match="the model has no layer vproj"):
        tuned(tmp_path, lora=LORA | {"targets": ["q_proj", "vproj"]})
