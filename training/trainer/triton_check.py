"""Builds and runs one Triton kernel, as torch.compile and some of torch's own operators will."""

import torch
import triton
import triton.language as tl

_SIZE = 128


@triton.jit  # type: ignore[untyped-decorator]
def _double(source, result, size: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    at = tl.arange(0, size)
    tl.store(result + at, 2 * tl.load(source + at))


def run_kernel(device: torch.device) -> None:
    source = torch.arange(_SIZE, dtype=torch.float32, device=device)
    result = torch.zeros_like(source)
    _double[(1,)](source, result, _SIZE)
    if not torch.equal(result, 2 * source):
        raise RuntimeError("its result is wrong")
