"""Runs a user's script until its optimizer has taken a few steps."""

from __future__ import annotations

import os
import runpy
import sys
from pathlib import Path


def main(script: Path, steps: str, *arguments: str) -> None:
    """Run the script or, if it is `-m`, the module that the first argument names."""
    import torch.distributed as dist
    from torch.optim.optimizer import register_optimizer_step_post_hook

    left = int(steps)

    def count(*_: object) -> None:
        nonlocal left
        left -= 1
        if left:
            return
        if dist.is_initialized():
            dist.barrier()
        print(f"Rehearsal: stopping the script after {steps} optimizer steps", flush=True)
        # An exception could be caught by the script, which would then train on.
        os._exit(0)

    register_optimizer_step_post_hook(count)
    if str(script) == "-m":
        sys.argv = list(arguments)
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        return
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.absolute().parent))
    runpy.run_path(str(script), run_name="__main__")
