"""Brings a node the weights of an hf: model, and keeps them for its later runs."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from ..formats.files import is_out_of_space, partial_path
from ..formats.hub import fetch_model, is_passing
from ..formats.launch import Launch
from ..formats.model import BASE, ModelDescription
from ..formats.spec import CHAMPION, HF
from ..formats.storage import Storage
from .diagnosis import Failure
from .environment import last_line_of
from .inputs import unpack_code
from .machine import NodeInfo

_CACHE_VARIABLES = "HF_HOME", "HF_HUB_CACHE"


def fetch_base_models(
    store: Storage, launch: Launch, host: NodeInfo, env: dict[str, str], note: Callable[[str], None]
) -> dict[str, str]:
    """Fetch the model and the base of the champion's adapter. Return the spec's fields for them."""
    if not launch.trainer or not launch.trainer["architecture"]["name"].startswith(HF):
        return {}
    cache = Path(host.tool_cache or host.folder, "models")
    # Where users have their own cache, it may hold the model already.
    has_own_cache = launch.shares_hub_cache or any(name in env for name in _CACHE_VARIABLES)

    def from_hub(name: str) -> str:
        request = json.dumps({"name": name, "cache": None if has_own_cache else str(cache)})
        problem = f"{name} could not be fetched"
        found = json.loads(last_line_of([*host.runner, "fetch"], problem, env, input=request))
        if "problem" in found:
            remedy = "A node that cannot reach the Hub can be sent a folder, as hf:./folder."
            remedy = "Free some space." if is_out_of_space(found["problem"]) else remedy
            raise Failure(f"{problem}: {found['problem']}\n{remedy}", found["cause"])
        return str(found["folder"])

    folders = {}
    if launch.purpose in ("train", "warm-up"):
        key, name = launch.keys.pretrained, launch.trainer["architecture"]["name"]
        folders["pretrained"] = _from_store(store, key, cache) if key else from_hub(name)
    if name := _champions_base(launch, host.path(CHAMPION)):
        try:
            folders["champions_base"] = from_hub(name)
        except Failure as failure:
            if failure.cause == "transient":
                raise
            note(f"The champion's base: {failure}")
    return folders


def fetch_from_hub(name: str, cache: str | None) -> dict[str, str]:
    """Download a model, in the job's own Python. Return its `folder`, or a `problem`."""
    try:
        folder = fetch_model(name, cache_dir=cache)
    except Exception as error:
        passes = is_passing(error) and not is_out_of_space(str(error))
        return {"problem": str(error), "cause": "transient" if passes else "permanent"}
    if cache:
        # The cache drops first what has gone unused for longest.
        folder.parents[1].touch()
    return {"folder": str(folder)}


def _champions_base(launch: Launch, folder: Path) -> str | None:
    if not launch.keys.champion or (folder / BASE).is_dir():
        return None
    architecture = ModelDescription.load(folder).architecture or {}
    return architecture["name"] if architecture.get("lora") else None


def _from_store(store: Storage, key: str, cache: Path) -> str:
    if not (folder := cache / key.rpartition("/")[2]).exists():
        cache.mkdir(parents=True, exist_ok=True)
        archive, scratch = partial_path(folder), partial_path(folder)
        try:
            store.download(key, archive)
            unpack_code(str(archive), str(scratch))
            try:
                scratch.rename(folder)
            except OSError:
                # Another node on this machine may have been first.
                if not folder.exists():
                    raise
        finally:
            archive.unlink(missing_ok=True)
            shutil.rmtree(scratch, ignore_errors=True)
    folder.touch()
    return str(folder)
