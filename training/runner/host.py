"""What a runner's target tells it about the node that it is on."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from pathlib import Path

from ..formats.launch import ARCHIVE, attempt_folder


@dataclass
class Host:
    # Its place in the launch's nodes.
    rank: int
    # Where the leader listens. The leader itself picks a free port if this is 0.
    leader: str
    port: int
    rendezvous_seconds: float
    folder: str
    shard_dir: str
    secrets: dict[str, str] = field(repr=False)
    # If not, the runner builds the environment and checks the GPUs, and fills in the rest.
    is_verified: bool = False
    python: str = sys.executable
    gpus: list[str] = field(default_factory=list)
    # All nodes' addresses.
    addresses: list[str] = field(default_factory=list)
    interface: str | None = None
    cores: int | None = None
    fabric: str | None = None
    # How far this node's clock is ahead of the controller's.
    clock_offset: float = 0
    # To store what a dead attempt has left: the ranks of the nodes that remain.
    salvaging: list[int] | None = None

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def attempt(self, number: int) -> Path:
        return Path(attempt_folder(self.folder, number))

    @property
    def runner(self) -> list[str]:
        """The command that starts this archive."""
        return [self.python, f"{self.folder}/{ARCHIVE}"]
