"""Fills in the built-in trainer's settings from the data, and checks that the data will do."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpuflow.core.errors import BadInput
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.units import listed
from gpuflow.training.formats.shards import Dataset, Split
from gpuflow.training.formats.spec import Settings, input_shape

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_DEFAULT_SIDES = {"mlp": 32, "cnn": 64, "inception_v3": 299}
# Their side heads are not trained here, and their published weights expect another input scale.
_WITH_SIDE_HEADS = ("googlenet", "inception_v3")


def settings_for(job: Job) -> Settings:
    train = job.train
    optimizer = train.optimizer.model_dump(exclude_none=True)
    if train.optimizer.name == "sgd":
        optimizer.setdefault("momentum", 0.9)
    else:
        del optimizer["nesterov"]
    same = set(Settings.__dataclass_fields__) - {"optimizer", "lr", "cuda_graphs"}
    # A replay runs no Python, and we cannot know what the Python of the user's model decides.
    # The replay of a language model's passes has not been proven on a GPU.
    is_replayable = job.model.file is None and not job.model.is_hf
    uses_graphs = is_replayable if train.cuda_graphs is None else train.cuda_graphs
    return Settings(
        **train.model_dump(include=same),
        lr=train.lr or _usual_lr(job),
        optimizer=optimizer,
        cuda_graphs=uses_graphs,
        checkpoint_steps=train.checkpoint.every_steps,
        checkpoint_seconds=train.checkpoint.every,
        # A run that expects to lose nodes loses half an interval with each.
        saves_often=any(each.is_elastic for each in job.targets().values())
        and not train.checkpoint.model_dump(exclude_defaults=True),
    )


def _usual_lr(job: Job) -> float:
    is_sgd = job.train.optimizer.name == "sgd"
    if job.model.is_hf and not is_sgd:
        return 2e-4 if job.train.lora else 2e-5 if job.train.kind.generates else 5e-5
    # Larger steps would undo what the published weights have learnt.
    if job.model.is_hf or (job.model.is_timm and job.model.pretrained):
        return 0.01 if is_sgd else 0.0001
    return job.train.kind.sgd_lr if is_sgd else 0.001


def check_trainable(job: Job, dataset: Dataset) -> None:
    if len(dataset.classes) == 1:
        raise BadInput(
            f"The data in {dataset.source}: the only class is {dataset.classes[0]!r}, and a "
            "classifier needs two. If that is a folder of classes, name that folder instead."
        )
    if not dataset.awaits_nodes:
        _check_splits(job, dataset)
    by_class = {f"gate.per_class.{name}": each for name, each in job.gate.per_class.items()}
    for field, given in {"train.class_weights": job.train.class_weights, **by_class}.items():
        for name in given if isinstance(given, dict) else ():
            if name not in dataset.classes:
                hint = suggestion(name, dataset.classes)
                raise BadInput(f"{field}: the data has no class {name!r}.{hint}")


def _check_splits(job: Job, dataset: Dataset) -> None:
    train, test = dataset.samples("train"), dataset.samples("test")
    if not train or not test:
        raise BadInput(
            f"The data in {dataset.source}: {train} samples fall to training and {test} are held "
            "out, and neither may be none. Add data, or change data.split."
        )
    if job.data.split.validation and not dataset.validation:
        raise BadInput(
            f"The data in {dataset.source}: no sample falls to validation. Add data, or raise "
            "data.split.validation."
        )


def preprocessing_for(job: Job, dataset: Dataset) -> dict[str, Any]:
    """Return how samples become model inputs. Raise if the model does not suit the data."""
    target = {key: value for key, value in dataset.features.items() if key == "target"}
    return _inputs(job, dataset) | target


def _inputs(job: Job, dataset: Dataset) -> dict[str, Any]:
    features = dataset.features
    if dataset.kind == "text":
        reading = {"column": job.data.text, "generates": job.train.kind.generates}
        return {"kind": "text", "max_length": features["max_length"], **reading}
    if dataset.kind == "table" or len(features.get("shape", ())) == 1:
        if job.model.name == "cnn" or job.model.takes_rgb:
            raise BadInput(f"model.name: {job.model.name} takes images, and the data has none")
        if job.train.augment:
            raise BadInput("train.augment applies to images, and the data has none")
        if dataset.kind == "table":
            return {"kind": "table", **features}
        source = {key: features[key] for key in ("shape", "dtype")}
        statistics = {key: features[key] for key in ("shape", "mean", "std")}
        statistics["constant"] = features.get("constant", [])
        return {"kind": "arrays", "source": source, "scale": 1, **statistics}
    return _image_files(job) if dataset.kind == "images" else _image_arrays(job, features)


def architecture_for(job: Job, dataset: Dataset, preprocessing: dict[str, Any]) -> dict[str, Any]:
    if dataset.kind == "text":
        outputs = 0 if job.train.kind.generates else len(dataset.classes) or 1
        return {**dataset.features["base"], **text_architecture(job, outputs)}
    name, args = job.model.name, dict(job.model.args)
    if job.model.file and job.train.workdir:
        name = Path(name).relative_to(job.train.workdir).as_posix()
    if name in _WITH_SIDE_HEADS:
        pretrained = bool(job.model.pretrained)
        args = {"aux_logits": False, "init_weights": True, "transform_input": pretrained, **args}
    shape = input_shape(preprocessing)
    # Labels that are numbers take one output.
    outputs = len(dataset.classes) or 1
    return {"name": name, "args": args, "input_shape": shape, "num_classes": outputs}


def text_architecture(job: Job, outputs: int) -> dict[str, Any]:
    """Return how an hf: model is adapted. One that generates has no `outputs` of its own."""
    lora = job.train.lora
    adapter = lora.model_dump() | {"alpha": lora.alpha or 2 * lora.rank} if lora else None
    tuning = {"lora": adapter, "quantize": job.train.quantize}
    return {"args": dict(job.model.args), "num_classes": outputs, **tuning}


def _image_files(job: Job) -> dict[str, Any]:
    side = job.data.image.size or _DEFAULT_SIDES.get(job.model.name, 224)
    statistics = _statistics(job, _IMAGENET, 3)
    inputs = {"kind": "images", "shape": [3, side, side], "scale": 255, **statistics}
    if job.model.is_timm:
        inputs["fit"] = job.data.image.model_dump(
            include={"crop_pct", "crop_mode", "interpolation"}
        )
    return inputs


def _image_arrays(job: Job, features: dict[str, Any]) -> dict[str, Any]:
    channels, *size = features["shape"]
    is_8_bit = features["dtype"] == "uint8"
    colour = {"color", "trivial"} & set(job.train.augment)
    if colour and (not is_8_bit or channels not in (1, 3)):
        raise BadInput(f"train.augment: {min(colour)} needs 8-bit grey or RGB images")
    if job.model.takes_rgb:
        if channels not in (1, 3):
            raise BadInput(f"model.name: {job.model.name} cannot take {channels} channels")
        channels = 3
    scale = 255 if is_8_bit else 1
    measured = {key: [value / scale for value in features[key]] for key in ("mean", "std")}
    published = is_8_bit and job.model.takes_rgb and job.model.pretrained
    return {
        "kind": "arrays",
        "source": {key: features[key] for key in ("shape", "dtype")},
        "shape": [channels, *([job.data.image.size] * 2 if job.data.image.size else size)],
        "scale": scale,
        **_statistics(job, _IMAGENET if published else measured, channels),
    }


def _statistics(job: Job, defaults: dict[str, list[float]], channels: int) -> dict[str, Any]:
    statistics = {}
    for key, default in defaults.items():
        values = list(getattr(job.data.image, key) or default)
        if len(values) not in (1, channels):
            raise BadInput(
                f"data.image.{key}: give one value, or one for each of {channels} channels"
            )
        statistics[key] = values * (channels // len(values))
    return statistics


_NAMED = 10


def warn_of_test_only_classes(classes: Iterable[tuple[str, Split | None]]) -> None:
    """Warn of classes that are only held out. Each pair is a class and its split, if it has one."""
    pairs = set(classes)
    test_only = sorted({name for name, _ in pairs} - {name for name, at in pairs if at != "test"})
    if test_only:
        names = listed([repr(name) for name in test_only], _NAMED)
        note(f"Warning: these classes are only in the held-out data, and cannot be learnt: {names}")
