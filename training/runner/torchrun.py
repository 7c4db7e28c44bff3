"""Starts torchrun: on the other nodes, as soon as the first node's is listening."""

from __future__ import annotations

import os

from torch.distributed import run

from .rendezvous import wait_for_master


def main(arguments: list[str]) -> None:
    if os.environ["GPUFLOW_NODE_RANK"] != "0":
        wait_for_master()
    run.main(arguments)
