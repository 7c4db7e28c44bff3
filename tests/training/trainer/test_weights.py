import safetensors.torch
import torch

from gpuflow.training.trainer.weights import read_weights, save_weights

NAMES = (
    "bool uint8 int8 int16 uint16 int32 int64 float8_e4m3fn float8_e5m2 float16 bfloat16 float64"
)


def described(state):
    return {name: (each.dtype, each.double().tolist()) for name, each in state.items()}


def test_weights_of_every_type_go_to_and_from_the_safetensors_library(tmp_path):
    state = {name: torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in NAMES.split()}
    save_weights(state, tmp_path / "ours")
    assert described(safetensors.torch.load_file(tmp_path / "ours")) == described(state)
    safetensors.torch.save_file(state, tmp_path / "theirs")
    assert described(read_weights(tmp_path / "theirs")) == described(state)
