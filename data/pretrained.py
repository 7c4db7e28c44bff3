"""Checks a published model's name, and stores pretrained weights before anything is rented."""

from __future__ import annotations

import re
import shutil
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from http.client import HTTPException
from importlib.metadata import distribution
from pathlib import Path
from typing import IO, Any

from gpuflow.core.errors import BadInput, is_disk_full
from gpuflow.core.job.data import Image
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.schema import Job
from gpuflow.core.job.training import OWN_MODELS, Model, is_weights_name
from gpuflow.core.progress import note
from gpuflow.core.store import Store, keys
from gpuflow.core.torch_environment import make_importable
from gpuflow.data.hf_folders import store_folder
from gpuflow.data.source import Source
from gpuflow.data.timm_models import download_from_hub, timm_config
from gpuflow.training.formats.files import FormatError, digest_of, sha256_of
from gpuflow.training.formats.tensorfile import read_header

_TIMEOUT_SECONDS = 60
_REGISTERED = re.compile(r"^@register_model\(\).*?^def (\w+)", re.DOTALL | re.MULTILINE)


def check_model_name(model: Model) -> None:
    if model.is_timm:
        timm_config(model)
    if not model.is_torchvision:
        return
    make_importable()
    if model.name in _defined_classifiers():
        return
    import torchvision

    known = torchvision.models.list_models(torchvision.models)
    if model.name not in known:
        hint = f" Did you mean hf:{model.name}?" if "/" in model.name else ""
        raise BadInput(
            f"model.name: {model.name} is not mlp, cnn, a torchvision classifier, timm:NAME, "
            f"hf:NAME or file.py:function.{hint or suggestion(model.name, [*OWN_MODELS, *known])}"
        )


def _defined_classifiers() -> set[str]:
    """Read from torchvision's source, since importing it would hold every run up for seconds."""
    files = distribution("torchvision").locate_file("torchvision/models")
    sources = (path.read_text("utf-8") for path in Path(str(files)).glob("*.py"))
    return {name for source in sources for name in _REGISTERED.findall(source)}


def with_expected_input(job: Job) -> Job:
    """Return the job with the published model's input settings wherever it gives none."""
    model, given, expected = job.model, job.data.image, {}
    if model.is_timm:
        config = timm_config(model)
        names = "mean", "std", "crop_pct", "crop_mode", "interpolation"
        expected = {"size": config.input_size[-1], **{key: getattr(config, key) for key in names}}
        side = given.size or expected["size"]
        if config.fixed_input_size and tuple(config.input_size[1:]) != (side, side):
            model = model.model_copy(update={"args": {"img_size": side, **model.args}})
    elif _is_published(model):
        steps = _published(model).transforms()
        expected = {"size": steps.crop_size[0], "mean": steps.mean, "std": steps.std}
    image = Image(**expected | given.model_dump(exclude_none=True))
    data = job.data.model_copy(update={"image": image})
    return job.model_copy(update={"model": model, "data": data})


def store_pretrained(model: Model, store: Store) -> str | None:
    """Put the pretrained weights in the store, and return their key."""
    if model.is_hf:
        return store_folder(model.folder, store) if model.folder else None
    if model.pretrained is False:
        return None
    if not _is_published(model):
        return _stored(str(model.pretrained), store)
    if not model.is_timm:
        return _stored(_published(model).url, store, is_fixed=True)
    if model.pretrained is not True:
        raise BadInput(
            "model.pretrained: give true, and name timm's weights as in timm:resnet18.a1_in1k"
        )
    config = timm_config(model)
    if not config.hf_hub_id:
        if not config.url:
            raise BadInput(f"model.pretrained: {model.name} has no published weights")
        return _stored(config.url, store, is_fixed=True)
    if (name := digest_of(config.hf_hub_id, config.hf_hub_filename)) not in store.children(
        keys.PRETRAINED
    ):
        note(f"Fetching the pretrained weights of {config.hf_hub_id} from Hugging Face")
        store.upload(download_from_hub(config), keys.pretrained(name))
    return keys.pretrained(name)


def _is_published(model: Model) -> bool:
    is_named = model.pretrained is True or is_weights_name(str(model.pretrained))
    return is_named and not model.is_hf


def _published(model: Model) -> Any:
    if not model.is_torchvision:
        raise BadInput(
            f"model.pretrained: only torchvision's and timm's models have published weights. "
            f"For {model.name}, give the path or URL of a weights file."
        )
    make_importable()
    import torchvision

    choices = torchvision.models.get_model_weights(model.name).__members__
    name = "DEFAULT" if model.pretrained is True else model.pretrained
    if name not in choices:
        raise BadInput(f"model.pretrained: {model.name} has {', '.join(choices)}, and no {name}")
    return choices[name]


def _stored(location: str, store: Store, is_fixed: bool = False) -> str:
    """Return the key of the weights as they are now. A `is_fixed` address never gets others."""
    try:
        if not location.startswith(("http://", "https://")):
            source = Source(location, "model.pretrained")
            if not source.is_one_file:
                raise BadInput(f"model.pretrained: {location} is a folder. Name the weights file.")
            file = next(source.files())
            return _fetched(
                location, digest_of(location, file), lambda: source.open(file.path), store
            )
        download = partial(urllib.request.urlopen, location, timeout=_TIMEOUT_SECONDS)
        if is_fixed:
            return _fetched(location, digest_of(location, None), download, store)
        with download() as response:
            # Only a strong ETag proves the bytes unchanged. Without one, they have to be read.
            tag = response.headers.get("ETag", "")
            name = digest_of(location, tag) if tag.startswith('"') else None
            return _fetched(location, name, lambda: nullcontext(response), store)
    except (OSError, HTTPException, FormatError) as error:
        if is_disk_full(error):
            raise
        raise BadInput(
            f"model.pretrained: {location} cannot be used ({error}). "
            "Check the network, or give the path of your own copy."
        ) from None


def _fetched(
    location: str,
    name: str | None,
    open_stream: Callable[[], AbstractContextManager[IO[bytes]]],
    store: Store,
) -> str:
    """Store the weights under that name or else their checksum, unless they are there."""
    stored = store.children(keys.PRETRAINED)
    if name is None or name not in stored:
        note(f"Fetching the pretrained weights from {location}")
        with tempfile.NamedTemporaryFile(prefix="gpuflow-") as copy, open_stream() as stream:
            shutil.copyfileobj(stream, copy)
            copy.flush()
            _check_weights(path := Path(copy.name))
            if (name := name or sha256_of(path)) not in stored:
                store.upload(path, keys.pretrained(name))
    return keys.pretrained(name)


def _check_weights(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        read_header(path)
    # torch.save writes a zip archive, and before torch 1.6 wrote a pickle.
    elif not (zipfile.is_zipfile(path) or start.startswith(b"\x80")):
        raise FormatError("it is truncated, or is neither safetensors nor a torch.save file")
