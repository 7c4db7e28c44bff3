"""Divides a model's parameters, gradients and optimizer state among the ranks, with FSDP2."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from .models import Pretrained, is_sharded
from .strategies import Strategy

# A block with less is gathered together with its parent, since each exchange has a fixed cost.
_LEAST_BLOCK_BYTES = 4 << 20


class Fsdp(Strategy):
    """Takes the model on the host, since no GPU may have room for all of it."""

    is_sharded = True
    why_no_graphs = "fsdp exchanges parameters during each pass"

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        # A pretrained network's files are mapped into memory, and writing to them would copy them.
        is_loaded = isinstance(model, Pretrained)
        with torch.no_grad():
            for tensor in () if is_loaded else chain(model.parameters(), model.buffers()):
                dist.broadcast(first := tensor.to(device).contiguous(), src=0)
                tensor.copy_(first)
        shard(model, device)
        super().__init__(model)
        # Saves are written while training goes on, so their messages need a group of their own.
        self._savers = dist.new_group(backend="gloo")

    def whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.model.state_dict().items():
            yield name, _gathered(tensor) if is_sharded(tensor) else tensor

    def write_shards(self, tensors: dict[str, Tensor], folder: Path) -> list[Path]:
        # The tensors are on the host already, and the copy that has to survive is the store's.
        writer = dcp.FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)  # type: ignore[attr-defined]
        dcp.save(tensors, storage_writer=writer, process_group=self._savers)  # type: ignore[attr-defined]
        index = [folder / ".metadata"] if dist.get_rank() == 0 else []
        return [*index, *sorted(folder.glob(f"__{dist.get_rank()}_*.distcp"))]

    def read_shards(self, tensors: dict[str, Tensor], folder: Path) -> None:
        dcp.load(tensors, checkpoint_id=folder, process_group=self._savers)  # type: ignore[attr-defined]


def _gathered(tensor: Any) -> Tensor:
    """Gather a sharded tensor. `full_tensor()` crashes over gloo if the tensor is on a GPU."""
    own, ranks = tensor.to_local(), dist.get_world_size()
    part = own.new_zeros(math.ceil(len(tensor) / ranks), *own.shape[1:])
    part[: len(own)] = own
    parts = [torch.empty_like(part) for _ in range(ranks)]
    dist.all_gather(parts, part)
    return torch.cat(parts)[: len(tensor)]


def shard(model: nn.Module, device: torch.device) -> None:
    """Shard the model by blocks, so that only one block at a time is whole on a device."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
    # FSDP2 divides only contiguous tensors.
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()
    if isinstance(model, Pretrained):
        # Generating calls the network itself, and not its wrapper.
        for block in [*blocks_of(model.network), model.network]:
            model.cast(block)
            fully_shard(block, mesh=mesh)
        model.is_sharded = True
        return
    for block in [*blocks_of(model), model]:
        fully_shard(block, mesh=mesh)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the large members of the model's lists of layers, innermost first.

    A block's parameters exist only during its own forward pass. Members of lists are called,
    whereas other layers' weights may be read by their parents.
    """

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(each for _, each in module.named_parameters(remove_duplicate=False))

    everywhere, taken, blocks = uses(model), set[Tensor](), []

    def visit(module: nn.Module, is_listed: bool) -> None:
        for child in module.children():
            visit(child, isinstance(module, nn.Sequential | nn.ModuleList))
        own = uses(module)
        is_called = is_listed and type(module).forward is not nn.Module.forward
        is_large = sum(each.nbytes for each in own.keys() - taken) >= _LEAST_BLOCK_BYTES
        # Tied weights have to lie in one block.
        if is_called and is_large and all(everywhere[each] == own[each] for each in own):
            blocks.append(module)
            taken.update(own)

    visit(model, False)
    return blocks
