"""Signs in to OCI, for a target and for a bucket alike."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpuflow.core.cloud_settings import oci_config_file
from gpuflow.core.errors import GpuflowError
from gpuflow.core.home import gpuflow_home
from gpuflow.training.formats.files import digest_of, replacing


def sign_in(settings: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """Return the SDK's config and signer for a `profile`, a kind of `auth` and a `region`."""
    import oci

    if settings["auth"] == "instance_principal":
        signer = oci.auth.signers.InstancePrincipalsSecurityTokenSigner()
        return {"region": settings["region"] or signer.region}, signer
    config = oci.config.from_file(oci_config_file(), settings["profile"])
    config["region"] = settings["region"]
    if settings["auth"] == "api_key":
        return config, oci.signer.Signer.from_config(config)
    if "security_token_file" not in config:
        raise GpuflowError(
            f"The profile {settings['profile']} has no token. Run `oci session authenticate`."
        )
    token = Path(config["security_token_file"]).expanduser().read_text().strip()
    key = oci.signer.load_private_key_from_file(config["key_file"], config.get("pass_phrase"))
    return config, oci.auth.signers.SecurityTokenSigner(token, key)


def remember_sign_in(url: str, settings: Mapping[str, Any]) -> None:
    """Note a target's sign-in for a bucket, since a command such as `attach` has only its URL."""
    with replacing(_file(url)) as scratch:
        scratch.write_text(json.dumps(dict(settings)))


def remembered_sign_in(url: str) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if (file := _file(url)).exists() else {}


def _file(url: str) -> Path:
    bucket = url.removeprefix("oci://").partition("/")[0]
    return gpuflow_home() / "oci-buckets" / f"{digest_of(bucket)}.json"
