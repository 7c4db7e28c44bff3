"""Tells the user what a node's journal says."""

from __future__ import annotations

from gpuflow.core.progress import Advance, GpusSampled, Output, StepsTaken, announce, note
from gpuflow.core.units import count, size
from gpuflow.training.formats.events import Event

_GPU_REPORT_SECONDS = 60.0


class EventPrinter:
    def __init__(self) -> None:
        self._gpus_reported: dict[str, float] = {}
        self._with_ranks: set[str] = set()
        # Bytes of shards, done and in all.
        self._fetching: dict[str, tuple[int, int]] = {}
        self._has_fetched = False

    def print(self, node: str, event: Event) -> None:
        match event["kind"]:
            case "log" if event["rank"] is not None:
                announce(Output(f"{node} rank {event['rank']}", event["text"]))
            # Once its ranks run, torchrun adds only tracebacks of its own, which bury theirs.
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
            case "note":
                note(f"{node}: {event['text']}")
            case "progress":
                text = (
                    f"epoch {event['epoch']}/{event['epochs']}, step {event['step']:,}, "
                    f"loss {event['loss']:.4f}, {event['samples_per_second']:,.0f} samples/s"
                )
                announce(Advance(event["fraction"], text))
                announce(StepsTaken(event["step"], event["loss"], event["seconds"]))
            case "gpu":
                announce(GpusSampled(node, event["gpus"]))
                self._print_gpus(node, event)

    def _print_gpus(self, node: str, event: Event) -> None:
        if event["time"] - self._gpus_reported.get(node, 0) >= _GPU_REPORT_SECONDS:
            self._gpus_reported[node] = event["time"]
            uses = (
                f"{use:.0f}% busy, {used:,.0f} of {all_:,.0f} MiB"
                for use, used, all_ in event["gpus"]
            )
            announce(Output(node, f"GPUs: {'; '.join(uses)}"))
