"""Reads and writes a model's weights. Not with safetensors.torch, which PyTorch's images lack."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.files import replacing
from ..formats.spec import TIMM
from ..formats.tensorfile import RawTensor, read_header, write_tensors
from .models import timm_model

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def save_weights(state: dict[str, Tensor], path: Path) -> None:
    tensors = {}
    for name, tensor in state.items():
        content = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        tensors[name] = RawTensor(_CODES[tensor.dtype], tuple(tensor.shape), content)
    with replacing(path) as scratch:
        write_tensors(scratch, tensors, {"format": "pt"})


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file or a pickled state dict."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if not is_safetensors:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
        state = next((loaded[key] for key in ("state_dict", "model") if key in loaded), loaded)
        return {name.removeprefix("module."): tensor for name, tensor in state.items()}
    extents = read_header(path).extents
    content = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
    return {
        name: content[at.start : at.stop].clone().view(_DTYPES[at.dtype]).reshape(at.shape)
        for name, at in extents.items()
    }


def load_pretrained(model: nn.Module, architecture: dict[str, Any], path: Path) -> str:
    """Load all but the head, which starts anew. Returns what was done, in words."""
    if architecture["name"].startswith(TIMM):
        model.load_state_dict(timm_model(architecture, read_weights(path)).state_dict())
        return "Loaded the pretrained weights"
    given = {_modern_name(name): tensor for name, tensor in read_weights(path).items()}
    own = model.state_dict()
    head = head_of(model)
    body = [name for name in own if name not in head]
    unfit = [
        name
        for name in body
        if not name.endswith("num_batches_tracked")
        and (name not in given or given[name].shape != own[name].shape)
    ]
    if unfit:
        raise ValueError(
            f"model.pretrained does not fit this model: {len(unfit)} of {len(body)} tensors are "
            f"absent or of another shape, such as {unfit[0]}"
        )
    model.load_state_dict({name: given[name] for name in body if name in given}, strict=False)
    return f"Loaded the pretrained weights; the head ({head[0].rpartition('.')[0]}) starts anew"


def head_of(model: nn.Module) -> list[str]:
    """Return the names of the last layer's tensors."""
    layer = [name for name, _ in model.named_parameters()][-1].rpartition(".")[0]
    return [name for name in model.state_dict() if name.rpartition(".")[0] == layer]


def _modern_name(name: str) -> str:
    # torchvision's DenseNet files predate the rule against dots in a layer's name.
    if ".denselayer" in name:
        for layer in ("norm", "conv"):
            name = name.replace(f".{layer}.", f".{layer}")
    return name
