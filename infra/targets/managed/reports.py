"""Reads what a job's replicas publish, relays it, and judges a failure across all of them."""

from __future__ import annotations

from gpuflow.core.errors import GpuflowError, NodeLost
from gpuflow.core.progress import note
from gpuflow.core.store import Store
from gpuflow.infra.attempts.relay import Relay
from gpuflow.infra.attempts.verdict import NodeJournal, Weight, first_cause
from gpuflow.training.formats.events import Event
from gpuflow.training.formats.launch import JOURNALS, PageReader


class Reports:
    def __init__(self, exchange: Store, job_folder: str) -> None:
        self._exchange, self._folder = exchange, f"{job_folder}/{JOURNALS}"
        self._readers: dict[str, PageReader] = {}
        self._relay = Relay()
        self._halted: set[str] = set()
        # By the replica's name, since it last started.
        self._journals: dict[str, NodeJournal] = {}
        self.ready: dict[str, Event] = {}
        self.failures: dict[str, Event] = {}

    @property
    def has_begun(self) -> bool:
        return bool(self._readers)

    def catch_up(self) -> None:
        for journal in self._exchange.children(self._folder):
            name = journal.partition("@")[0]
            if journal not in self._readers:
                self._begin(name)
                self._readers[journal] = PageReader(self._exchange, f"{self._folder}/{journal}")
            while events := self._readers[journal].next_page():
                for event in events:
                    self._hear(name, event)

    def has_reached_limit(self) -> bool:
        return any(failure["cause"] == "limit" for failure in self.failures.values())

    def own_fault(self) -> GpuflowError | None:
        """What submitting the job again would not mend."""
        for name, failure in self.failures.items():
            if failure["cause"] == "lasting":
                return GpuflowError(f"{name}: {failure['text']}")
        cause = first_cause(self._journals)
        return cause.as_error() if cause and cause.weight is Weight.OWN_ERROR else None

    def passing_fault(self) -> NodeLost | None:
        cause = first_cause(self._journals)
        said = [f"{name}: {each['text']}" for name, each in self.failures.items() if each["text"]]
        if not cause and not self.failures:
            return None
        return NodeLost(next(iter(said), cause.message if cause else "A replica has vanished"))

    def _begin(self, name: str) -> None:
        if name in self._journals:
            note(f"The platform has restarted {name}")
        self._journals[name] = NodeJournal()
        self._halted.discard(name)
        self.failures.pop(name, None)

    def _hear(self, name: str, event: Event) -> None:
        match event["kind"]:
            case "ready":
                self.ready[name] = event
            case "failed":
                self.failures[name] = event
            case "halting":
                self._halted.add(name)
            case "started" if event["rank"] is None:
                # Its evaluation follows its training.
                self._journals[name] = NodeJournal()
                self._halted.discard(name)
        if name not in self._halted:
            self._journals[name].hear(event)
        self._relay.tell(name, self._journals[name], event)
