"""Looks up an hf: model before anything is rented. It reads no weights, and needs no torch."""

from __future__ import annotations

import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gpuflow.core.errors import BadInput, TryAgain, describe, is_disk_full
from gpuflow.core.home import gpuflow_home
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.store import Store, keys
from gpuflow.core.torch_environment import make_importable, text_modules
from gpuflow.data.hf_folders import (
    CONFIG,
    PARAMETERS,
    count_weights,
    matches,
    model_files,
    small_files,
    version_of,
)
from gpuflow.training.formats import hub
from gpuflow.training.formats.files import digest_of, sha256_of
from gpuflow.training.formats.memory import ModelSize
from gpuflow.training.formats.spec import HF
from gpuflow.training.formats.tokens import context_length, load_tokenizer

_USUAL_LENGTH, _USUAL_CLASSIFIERS_LENGTH = 2048, 512


@dataclass(frozen=True)
class BaseModel:
    # With its commit, or a folder's last name with a hash of its files.
    name: str
    # It has the configuration and the tokenizer.
    folder: Path
    # 0 if the Hub does not say.
    parameters: int
    needs_token: bool = False

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        if not (self.folder / CONFIG).exists():
            is_adapter = (self.folder / "adapter_config.json").exists()
            remedy = " It is an adapter: merge it with `gpuflow export`." if is_adapter else ""
            raise self.refusal(f"it has no {CONFIG}, so it is no model of transformers.{remedy}")
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            if "custom code" in str(error):
                raise self.refusal("it brings code of its own, which is not run") from None
            raise self.refusal(f"transformers cannot load it: {error}") from None

    @cached_property
    def tokenizer(self) -> Any:
        try:
            tokenizer = load_tokenizer(self.folder)
        except Exception as error:
            raise self.refusal(f"its tokenizer cannot be loaded: {describe(error)}") from None
        # With no files, transformers makes up one that knows only special tokens.
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise self.refusal("it has no tokenizer.json. Save its tokenizer beside it.")
        return tokenizer

    @property
    def size(self) -> ModelSize:
        return ModelSize.of(self.config, self.parameters)

    @cached_property
    def tokenizer_version(self) -> str:
        others = "config.json", "generation_config.json", "*.index.json"
        files = (each for each in small_files(self.folder) if not matches(each.name, others))
        return digest_of([(each.name, sha256_of(each)) for each in files])

    @property
    def context(self) -> int:
        return context_length(self.config, self.tokenizer)

    def max_length(self, job: Job) -> int:
        most, asked = self.context, job.train.max_length
        if asked and asked > most:
            raise BadInput(f"train.max_length: {self.name} takes at most {most:,} tokens")
        usual = _USUAL_LENGTH if job.train.kind.generates else _USUAL_CLASSIFIERS_LENGTH
        return asked or min(most, usual)

    def refusal(self, problem: str) -> BadInput:
        return BadInput(f"model.name: {self.name.partition('@')[0]}: {problem}")


def find_base_model(job: Job, token: str | None = None) -> BaseModel:
    """Return the job's model, from the Hub or from its folder on this machine."""
    _import_transformers(job)
    if not job.model.folder:
        return _checked(_on_hub(job.model.name, token), job)
    folder, files = Path(job.model.folder), model_files(Path(job.model.folder))
    return _checked(
        BaseModel(_name_of(folder, version_of(files)), folder, count_weights(files)), job
    )


def stored_base_model(job: Job, store: Store, key: str) -> BaseModel:
    """Return the model that `store_folder` has stored. This machine may lack its folder."""
    _import_transformers(job)
    version = key.rpartition("/")[2]
    folder = gpuflow_home() / "cache" / "tokenizers" / version
    if not (folder / PARAMETERS).exists():
        with store.fetched(keys.without_weights(key)) as path, zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
    name = _name_of(Path(job.model.folder or ""), version)
    return _checked(BaseModel(name, folder, int((folder / PARAMETERS).read_text())), job)


