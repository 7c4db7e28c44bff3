"""Looks up a timm model's published weights and the input that it expects."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gpuflow.core.errors import BadInput, describe, is_disk_full
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.training import Model
from gpuflow.core.torch_environment import make_importable
from gpuflow.training.formats.spec import TIMM


def timm_config(model: Model) -> Any:
    make_importable()
    import timm

    name = model.name.removeprefix(TIMM)
    if not timm.is_model(name):
        hint = suggestion(name.partition(".")[0], timm.list_models())
        raise BadInput(f"model.name: timm has no model {name}.{hint}")
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        known = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise BadInput(f"model.name: timm has no weights {name}. That model has {known}.") from None


def download_from_hub(config: Any) -> Path:
    """Download weights into Hugging Face's cache, following HF_TOKEN, HF_ENDPOINT and the like."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    repository, _, revision = config.hf_hub_id.partition("@")
    fetch = partial(hf_hub_download, repository, revision=revision or None)
    try:
        # A few publishers have only the older format.
        with suppress(EntryNotFoundError):
            return Path(fetch(config.hf_hub_filename or "model.safetensors")).resolve()
        return Path(fetch("pytorch_model.bin")).resolve()
    except Exception as error:
        if is_disk_full(error):
            raise
        raise BadInput(
            f"model.pretrained: {repository} cannot be fetched from Hugging Face "
            f"({describe(error)}). Check the network, or give the path of your own copy."
        ) from None
