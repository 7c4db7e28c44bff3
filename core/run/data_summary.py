"""Summarises what a run has trained on, in a few numbers."""

from __future__ import annotations

import json
from collections.abc import Sequence

from gpuflow.core.run.record import DataSummary, RunRecord
from gpuflow.core.store import Store, keys
from gpuflow.training.formats import upgrades
from gpuflow.training.formats.shards import SPLITS, Dataset


def summary_of(
    dataset: Dataset, class_counts: list[int] | None = None, sizes: dict[str, int] | None = None
) -> DataSummary:
    """Summarise a dataset. Of one that the nodes have sharded, only the trainer has the `sizes`."""
    sizes = sizes or {split: dataset.samples(split) for split in SPLITS}
    counts: Sequence[int | None] = class_counts or [None for _ in dataset.classes]
    return DataSummary(
        source=dataset.source,
        samples={split: samples for split, samples in sizes.items() if samples},
        bytes=dataset.features.get("bytes"),
        classes=dict(zip(dataset.classes, counts, strict=True)),
    )


def stored_summary(store: Store, run_id: str, record: RunRecord | None) -> DataSummary | None:
    """Return the summary of a run's data, even if its record is gone or has none."""
    if record and record.data:
        return record.data
    if manifest := store.read(keys.of_run(run_id, keys.DATASET)):
        return summary_of(Dataset.load(manifest))
    # Retention has removed that, but a model keeps its classes.
    description = json.loads(store.read(keys.model_description(run_id)) or "{}")
    summary = upgrades.data_summary(description)
    return DataSummary(**summary) if summary else None
