"""Prints runs for a person to read."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich.table import Table

from gpuflow.cli.terminal import console, printable
from gpuflow.core.report.words import in_full, metric_label
from gpuflow.core.result import NodeSummary, RunResult
from gpuflow.core.run.scores import MATRIX_CLASSES, commonest_mistakes
from gpuflow.core.units import dollars, duration, per_second

_LISTED = 10


def print_result(result: RunResult, status: str | None = None) -> None:
    out = console(sys.stdout)
    rates = {"samples": result.samples_per_second, "tokens": result.tokens_per_second}
    facts = {
        "run": result.run_id + (" (a rehearsal)" if result.rehearsal else ""),
        "status": status or result.status,
        "zone": result.zone and f"{result.target} {result.zone}",
        "job id": result.job_id,
        **result.links,
        "nodes": ", ".join(map(_describe, result.nodes)),
        "warm": result.warm_until
        and f"{result.cluster}, until {result.warm_until.astimezone():%H:%M}",
        "device": result.device and f"{result.device}, over {result.backend}",
        "stages": ", ".join(f"{name} {duration(time)}" for name, time in result.stages.items()),
        "speed": ", ".join(f"{per_second(rate)} {unit}/s" for unit, rate in rates.items() if rate),
        "cost": result.cost != 0
        and (f"about {dollars(result.cost)}" if result.cost else "unknown"),
        "training": result.training_share and f"{result.training_share:.0%} of the nodes' time",
        "restarts": result.restarts,
        "best epoch": result.best_epoch,
        "model": result.model,
        "report": result.report,
        **{metric_label(result, name): f"{value:.4f}" for name, value in result.metrics.items()},
    }
    width = max(map(len, facts))
    for name, value in facts.items():
        if value:
            out.print(printable(f"{name:{width}}  {value}"), soft_wrap=True)
    for scores in _score_tables(result):
        out.print()
        out.print(scores)
    if result.verdict or result.same_as:
        out.print(f"\n{printable(in_full(result))}", soft_wrap=True)


def print_runs(rows: Iterable[tuple[RunResult, str]]) -> None:
    cells = (
        (
            result.run_id,
            status + (" (rehearsal)" if result.rehearsal else ""),
            f"{result.started_at.astimezone():%Y-%m-%d %H:%M}",
            result.target,
            next((f"{name} {value:.4f}" for name, value in result.metrics.items()), ""),
        )
        for result, status in rows
    )
    console(sys.stdout).print(table(["run", "status", "started", "target", "score"], cells, 5))


def table(header: Sequence[str], rows: Iterable[Iterable[object]], text_columns: int = 1) -> Table:
    result = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        # Folded, not cut short: ids and names are copied from here.
        justify = "left" if index < text_columns else "right"
        result.add_column(printable(name), justify=justify, overflow="fold", no_wrap=not index)  # type: ignore[arg-type]
    for row in rows:
        result.add_row(*(f"{c:.4f}" if isinstance(c, float) else printable(str(c)) for c in row))
    return result


def _describe(node: NodeSummary) -> str:
    details = dict.fromkeys(filter(None, (node.address, node.public_address, node.cloud_id)))
    return f"{node.name} ({', '.join(details)})" if details else node.name


def _score_tables(result: RunResult) -> list[Table]:
    if not result.per_class:
        return []
    classes, per_class = [each.name for each in result.per_class], result.per_class
    counts = result.confusion or []
    if len(classes) <= MATRIX_CLASSES:
        rows = ([name, *row] for name, row in zip(classes, counts, strict=True))
        title, confusion = "class", table(["true \\ predicted", *classes], rows)
    else:
        per_class = sorted(per_class, key=lambda each: each.f1)[:_LISTED]
        mistakes = commonest_mistakes(counts, classes, _LISTED)
        title, confusion = "weakest classes", table(["true", "taken for", "samples"], mistakes, 2)
    scores = (each.model_dump().values() for each in per_class)
    return [table([title, "precision", "recall", "f1", "samples"], scores), confusion]
