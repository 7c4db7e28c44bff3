"""Replays the work of a step as a CUDA graph, so that the GPU does not wait for Python.

A graph repeats the kernels that it recorded, and runs no Python. So a step is first watched for
anything that a replay would lose.
"""

from __future__ import annotations

import pickle
import random
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Other threads hold this while they give the GPU work, which would disturb a capture.
GPU_LOCK = threading.Lock()

# cuDNN and the compiler set themselves up in the first calls.
_WARM_UP_CALLS = 3
# How far into lists and dicts a change is looked for.
_DEPTH = 2


class CudaGraphs:
    """Has a graph for each kind of call that recurs. The current stream must not be the default."""

    def __init__(self, model: nn.Module, note: Callable[[str], None], many_shapes: bool) -> None:
        """With `many_shapes`, a function is warmed up once, and not for each of its shapes."""
        self._model, self._note, self._has_many_shapes = model, note, many_shapes
        self.is_on = True
        # Not the current one: other threads record events on that, when they free pinned memory.
        self._stream = torch.cuda.Stream()
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Any]]] = {}
        self._is_memory_short = self._has_captured = False

    def run(self, function: Callable[..., None], *arguments: Any, **options: Hashable) -> None:
        """Call the function or replay its graph. It must write results into existing tensors."""
        if not self.is_on:
            function(*arguments, **options)
            return
        shapes = (each.shape if isinstance(each, Tensor) else each for each in arguments)
        kind = function, *options.values(), *shapes
        counted = function if self._has_many_shapes else kind
        if kind not in self._graphs:
            self._calls[counted] += 1
            if self._calls[counted] > _WARM_UP_CALLS:
                self._capture(kind, lambda *inputs: function(*inputs, **options), arguments)
        if kind in self._graphs:
            graph, inputs = self._graphs[kind]
            for own, given in zip(inputs, arguments, strict=True):
                if isinstance(own, Tensor):
                    own.copy_(given)
            graph.replay()
            return
        self.make_room()
        is_watched = self.is_on and self._calls[counted] == _WARM_UP_CALLS
        with self._watching() if is_watched else nullcontext():
            function(*arguments, **options)

    def make_room(self) -> None:
        """Release the graphs if memory is short for an eager call. They are captured again."""
        if self._is_memory_short:
            self.release()

    def release(self) -> None:
        if self._graphs:
            torch.cuda.current_stream().synchronize()
        self._graphs.clear()
        self._is_memory_short = False

    def turn_off(self, reason: str) -> None:
        self.release()
        self.is_on = False
        self._note(f"Steps run eagerly, not as CUDA graphs: {reason}")

    @contextmanager
    def _watching(self) -> Iterator[None]:
        draws, state = _host_generators(), dict(_python_state(self._model))
        with GPU_LOCK, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = [each for each in warned if "called a synchronizing" in str(each.message)]
        after = _python_state(self._model)
        changed = [name for name, value in after if not _is_same(value, state.get(name))]
        if waits:
            self.turn_off(f"{waits[0].filename}:{waits[0].lineno} waits for the GPU")
        elif draws != _host_generators():
            self.turn_off("the model draws random numbers on the CPU")
        elif changed:
            self.turn_off(f"the model changes {changed[0]} in Python")

    def _capture(
        self, kind: Hashable, function: Callable[..., None], arguments: tuple[Any, ...]
    ) -> None:
        largest = max((_size(others) for _, others in self._graphs.values()), default=0)
        if self._has_many_shapes and _size(arguments) > largest:
            # A smaller shape fits into the blocks of a larger one, but not the other way round.
            self.make_room()
        inputs = [each.clone() if isinstance(each, Tensor) else each for each in arguments]
        graph = torch.cuda.CUDAGraph()
        # No graph leaves a result in its own memory, so all can use the same.
        pool = next((other.pool() for other, _ in self._graphs.values()), None)
        try:
            with self._capturing(graph, pool):
                function(*inputs)
        except RuntimeError as error:
            cause = error.__context__ or error
            self.turn_off(f"the capture failed ({str(cause).strip().splitlines()[0]})")
            # torch's random generator stays in capture mode until a capture succeeds.
            with self._capturing(torch.cuda.CUDAGraph(), None):
                torch.zeros(1, device="cuda")
            return
        self._graphs[kind] = graph, inputs
        self._is_memory_short = torch.cuda.mem_get_info()[0] < 2 * torch.cuda.memory_reserved()
        if not self._has_captured:
            self._has_captured = True
            self._note("Steps are replayed as CUDA graphs")

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
        # After a failed capture, torch.cuda.graph does not go back to the stream that it left.
        with (
            GPU_LOCK,
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool, self._stream, "thread_local"),
        ):
            yield


def _size(arguments: Iterable[Any]) -> int:
    return sum(each.numel() for each in arguments if isinstance(each, Tensor))


def _host_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _python_state(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield by name the attributes of the layers, their classes and those classes' modules."""
    owners: dict[str, Any] = {f"model.{name}".rstrip("."): at for name, at in model.named_modules()}
    for kind in {type(layer) for layer in model.modules()}:
        if not kind.__module__.startswith("torch."):
            owners |= {kind.__name__: kind, kind.__module__: sys.modules.get(kind.__module__, kind)}
    for prefix, owner in owners.items():
        for name, value in list(vars(owner).items()):
            if not name.startswith("__"):
                yield from _flattened(f"{prefix}.{name}", value, _DEPTH)


def _flattened(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple) and depth:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{name}[{key!r}]", each, depth - 1)
    elif isinstance(value, torch.Generator):
        yield name, value.get_state().numpy().tobytes()
    elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        yield name, pickle.dumps(value)
    else:
        yield name, value
        if isinstance(value, Tensor) and value.is_cpu:
            yield f"the values of {name}", pickle.dumps(value.detach())


def _is_same(one: Any, other: Any) -> bool:
    plain = int | float | str | bytes
    return one is other or (isinstance(one, plain) and isinstance(other, plain) and one == other)
