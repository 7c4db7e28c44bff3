"""Looks a program's files over before they become a model: for secrets, and for broken weights."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..formats.events import redactor
from ..formats.files import sha256_of
from ..formats.model import METRICS, TRAINERS_SCORES, is_weights
from .finite import has_broken_weights

_TEXT = (".json", ".jsonl", ".yaml", ".yml", ".toml", ".txt", ".log", ".out", ".csv", ".md", ".cfg")
_LARGEST_TEXT_BYTES = 50_000_000
# A shorter secret may be a word of a vocabulary, where masking it would break the model.
_SHORTEST_IN_ANY_FILE = 12
_LIST_PACKAGES = """
import glob, os, sys
for folder in reversed(sys.path[1:]):
    print(*map(os.path.basename, glob.glob(glob.escape(folder) + "/*.dist-info")), sep="\\n")
"""


def vet(paths: list[str], secrets: Collection[str], scratch: Path) -> dict[str, Any]:
    """Return the files with `broken` weights, and each `masked` copy's path and checksum."""
    masked = {}
    for number, path in enumerate(map(Path, paths)):
        if secrets and path.suffix in _TEXT and path.stat().st_size <= _LARGEST_TEXT_BYTES:
            text = path.read_bytes().decode(errors="surrogateescape")
            if (clean := without_secrets(path.name, text, secrets)) != text:
                scratch.mkdir(exist_ok=True)
                (copy := scratch / f"{number}-{path.name}").write_bytes(
                    clean.encode(errors="surrogateescape")
                )
                masked[str(path)] = str(copy), sha256_of(copy)
    # NumPy's files are as often predictions or data, in which NaN is no fault.
    weights = (
        p for p in paths if is_weights(p) or "weight" in Path(p).name or "model" in Path(p).name
    )
    return {"masked": masked, "broken": [p for p in weights if has_broken_weights(Path(p))]}


def without_secrets(name: str, text: str, secrets: Collection[str]) -> str:
    if name in (METRICS, TRAINERS_SCORES):
        try:
            scores = json.loads(text.removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            return redactor(secrets)(text)
        clean = json.dumps(_masked(scores, secrets), indent=1)
        return text if clean == json.dumps(scores, indent=1) else clean
    long = [each for each in secrets if len(each) >= _SHORTEST_IN_ANY_FILE]
    forms = [form for each in long for form in (each, json.dumps(each)[1:-1])]
    return redactor(forms, _SHORTEST_IN_ANY_FILE)(text)


def packages_of(python: str) -> dict[str, str]:
    listed = subprocess.run([python, "-c", _LIST_PACKAGES], capture_output=True, text=True).stdout
    names = (line.removesuffix(".dist-info").partition("-") for line in listed.split())
    return dict(sorted({name: version for name, _, version in names}.items()))


def _masked(value: Any, secrets: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {_masked(key, secrets): _masked(each, secrets) for key, each in value.items()}
    if isinstance(value, list):
        return [_masked(each, secrets) for each in value]
    # A score may have a secret's digits among its own.
    is_text = isinstance(value, str) or str(value) in secrets
    return redactor(secrets)(str(value)) if is_text else value
