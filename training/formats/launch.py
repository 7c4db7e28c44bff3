"""Defines the launch document, which holds all that the runners of one attempt are told."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from . import upgrades
from .files import dump_versioned, load_versioned
from .grant import Scope
from .inputs import PinnedInput
from .shards import even_bounds

# Format 1 was read only by the replicas that it was written for.
FORMAT = 2
# In the attempt's folder in the store.
LAUNCH = "launch.json"
ARCHIVE = "runner.pyz"
# In a node's folder: the program's variables, for a shell to read.
VARIABLES = "variables.sh"
# In a node's attempt folder: the seconds for which the machine is not to end itself.
STAY = "stay"
# In the first node's attempt folder, this file asks training to pause, so that nodes can join.
PAUSE_REQUEST = "pause"
# For a run with no limits.
LONGEST_OUTAGE_SECONDS = 24 * 3600

# A prefetch gets a node its data. A warm-up does all else too that comes before training.
Purpose = Literal["prefetch", "warm-up", "check", "train", "score"]


@dataclass(frozen=True)
class StoreKeys:
    """The keys in the store that an attempt's runners may use."""

    attempt: str
    checkpoints: str
    model: str
    shards: str
    dataset: str
    code: str | None
    requirements: str | None
    pretrained: str | None
    champion: str | None
    # The controller's own uv, for runners that build their environment.
    uv: str | None = None
    # The folder of the inputs' listings.
    inputs: str | None = None

    @property
    def current(self) -> str:
        """Return the key that names the attempt which may write. Any other attempt must stop."""
        return f"{self.attempt.rpartition('/')[0]}/current"

    @property
    def scope(self) -> Scope:
        """Return what all of a run's runners may read and write. They cannot change a launch."""
        folders = [f"{each}/" for each in (self.shards, self.champion, self.inputs) if each]
        files = self.current, self.dataset, self.code, self.requirements, self.pretrained, self.uv
        writable = _reports(self.attempt), self.checkpoints, self.model
        return Scope([*folders, *filter(None, files)], [f"{each}/" for each in writable])


@dataclass(frozen=True)
class NodeShare:
    """A node's part of the work."""

    name: str
    gpus: int
    shards: list[str]
    shard_bytes: int
    # For the user's own code: which files to unpack from those shards.
    parts: list[dict[str, Any]] | None
    # With data.on_nodes: where its data already lies.
    data_dir: str | None
    # Of an input that is shared out, it takes the part with this number, out of so many.
    part: int = 0
    part_count: int = 1

    @property
    def processes(self) -> int:
        return self.gpus or 1

    def part_of(self, items: int) -> range:
        bounds = even_bounds(items, self.part_count)
        return range(bounds[self.part], bounds[self.part + 1])


@dataclass(frozen=True)
class UserProgram:
    # A script's path in the code, or else a shell line or a list of words.
    script: str | None
    command: list[str] | str | None
    args: list[str]
    # The patterns of what is no part of a save, in place of the usual ones.
    scratch: list[str] | None = None
    # In place of a script: a module for `python -m`.
    module: str | None = None
    # The name of the signal with which it wants to be told to save.
    stop_signal: str | None = None
    # By a metric's name, the pattern that finds it in what the program prints.
    metrics: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    run_id: str
    number: int
    purpose: Purpose
    keys: StoreKeys
    nodes: list[NodeShare]
    device: str
    backend: str
    env: dict[str, str]
    # What trains: the built-in trainer, with the part of its spec that all nodes share, or else
    # the user's program.
    trainer: dict[str, Any] | None
    program: UserProgram | None
    evaluation: UserProgram | None
    # What must be importable on a node.
    modules: list[str]
    # The model folder's description, ready to be written.
    description: str
    # In a rehearsal, the user's program is stopped after so many steps or seconds.
    rehearsal: tuple[int, float] | None
    stall_seconds: float
    # When to save and stop, and when to stop regardless, in seconds since 1970.
    save_at: float
    stop_at: float
    # Runners show this to the leader, so that no stranger joins them.
    token: str
    # How much longer machines that end themselves stay after a failure.
    keep_seconds: float = 0
    # These are for the user's program. They follow its `args` once a save has been restored.
    resume_args: list[str] = field(default_factory=list)
    # Whether it is shown the champion, and that one's run if the evaluation is to score it too.
    starts_from_champion: bool = False
    evaluated_champion: str | None = None
    # Whether the runners install the requirements themselves, as in a scheduler's job.
    builds_environment: bool = False
    # Whether the nodes are the user's own machine, and so use the user's cache of the Hub.
    shares_hub_cache: bool = False
    inputs: list[PinnedInput] = field(default_factory=list)
    # The job's environment.setup.
    setup: str | None = None
    # The job's train.compile, for the check of all ranks.
    compiles: bool = False

    def waits_until(self, now: float) -> float:
        """Return when to give up on a store outage that begins now."""
        return self.stop_at if self.stop_at < math.inf else now + LONGEST_OUTAGE_SECONDS

    def ranks(self, node: int) -> range:
        first = sum(each.processes for each in self.nodes[:node])
        return range(first, first + self.nodes[node].processes)

    @property
    def world_size(self) -> int:
        return sum(each.processes for each in self.nodes)

    def dump(self) -> bytes:
        return dump_versioned(asdict(self), FORMAT)

    @classmethod
    def load(cls, data: bytes) -> Launch:
        fields = upgrades.launch(load_versioned(data, FORMAT, LAUNCH))
        fields["keys"] = StoreKeys(**fields["keys"])
        fields["nodes"] = [NodeShare(**each) for each in fields["nodes"]]
        fields["inputs"] = [PinnedInput(**each) for each in fields.get("inputs", ())]
        for name in ("program", "evaluation"):
            fields[name] = fields[name] and UserProgram(**fields[name])
        return cls(**fields)


def attempt_folder(node_folder: str, number: int) -> str:
    return f"{node_folder}/attempt-{number}"


def report_key(attempt: str, name: str) -> str:
    """Return the key under which a node reports on that attempt."""
    return f"{_reports(attempt)}/{attempt.rpartition('/')[2]}/{name}"


def compiled_key(attempt: str) -> str:
    """Return the key, the same for all attempts, of what the first node has compiled."""
    return f"{_reports(attempt)}/compiled/cache.tar.gz"


def _reports(attempt: str) -> str:
    return f"{attempt.rpartition('/')[0]}/nodes"
