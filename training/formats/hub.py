"""Fetches the files of a transformers model from the Hugging Face Hub."""

from __future__ import annotations

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .spec import HF

# The configuration, the tokenizer and the chat template. Each is at the top of its repository.
SMALL_FILES = "*.json", "*.jinja", "*.model", "vocab.txt", "merges.txt", "*.tiktoken"
# Many repositories hold the same weights in several forms, of which the first one found is taken.
WEIGHT_FILES = "model*.safetensors", "pytorch_model*.bin"


def hub_name(name: str) -> tuple[str, str | None]:
    """Split hf:ORG/NAME@REVISION into the repository and the revision."""
    repository, _, revision = name.removeprefix(HF).partition("@")
    return repository, revision or None


def fetch_small_files(name: str, **options: Any) -> Path:
    """Return the model's folder in the Hub's cache. The folder's name is its commit."""
    return _fetch(name, SMALL_FILES, options)


def fetch_model(name: str, **options: Any) -> Path:
    """Return the model's folder in the Hub's cache, with the weights."""
    for pattern in WEIGHT_FILES:
        if any((folder := _fetch(name, (*SMALL_FILES, pattern), options)).glob(pattern)):
            return folder
    raise FileNotFoundError(f"{name} has no weights that transformers loads")


def weights_among(names: list[str]) -> list[str]:
    found = ([name for name in names if fnmatchcase(name, pattern)] for pattern in WEIGHT_FILES)
    return next(filter(None, found), [])


def is_passing(error: BaseException) -> bool:
    """Return whether a request to the Hub has failed in a way that another may not."""
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    cause = error.__cause__ or error
    if isinstance(cause, OfflineModeIsEnabled) or type(error) is FileNotFoundError:
        return False
    answer = next((e.response for e in (error, cause) if isinstance(e, HfHubHTTPError)), None)
    return answer is None or answer.status_code == 429 or answer.status_code >= 500


def _fetch(name: str, patterns: tuple[str, ...], options: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    repository, revision = hub_name(name)
    wanted: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": ["*/*"]}
    return Path(snapshot_download(repository, revision=revision, **wanted, **options))
