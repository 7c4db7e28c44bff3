"""Builds a model from its `architecture`, and lays its tensors out in memory."""

from __future__ import annotations

import importlib.util
import inspect
import math
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..formats.spec import TIMM, is_users_model


class Pretrained(nn.Module):
    """Wraps a network that every rank loads for itself. With an adapter, its state is just that."""

    def __init__(self, network: Any, has_adapter: bool, frozen_type: torch.dtype) -> None:
        super().__init__()
        self.network, self.has_adapter, self.frozen_type = network, has_adapter, frozen_type
        self.is_sharded = False
        if has_adapter:
            self.register_state_dict_post_hook(_drop_frozen)
            self.register_load_state_dict_post_hook(_excuse_frozen)

    def cast(self, block: nn.Module) -> None:
        """Give a block's weights the types in which they are used, in place of the stored ones."""
        for each in block.parameters():
            if each.is_floating_point() and not is_sharded(each):
                each.data = each.data.to(torch.float32 if each.requires_grad else self.frozen_type)


def _trained_names(model: nn.Module) -> set[str]:
    return {name for name, each in model.named_parameters() if each.requires_grad}


def _drop_frozen(model: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
    for name in state.keys() - _trained_names(model):
        del state[name]


def _excuse_frozen(model: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = sorted(_trained_names(model).intersection(keys.missing_keys))


def has_adapter(model: nn.Module) -> bool:
    return isinstance(model, Pretrained) and model.has_adapter


def changing_buffers(model: nn.Module) -> list[Tensor]:
    """Return the buffers in which ranks may come to differ."""
    return [] if has_adapter(model) else list(model.buffers())


def changing_tensors(model: nn.Module) -> list[Tensor]:
    """Return the tensors in which ranks may differ. Of an adapted model, that is the adapter."""
    is_frozen = has_adapter(model)
    parameters = (each for each in model.parameters() if each.requires_grad or not is_frozen)
    return [*parameters, *changing_buffers(model)]


def build_model(architecture: dict[str, Any], code: Path) -> nn.Module:
    name, args = architecture["name"], architecture["args"]
    shape, classes = tuple(architecture["input_shape"]), architecture["num_classes"]
    if name == "mlp":
        return mlp(shape, classes, **args)
    if name == "cnn":
        return cnn(shape, classes, **args)
    if name.startswith(TIMM):
        return timm_model(architecture)
    if is_users_model(name):
        return _users_model(name, code, {"input_shape": shape, "num_classes": classes}, args)
    import torchvision

    model: nn.Module = torchvision.models.get_model(name, weights=None, num_classes=classes, **args)
    return model


def timm_model(architecture: dict[str, Any], weights: dict[str, Tensor] | None = None) -> nn.Module:
    """Build a timm model. timm loads the weights itself, as it renames and resizes some."""
    import timm

    model: nn.Module = timm.create_model(
        architecture["name"].removeprefix(TIMM),
        pretrained=weights is not None,
        pretrained_cfg_overlay=weights and {"state_dict": weights},
        num_classes=architecture["num_classes"],
        **architecture["args"],
    )
    return model


def logits_of(output: Any) -> Tensor:
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise TypeError("The model must return a tensor with a row per sample, a column per class")
    return logits


def mlp(shape: Sequence[int], classes: int, hidden: Sequence[int] = (500, 100)) -> nn.Module:
    widths = [math.prod(shape), *hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes))


def cnn(
    shape: Sequence[int], classes: int, channels: Sequence[int] = (32, 64), dropout: float = 0.25
) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([shape[0], *channels]):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
        ]
    height, width = (min(math.ceil(side / 2 ** len(channels)), 7) for side in shape[1:])
    return nn.Sequential(
        *layers,
        nn.AdaptiveAvgPool2d((height, width)),
        nn.Flatten(),
        nn.Linear(channels[-1] * height * width, 128),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(128, classes),
    )


def imported_files(code: Path) -> list[Path]:
    """Return the user's source files that were imported to build and run the model."""
    # vars(), because lazy modules import whatever attribute is asked of them.
    names = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    files = {Path(name) for name in names if isinstance(name, str)}
    return sorted(file for file in files if file.is_relative_to(code))


def forget_modules(code: Path) -> None:
    """Have the modules that came from this folder imported anew, from wherever they then lie."""
    for name, module in list(sys.modules.items()):
        about = getattr(module, "__dict__", {})
        # A folder with no __init__.py is a package with no file.
        places = [about["__file__"]] if about.get("__file__") else about.get("__path__", ())
        if any(Path(str(place)).is_relative_to(code) for place in places):
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(code)]


def _users_model(name: str, code: Path, offered: dict[str, Any], args: dict[str, Any]) -> nn.Module:
    file, _, function_name = name.rpartition(":")
    path = code / file
    sys.path[:0] = [str(path.parent), str(code)]
    spec = importlib.util.spec_from_file_location("gpuflow_users_model", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function = getattr(module, function_name)
    accepted = inspect.signature(function).parameters
    model = function(**{key: value for key, value in offered.items() if key in accepted} | args)
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must return a torch.nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        # Lazy layers learn their sizes from a first input, and ranks must have them to share.
        with torch.no_grad():
            model.eval()(torch.zeros(2, *offered["input_shape"]))
    return model


def place(model: nn.Module, architecture: dict[str, Any], device: torch.device) -> nn.Module:
    """Move the model to the device. Ours use channels last, which a user's may not expect."""
    model.to(device)
    if not is_users_model(architecture["name"]):
        model.to(memory_format=torch.channels_last)
    return model


def has_channels_last(model: nn.Module) -> bool:
    kernels = (each for each in model.parameters() if each.ndim == 4)
    return any(is_dense(each) and not each.is_contiguous() for each in kernels)


def is_sharded(value: object) -> bool:
    # Importing DTensor, to ask for the type, would slow the start of every other strategy.
    return hasattr(value, "to_local")


def own_part(tensor: Any) -> Any:
    """Return the part of a tensor that this rank holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def copy_own_part(whole: Tensor, into: Tensor) -> None:
    """Copy this rank's part of a whole tensor into one that may be sharded."""
    own = own_part(into)
    if is_sharded(into):
        whole = whole[dist.get_rank() * math.ceil(len(into) / dist.get_world_size()) :][: len(own)]
    own.copy_(whole)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
