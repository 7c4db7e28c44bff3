"""Finds the passphrase that encrypts Pulumi's state, and from which a run's SSH keys come."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

from filelock import FileLock

from gpuflow.core.errors import BadInput
from gpuflow.core.home import gpuflow_home
from gpuflow.training.formats.files import replacing


def passphrase() -> str:
    """Return the passphrase in Pulumi's variables, or else a random one kept outside the store."""
    if given := os.environ.get("PULUMI_CONFIG_PASSPHRASE"):
        return given
    if named := os.environ.get("PULUMI_CONFIG_PASSPHRASE_FILE"):
        return _read(Path(named))
    file = gpuflow_home() / "passphrase"
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            with replacing(file) as scratch:
                scratch.touch(0o600)
                scratch.write_text(secrets.token_urlsafe(32))
    return _read(file)


def _read(file: Path) -> str:
    try:
        text = file.read_text().strip()
    except OSError as error:
        raise BadInput(f"The passphrase in {file} cannot be read: {error.strerror}") from None
    if not text:
        raise BadInput(f"The passphrase in {file} is empty")
    return text
