"""Brings what earlier releases have stored up to date, as it is loaded.

Each function takes a parsed document of any known format, and returns it in today's. The store is
not rewritten. A field that was only added needs no function where its class has a default for it.
"""

from __future__ import annotations

from typing import Any

Document = dict[str, Any]


def checkpoint_manifest(document: Document) -> Document:
    """Upgrade a manifest. Format 1 reuses no files, and either format may lack the other keys."""
    files = document.get("files")
    unknown_times = [None] * len(files) if isinstance(files, list) else []
    return {"reused": {}, "spared": [], "times": unknown_times} | document


def dataset_manifest(document: Document) -> Document:
    """Upgrade a manifest of format 1 that was written with no validation part."""
    return {"validation": []} | document


def launch(document: Document) -> Document:
    """Upgrade a launch of format 2 that has arguments for pip, which no runner uses any more."""
    return {key: value for key, value in document.items() if key != "pip_arguments"}


def data_summary(model_description: Document) -> Document | None:
    """Make up the summary that a run record of format 1 may lack, from its model's description."""
    if not (classes := model_description.get("classes")):
        return None
    source = model_description["job"]["data"]["source"] or ""
    return {"source": source, "samples": {}, "classes": dict.fromkeys(classes)}


def task_of(job: Document) -> str:
    """Return a stored job's train.task. A model of format 1 may be from before that field."""
    return str(job.get("train", {}).get("task", "classification"))
