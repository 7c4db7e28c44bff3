"""Derives a run's SSH keys from the passphrase and the run's salt, so that none is stored."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import asyncssh
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey


@dataclass(frozen=True)
class SshKeys:
    login: asyncssh.SSHKey
    host: asyncssh.SSHKey

    @property
    def login_public(self) -> str:
        return self.login.export_public_key().decode().strip()

    @property
    def host_private(self) -> str:
        return self.host.export_private_key().decode()


@lru_cache(maxsize=16)
def derive_keys(passphrase: str, salt: str) -> SshKeys:
    seeds = hashlib.scrypt(
        passphrase.encode(), salt=salt.encode(), n=1 << 15, r=8, p=1, maxmem=1 << 26, dklen=64
    )
    return SshKeys(_key(seeds[:32]), _key(seeds[32:]))


def _key(seed: bytes) -> asyncssh.SSHKey:
    pem = Ed25519PrivateKey.from_private_bytes(seed).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return asyncssh.import_private_key(pem)
