"""Stand-ins for CUDA graphs and FlashAttention, with which the steps around them run on a CPU.

A replay here runs the function's Python again. So it shows which inputs each graph gets, and
nothing of what a real capture does.
"""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention

from gpuflow.training.trainer import graphs, step
from gpuflow.training.trainer.main import main
from gpuflow.training.trainer.text import recipe


def flash_attention(query, key, value, *, cum_seq_q, is_causal, scale, **_):
    """Takes and returns tensors of tokens by heads, as the kernel does."""
    assert query.dtype == key.dtype == value.dtype != torch.float32
    assert cum_seq_q.dtype == torch.int32 and cum_seq_q[-1] == len(query)
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}
    outputs = [
        scaled_dot_product_attention(
            *(each[start:end].transpose(0, 1) for each in (query, key, value)), **options
        )
        for start, end in pairwise(cum_seq_q.tolist())
        if end > start
    ]
    return (torch.cat(outputs, 1).transpose(0, 1),)


def _capture(self, kind, function, arguments):
    inputs = [each.clone() if torch.is_tensor(each) else each for each in arguments]
    self._graphs[kind] = SimpleNamespace(replay=partial(function, *inputs)), inputs
    self._note("Captured")


def main_with_stand_ins(attempt):
    """The trainer's `main`, for a rank's own process."""
    torch.ops.aten._flash_attention_forward = flash_attention
    torch.cuda.Stream = torch.cuda.set_sync_debug_mode = lambda *_: None
    torch.cuda.current_stream = lambda: SimpleNamespace(synchronize=lambda: None)
    step.asks_for_graphs = recipe.asks_for_graphs = lambda settings, _: settings.cuda_graphs
    graphs.CudaGraphs._capture = _capture
    # On a GPU, the values of the weights are no state of Python's.
    state = graphs._python_state
    graphs._python_state = lambda model: (e for e in state(model) if "values of" not in e[0])
    main(attempt)
