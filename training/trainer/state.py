"""Holds a rank's training state, and saves it to and restores it from a checkpoint."""

from __future__ import annotations

import copy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..formats.checkpoints import FORMAT, rank_file
from .models import copy_own_part, is_sharded, own_part
from .optimizers import Optimizer
from .order import Position
from .strategies import Strategy


@dataclass
class Tally:
    """The progress of the whole run, over all its attempts."""

    step: int = 0
    samples: int = 0
    # Of all ranks, up to the last save. Padding does not count.
    tokens: int = 0
    seconds: float = 0.0
    position: Position = field(default_factory=Position)
    # For each epoch: the step at its end, and the scores on the validation part.
    validations: list[dict[str, float]] = field(default_factory=list)


@dataclass
class TrainingState:
    strategy: Strategy
    optimizer: Optimizer
    device: torch.device
    data_layout: str
    tally: Tally = field(default_factory=Tally)
    # On rank 0's host, or with fsdp each rank's part on its own. They are replaced, never changed,
    # since a save may be writing them.
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    def keep_as_best(self) -> None:
        if dist.get_rank() == 0 or self.strategy.is_sharded:
            weights = self.strategy.model.state_dict()
            self.best_weights = {name: each.to("cpu", copy=True) for name, each in weights.items()}

    @torch.no_grad()
    def return_to_best(self) -> None:
        if not self.strategy.is_sharded:
            self.strategy.load_whole(self.best_weights)
            return
        for name, tensor in self.strategy.model.state_dict().items():
            own_part(tensor).copy_(own_part(self.best_weights[name]))

    def snapshot(self) -> dict[str, Any]:
        """Copy the state to the host. From a GPU, the copy is whole once queued work is done."""
        state: dict[str, Any] = {"format": FORMAT, "cpu_rng": torch.get_rng_state()}
        if self.device.type == "cuda":
            state["cuda_rng"] = torch.cuda.get_rng_state(self.device)
        if dist.get_rank() == 0 or not self.strategy.ranks_agree:
            state |= {
                "model": _copied(self.strategy.model.state_dict()),
                "optimizer": _copied(self.optimizer.state),
                "strategy": _copied(self.strategy.state),
                "scaler": self.optimizer.loss_scale.dump() if self.optimizer.loss_scale else {},
                "tally": asdict(self.tally),
                "data_layout": self.data_layout,
                "best_weights": {
                    name: None if is_sharded(each) else each
                    for name, each in self.best_weights.items()
                },
            }
        return state

    def shards(self) -> dict[str, torch.Tensor]:
        """Return the tensors that are divided among the ranks. A snapshot has None for them."""
        if not self.strategy.is_sharded:
            return {}
        tensors = {f"model.{name}": each for name, each in self.strategy.model.state_dict().items()}
        tensors |= {f"best.{name}": each for name, each in self.best_weights.items()}
        for index, own in enumerate(self.optimizer.state):
            tensors |= {f"optimizer.{index}.{part}": each for part, each in enumerate(own)}
        return {name: tensor for name, tensor in tensors.items() if is_sharded(tensor)}

    def restore(self, folder: Path, saved_ranks: int) -> None:
        def read(rank: int) -> Any:
            return torch.load(folder / rank_file(rank), "cpu", weights_only=True, mmap=True)

        rank, model = dist.get_rank(), self.strategy.model
        state = read(0 if self.strategy.ranks_agree else rank % saved_ranks)
        best = state.get("best_weights", {})
        if self.strategy.is_sharded:
            self._read_shards(folder, best)
            whole = {name: each for name, each in state["model"].items() if each is not None}
            model.load_state_dict(whole, strict=False)
        else:
            model.load_state_dict(state["model"])
        self.optimizer.load(state["optimizer"])
        for tensor, value in zip(self.strategy.state, state["strategy"], strict=True):
            tensor.copy_(value)
        if state["scaler"] and self.optimizer.loss_scale:
            self.optimizer.loss_scale.load(state["scaler"])
        self.tally = Tally(**{**state["tally"], "position": Position(**state["tally"]["position"])})
        if rank == 0 and not self.strategy.is_sharded:
            self.best_weights = {name: each.clone() for name, each in best.items()}
        if state["data_layout"] != self.data_layout:
            # The shards have changed, so it is unknown which samples this epoch has used.
            self.tally.position.taken = []
        if saved_ranks == dist.get_world_size():
            own = read(rank)
            torch.set_rng_state(own["cpu_rng"].clone())
            if self.device.type == "cuda" and "cuda_rng" in own:
                torch.cuda.set_rng_state(own["cuda_rng"].clone(), self.device)
        elif not self.strategy.ranks_agree:
            _load_mean(model, [read(each)["model"] for each in range(saved_ranks)])

    def _read_shards(self, folder: Path, best: dict[str, torch.Tensor | None]) -> None:
        """Read the sharded tensors. `best` has each best weight whole, or None if it is sharded."""
        if best:
            self.keep_as_best()
        whole = {name: each for name, each in best.items() if each is not None}
        for name, tensor in whole.items():
            copy_own_part(tensor, self.best_weights[name])
        known = {f"best.{name}" for name in whole}
        wanted = {name: each for name, each in self.shards().items() if name not in known}
        self.strategy.read_shards(wanted, folder)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", non_blocking=True, copy=True)


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return None if is_sharded(value) else on_host(value)
    if isinstance(value, list):
        return [_copied(each) for each in value]
    if isinstance(value, dict):
        # Not a new dict, since a state dict notes its layers' versions in an attribute.
        result = copy.copy(value)
        result.update((key, _copied(each)) for key, each in value.items())
        return result
    return copy.deepcopy(value)


def _load_mean(model: nn.Module, states: list[dict[str, torch.Tensor]]) -> None:
    """Keep what every former rank had learnt since the last averaging."""
    means = {
        name: sum(state[name] for state in states) / len(states)
        for name, tensor in states[0].items()
        if tensor.is_floating_point()
    }
    model.load_state_dict(states[0] | means)
