import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from gpuflow.training.runner.finite import has_broken_weights
from gpuflow.training.runner.vetting import without_secrets

SAVERS = {
    "w.safetensors": save_file,
    "w.pt": lambda tensors, path: torch.save({"model": tensors, "epoch": 3}, path),
    "w.ckpt": lambda tensors, path: torch.save(tensors, path, pickle_protocol=4),
    "w.npz": lambda tensors, path: np.savez(path, **{k: v.float() for k, v in tensors.items()}),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("value", "is_broken"), [("nan", True), ("inf", True), ("-inf", False)])
def test_nan_and_infinity_are_found_in_weights(tmp_path, name, dtype, value, is_broken):
    tensors = {f"layer{n}": torch.randn(50, dtype=dtype) for n in range(3)}
    tensors |= {"best": torch.tensor(torch.inf), "steps": torch.full((9,), -1)}
    tensors["layer0"][0] = torch.finfo(torch.float16).max
    SAVERS[name](tensors, tmp_path / name)
    assert not has_broken_weights(tmp_path / name)
    tensors["layer2"][37] = float(value)
    SAVERS[name](tensors, tmp_path / name)
    assert has_broken_weights(tmp_path / name) is is_broken


def test_a_short_secret_is_masked_in_scores_and_left_in_a_vocabulary():
    scores = '{"acc_admin": 0.12345, "user": "admin", "pin": 1234}'
    masked = json.loads(without_secrets("metrics.json", scores, ["admin", "1234"]))
    assert masked == {"acc_***": 0.12345, "user": "***", "pin": "***"}
    text = '{"admin": 1, "token": "hf_0123456789abc"}'
    assert without_secrets("vocab.json", text, ["admin", "hf_0123456789abc"]) == (
        '{"admin": 1, "token": "***"}'
    )
