"""Turns the nodes' events into progress for the terminal, Prefect and the run's log."""

from __future__ import annotations

from collections import Counter
from typing import Any

from gpuflow.core import clock
from gpuflow.core.progress import (
    Advance,
    GpusSampled,
    MetricsLogged,
    NotFiniteLogged,
    Output,
    StepsTaken,
    TrainingBegan,
    announce,
    note,
)
from gpuflow.core.run.cluster import Attempt
from gpuflow.core.run.history import importance
from gpuflow.core.store import Store
from gpuflow.core.units import count, per_second, size
from gpuflow.infra.targets.reports import AttemptReports
from gpuflow.training.formats.events import Event

_GPU_REPORT_SECONDS = 60.0
_SHOWN_CURVES = 3


class EventPrinter:
    def __init__(self) -> None:
        self._gpus_reported: dict[str, float] = {}
        self._with_ranks: set[str] = set()
        # Bytes of shards, done and in all.
        self._fetching: dict[str, tuple[int, int]] = {}
        self._has_fetched = False
        # For each curve, the node that has logged it first, and its last value.
        self._curve_nodes: dict[str, str] = {}
        self._latest: dict[str, float] = {}

    def print(self, node: str, event: Event, is_new: bool = True) -> None:
        if not is_new and event["kind"] != "started":
            return
        match event["kind"]:
            case "log" if event["rank"] is not None:
                announce(Output(f"{node} rank {event['rank']}", event["text"]))
            # Once its ranks run, a launcher adds only tracebacks of its own, which bury theirs.
            case "log" if node not in self._with_ranks:
                announce(Output(node, event["text"]))
            case "started":
                (self._with_ranks.discard if event["rank"] is None else self._with_ranks.add)(node)
            case "fetching" if not self._has_fetched:
                self._fetching[node] = event["done"], event["total"]
                done, total = map(sum, zip(*self._fetching.values(), strict=True))
                announce(Advance(done / total, f"{size(done)} of {size(total)} sent"))
            case "fetched":
                self._has_fetched = True
                for name, own in event["nodes"].items():
                    copied = f"{own['copied']} copied ({size(own['bytes'])})"
                    copied = copied if own["copied"] else "none copied"
                    note(f"{name}: {count(own['shards'], 'shard')}, {copied}")
            case "stored":
                note(f"Stored {event['what']} ({size(event['bytes'])})")
            case "restarted":
                note(f"The platform has restarted {node}")
            case "preempted":
                note(f"The cloud is about to take {node}, so the last save is stored now")
            case "evicted":
                note(f"The scheduler is stopping {node}, so a last checkpoint is stored")
            case "note":
                note(f"{node}: {event['text']}")
            case "progress":
                speed = per_second(event["samples_per_second"])
                text = (
                    f"epoch {event['epoch']}/{event['epochs']}, step {event['step']:,}, "
                    f"loss {event['loss']:.4f}, {speed} samples/s"
                )
                announce(Advance(event["fraction"], text))
                announce(StepsTaken(event["step"], event["loss"], event["seconds"]))
            case "curves":
                self._print_curves(node, event["curves"])
            case "not_finite":
                announce(NotFiniteLogged(event["names"]))
            case "training":
                announce(TrainingBegan())
            case "gpu":
                announce(GpusSampled(node, event["gpus"], event["time"]))
                self._print_gpus(node, event)

    def _print_curves(self, node: str, curves: dict[str, list[list[Any]]]) -> None:
        own = {
            name: [(step, value) for step, value in points]
            for name, points in curves.items()
            if self._curve_nodes.setdefault(name, node) == node
        }
        if own:
            announce(MetricsLogged(own))
            self._latest |= {name: points[-1][1] for name, points in own.items()}
            shown = sorted(self._latest, key=importance)[:_SHOWN_CURVES]
            values = ", ".join(f"{name} {self._latest[name]:.4g}" for name in shown)
            announce(Advance(None, f"step {max(p[-1][0] for p in own.values()):,}, {values}"))

    def _print_gpus(self, node: str, event: Event) -> None:
        if event["time"] - self._gpus_reported.get(node, 0) >= _GPU_REPORT_SECONDS:
            self._gpus_reported[node] = event["time"]
            uses = (
                f"{use:.0f}% busy, {used:,.0f} of {all_:,.0f} MiB"
                for use, used, all_ in event["gpus"]
            )
            announce(Output(node, f"GPUs: {'; '.join(uses)}"))


class StoredEvents:
    """Reads the events that a detached run's machines have stored, and that its log lacks."""

    def __init__(self, store: Store, run_id: str, attempt: Attempt) -> None:
        self._reports = AttemptReports(store, run_id, attempt.number, attempt.addresses)
        self._logged, self._printer, self._heard = attempt.logged, EventPrinter(), Counter[str]()

    def print_new(self) -> bool:
        """Print the events that are new. Return whether more may come."""
        self._reports.read_on()
        for node, event in self._reports.take_events():
            self._heard[node] += 1
            self._printer.print(node, event, self._heard[node] > self._logged.get(node, 0))
            if event["kind"] == "failed":
                note(event["text"])
        beats = self._reports.heartbeats.values()
        return any(not beat.has_ended and beat.is_recent(clock.now()) for beat in beats)
