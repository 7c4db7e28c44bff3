"""A run's SSH keys. They are stored nowhere: the passphrase and the run's salt give them again."""

from __future__ import annotations

import hashlib
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

import asyncssh
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from filelock import FileLock

from gpuflow.core.errors import BadInput
from gpuflow.core.home import gpuflow_home
from gpuflow.training.formats.files import replacing


@dataclass(frozen=True)
class SshKeys:
    login: asyncssh.SSHKey
    host: asyncssh.SSHKey

    @classmethod
    def derive(cls, passphrase: str, salt: str) -> SshKeys:
        seeds = hashlib.scrypt(
            passphrase.encode(), salt=salt.encode(), n=1 << 15, r=8, p=1, maxmem=1 << 26, dklen=64
        )
        return cls(_key(seeds[:32]), _key(seeds[32:]))

    @property
    def login_public(self) -> str:
        return self.login.export_public_key().decode().strip()

    @property
    def host_private(self) -> str:
        return self.host.export_private_key().decode()


def passphrase() -> str:
    """Pulumi's own variables, else one that is drawn once and kept outside the store."""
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


def _key(seed: bytes) -> asyncssh.SSHKey:
    pem = Ed25519PrivateKey.from_private_bytes(seed).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return asyncssh.import_private_key(pem)
