"""Lists what has changed since the champion, as the report's rows."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpuflow.core.job.grid import spelled
from gpuflow.core.registry.checks import FEW_OF_A_CLASS, lost_classes
from gpuflow.core.result import ClassScores
from gpuflow.core.run.record import DataSummary, RunRecord
from gpuflow.core.units import listed, size

_SPLITS = {"train": "Trained on", "validation": "Validated on", "test": "Held out"}
_LONGEST_VALUE = 200


class ClassRow(NamedTuple):
    own: ClassScores
    champions: ClassScores | None
    trained_on: int | None

    @property
    def change(self) -> float | None:
        is_known = self.champions and self.champions.samples and self.own.samples
        return self.own.f1 - self.champions.f1 if self.champions and is_known else None

    @property
    def is_doubtful(self) -> bool:
        return self.own.samples < FEW_OF_A_CLASS


def class_rows(record: RunRecord) -> list[ClassRow]:
    champions = {each.name: each for each in record.baseline.per_class} if record.baseline else {}
    if before := record.baseline and record.baseline.data:
        champions = {name: champions[name] for name in before.classes if name in champions}
    counts = record.data.classes if record.data else {}
    return [
        ClassRow(each, champions.get(each.name), counts.get(each.name)) for each in record.per_class
    ]


def data_rows(record: RunRecord) -> list[tuple[str, str, str]]:
    """Return each fact about the data, with this run's value and the champion's."""
    own, before = _facts(record.data), _facts(record.baseline.data if record.baseline else None)
    return [(name, own.get(name, "–"), before.get(name, "–")) for name in own | before]  # noqa: RUF001


def changed_classes(record: RunRecord) -> dict[str, str]:
    own, before = record.data, record.baseline.data if record.baseline else None
    if not (own and before and own.classes and before.classes):
        return {}
    changes = {"lost": lost_classes(own, before), "added": lost_classes(before, own)}
    return {change: listed(names) for change, names in changes.items() if names}


def setting_rows(record: RunRecord) -> list[tuple[str, str, str]]:
    settings = record.baseline.settings if record.baseline else {}
    return [
        (name, _shown(now), _shown(before))
        for name, (before, now) in settings.items()
        if name != "data_version"
    ]


def _facts(data: DataSummary | None) -> dict[str, str]:
    if data is None:
        return {}
    facts = {"Source": data.source}
    if "test" not in data.samples and not data.classes:
        facts["Files"] = f"{data.samples.get('train', 0):,}"
        return facts | ({} if data.bytes is None else {"Size": size(data.bytes)})
    facts |= {name: f"{data.samples[at]:,}" for at, name in _SPLITS.items() if at in data.samples}
    return facts | ({"Classes": f"{len(data.learnt):,}"} if data.classes else {})


def _shown(value: Any) -> str:
    text = "not set" if value is None else spelled(value)
    return text[:_LONGEST_VALUE] + ("..." if len(text) > _LONGEST_VALUE else "")
