"""Renders the report as one HTML file that loads nothing and runs nothing."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any

from gpuflow.core.progress import tolerated
from gpuflow.core.report import changes, charts, words
from gpuflow.core.run.record import RunRecord
from gpuflow.core.run.run import Run
from gpuflow.core.run.scores import MATRIX_CLASSES, commonest_mistakes
from gpuflow.core.store import keys
from gpuflow.core.units import dollars, duration, per_second

_LISTED = 15


def store_report(run: Run) -> None:
    """Render and store the report. A failure is only logged, as the record holds the same facts."""
    with tolerated("The report could not be stored"):
        run.store.write(run.key(keys.REPORT), render(run.record).encode(errors="replace"))
        run.record.report = run.store.url(run.key(keys.REPORT))


def render(record: RunRecord) -> str:
    classes, confusion = [each.name for each in record.per_class], record.confusion or []
    is_large = len(classes) > MATRIX_CLASSES
    rows = changes.class_rows(record)
    seen = [row for row in rows if row.own.samples]
    fallen = sorted((row for row in rows if (row.change or 0) < 0), key=lambda row: row.change or 0)
    return filled(
        "report.html",
        title=record.run_id,
        run=record,
        cost=record.cost_so_far(),
        headline=words.headline(record),
        basis=words.basis(record.verdict) if record.verdict and record.verdict.champion else None,
        scores=[
            (words.metric_label(record, name), *row, record.base_metrics.get(name))
            for name, *row in words.score_rows(record)
        ],
        restarts=record.result().restarts,
        plots=[charts.plot(name, [curve]) for name, curve in record.history.all_curves().items()],
        time_line=charts.time_line(record.history),
        classes=classes,
        confusion_map=charts.confusion_map(confusion) if is_large and confusion else None,
        is_large=is_large,
        mistakes=commonest_mistakes(confusion, classes, _LISTED) if is_large else [],
        class_rows=rows,
        weakest=sorted(seen, key=lambda row: row.own.f1)[:_LISTED],
        fallen=fallen[:_LISTED],
        data_rows=changes.data_rows(record),
        changed_classes=changes.changed_classes(record),
        setting_rows=changes.setting_rows(record),
        scatter=charts.scatter(record.scatter) if record.scatter else None,
    )


def filled(template: str, **values: Any) -> str:
    return str(_templates().get_template(template).render(**values))


@cache
def _templates() -> Any:
    import jinja2

    folder = files(__package__) / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (folder / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "dollars": dollars, "clock": _clock}
    environment.filters["per_second"] = per_second
    return environment


def _clock(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"
