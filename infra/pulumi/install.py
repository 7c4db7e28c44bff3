"""Finds or installs the Pulumi CLI and its provider plugins."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import distribution

from filelock import FileLock

from gpuflow.core.errors import BadInput
from gpuflow.core.home import gpuflow_home
from gpuflow.core.progress import note

_DOWNLOAD_SECONDS = 3600
_OLDEST = "3.125.0"


def pulumi_root() -> str | None:
    """Return the folder of our own Pulumi, installing it, or None if the PATH's will do."""
    from pulumi.automation import InvalidVersionError, PulumiCommand
    from semver import VersionInfo

    root, oldest = gpuflow_home() / "cache" / "pulumi", VersionInfo.parse(_OLDEST)
    unusable = OSError, subprocess.CalledProcessError, InvalidVersionError
    for place in (None, str(root)):
        with suppress(*unusable):
            PulumiCommand(root=place, version=oldest)
            return place
    note(f"Installing the Pulumi CLI in {root}")
    root.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(root.with_suffix(".lock")):
            PulumiCommand.install(root=str(root))
    except unusable as error:
        raise BadInput(
            f"The Pulumi CLI could not be installed from get.pulumi.com ({error}). "
            f"Put Pulumi {_OLDEST} or newer on the PATH."
        ) from None
    return str(root)


def providers_of(types: Iterable[str]) -> list[str]:
    """Return the providers that a program needs, given the types of its resources."""
    return sorted({each.rpartition(":")[2] for each in types if each.startswith("pulumi:")})


def install_providers(names: Iterable[str]) -> None:
    """Install Pulumi's providers now, so that the download does not count against a timeout."""
    for name in names:
        root = pulumi_root()
        # Pulumi prefers one on the PATH to its own.
        if shutil.which(f"pulumi-resource-{name}"):
            continue
        about = distribution(f"pulumi_{name}").locate_file(f"pulumi_{name}/pulumi-plugin.json")
        plugin = ["resource", name, json.loads(about.read_text())["version"]]
        # It does nothing if the plugin is there.
        argv = [f"{root}/bin/pulumi" if root else "pulumi", "plugin", "install", *plugin]
        variables = os.environ | {"PULUMI_SKIP_UPDATE_CHECK": "true"}
        try:
            subprocess.run(
                argv, env=variables, capture_output=True, check=True, timeout=_DOWNLOAD_SECONDS
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            said = (error.stderr or b"it took an hour").decode(errors="replace").strip()[-400:]
            raise BadInput(
                f"Pulumi's {name} provider could not be downloaded: {said}\nAllow github.com or "
                f"get.pulumi.com, or run `pulumi plugin install {' '.join(plugin)} --file FILE`."
            ) from None