def fetch_weights(name: str) -> None:
    """Put a model's weights in this machine's cache of the Hub, for `predict` and `export`."""
    note(f"The base model is {name}")
    try:
        hub.fetch_model(name)
    except Exception as error:
        if is_disk_full(error):
            raise
        raise _hub_error(name, error) from None


def saved_token() -> str | None:
    """Return the token that `hf auth login` has saved, if there is one."""
    with suppress(ImportError):
        from huggingface_hub import get_token

        return get_token()
    return None


def _import_transformers(job: Job) -> None:
    # transformers looks for torch only once, so a machine that will need that gets it now.
    trains_here = job.target.is_this_machine and not job.environment.python
    make_importable(text_modules(job.train.quantize) if trains_here else ["transformers"])
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def _on_hub(name: str, token: str | None) -> BaseModel:
    from huggingface_hub import is_offline_mode, model_info

    repository, revision = hub.hub_name(name)
    try:
        if is_offline_mode():
            folder = hub.fetch_model(name)
            return BaseModel(
                f"{HF}{repository}@{folder.name}", folder, count_weights(model_files(folder))
            )
        info = model_info(repository, revision=revision, token=token)
        folder = hub.fetch_small_files(pinned := f"{HF}{repository}@{info.sha}", token=token)
    except Exception as error:
        if is_disk_full(error):
            raise
        raise _hub_error(name, error) from None
    parameters = info.safetensors.total if info.safetensors else 0
    base = BaseModel(pinned, folder, parameters, bool(info.gated or info.private))
    if base.config and not hub.weights_among([each.rfilename for each in info.siblings or ()]):
        raise base.refusal("it has no weights that transformers loads, such as model.safetensors")
    return base


def _hub_error(name: str, error: Exception) -> Exception:
    from huggingface_hub import errors

    repository, revision = hub.hub_name(name)
    if isinstance(error, errors.GatedRepoError):
        return BadInput(
            f"model.name: {repository} is gated. Accept its terms at https://huggingface.co/"
            f"{repository}, and set HF_TOKEN to a token of that account."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return BadInput(
            f"model.name: the Hub has no model {repository}. Check the name. For a private one, "
            "set HF_TOKEN. A folder is named as hf:./folder."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return BadInput(f"model.name: {repository} has no revision {revision}")
    return (TryAgain if hub.is_passing(error) else BadInput)(
        f"model.name: {repository} cannot be fetched from Hugging Face ({describe(error)}). "
        "Check the network, or name your own copy as hf:./folder."
    )


def _checked(base: BaseModel, job: Job) -> BaseModel:
    config = base.config
    if getattr(config, "quantization_config", None):
        raise base.refusal("it is quantized. Name the original, and set train.quantize to 4bit.")
    if not job.train.kind.generates:
        if not _has_head(config, "ForSequenceClassification"):
            raise base.refusal(f"transformers has no text classifier for {config.model_type}")
        return base
    # BERT and its like are listed as causal too, but have learnt to look ahead.
    looks_ahead = _has_head(config, "ForMaskedLM") and not getattr(config, "is_decoder", False)
    is_listed = _has_head(config, "ForCausalLM") or _has_head(config, "LMHeadModel")
    if looks_ahead or config.is_encoder_decoder or not is_listed:
        raise base.refusal(
            f"sft needs a causal language model, and this is a {config.model_type}. To classify "
            "texts with it, set data.text and data.label."
        )
    return base


def _has_head(config: Any, head: str) -> bool:
    """Go by the names of transformers' classes, since its own tables of them need torch."""
    import transformers

    text = getattr(config, "text_config", config)
    own = (type(each).__name__.removesuffix("Config") for each in (config, text))
    names = {f"{stem}{head}".lower() for each in own for stem in (each, each.removesuffix("Text"))}
    is_saved_so = any(each.endswith(head) for each in config.architectures or ())
    return is_saved_so or any(name.lower() in names for name in dir(transformers))


def _name_of(folder: Path, version: str) -> str:
    return f"{HF}./{folder.name}@{version}"
