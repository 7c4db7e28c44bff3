"""Reads, checks and tokenises rows of text. Anything unclear is an error that names its line."""

from __future__ import annotations

from collections.abc import Iterable

from gpuflow.data.tables import tables_among

_JSON_LINES = ".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz"
_JSON = ".json", ".json.gz"
# The `datasets` library writes these beside its rows.
_ABOUT_DATA = "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"


def is_json_lines(path: str) -> bool:
    return path.lower().endswith(_JSON_LINES)


def is_json(path: str) -> bool:
    return is_json_lines(path) or path.lower().endswith(_JSON)


def row_files_among(paths: Iterable[str], named_alone: bool) -> list[str]:
    rows = [path for path in paths if path.rpartition("/")[2] not in _ABOUT_DATA]
    return sorted([*filter(is_json, rows), *tables_among(rows, named_alone)])
