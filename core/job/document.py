"""Reads a job file, or a `--set` value, into plain dicts and lists."""

from __future__ import annotations

import codecs
import copy
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from gpuflow.core.errors import BadInput

# In an indent or after a key. YAML would take it for part of a word.
_NO_BREAK_SPACE = re.compile(r"^[ -]*(\w+: *)?\u00a0", re.MULTILINE)
# Sections that may be written as the bare value of one key.
_MAIN_KEYS = {
    "optimizer": "name",
    "lr_schedule": "name",
    "compare": "metric",
    "schedule": "cron",
    "mlflow": "uri",
    "notify": "block",
}
# All that lies under these is text, so `True` and `NULL` stay as they are written.
_TEXTS = {
    *("train.args", "train.command", "evaluate.args", "environment.env"),
    *(f"data.{name}" for name in ("label", "features", "drop", "categorical", "missing")),
}
MOST_BYTES, MOST_VALUES, MOST_LEVELS = 1_000_000, 100_000, 50


class _TooLarge(ValueError):
    """The job file is past a size limit, which the message names."""


_TOO_DEEP = f"it nests deeper than the limit of {MOST_LEVELS} levels"


class Spelled:
    """A number that remembers its spelling, for fields that want text: 3.10 is not 3.1."""

    text: str


class _Int(int, Spelled):
    pass


class _Float(float, Spelled):
    pass


class Overridden(str):
    """A value given with `--set`. If it is a path, it is relative to the current folder."""


class _Constructor(SafeConstructor):
    def spelled_int(self, node: Any) -> _Int:
        number = _Int(self.construct_yaml_int(node))
        number.text = node.value
        return number

    def spelled_float(self, node: Any) -> _Float:
        number = _Float(self.construct_yaml_float(node))
        number.text = node.value
        return number


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.spelled_int)
_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.spelled_float)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


def read_document(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    if pasted := _NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, pasted.start()) + 1
        raise BadInput(f"{path}, line {line}: a no-break space, as from a web page. Retype it.")
    try:
        document = _parse_json(text, path) or _parse_yaml(text)
    except (_TooLarge, RecursionError) as error:
        raise BadInput(f"{path}: {_limit_of(error)}") from None
    except MarkedYAMLError as error:
        raise BadInput(_explain(error, path)) from None
    except (YAMLError, ValueError, TypeError) as error:
        raise BadInput(f"{path} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise BadInput(f"{path} holds no job. It should have keys such as `name: my-job`.")
    return document


def parse_assignments(assignments: Iterable[str], flag: str = "--set") -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key:
            raise BadInput(f"{flag} {assignment}: write it as section.field=value")
        try:
            value = _parse_yaml(text, key.strip())
        except (_TooLarge, RecursionError) as error:
            raise BadInput(f"{flag} {key}: {_limit_of(error)}") from None
        except (YAMLError, ValueError, TypeError) as error:
            if text.startswith(("[", "{")):
                raise BadInput(f"{flag} {key}: the value is not valid YAML: {error}") from None
            value = text
        # A path with `: ` or ` #` in it is meant as it stands.
        structured = text.startswith(("[", "{", '"', "'"))
        plain = not structured and (isinstance(value, str | dict | list) or "#" in text)
        overrides[key.strip()] = text if plain else value
    return overrides


def with_overrides(document: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = copy.deepcopy(dict(document))
    for key, value in overrides.items():
        *sections, last = key.split(".")
        parent = result
        for section in sections:
            inner = parent.get(section)
            if section in _MAIN_KEYS and isinstance(inner, str):
                inner = {_MAIN_KEYS[section]: inner}
            if not isinstance(inner, dict | None):
                raise BadInput(f"{key} cannot be set: {section} is a value, not a section")
            parent[section] = parent = inner or {}
        parent[last] = _marked(value)
    return result


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _marked(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_marked(each) for each in value]
    return Overridden(value) if isinstance(value, str | Path) else value


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"The job file {path} cannot be read: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise BadInput(f"{path} is larger than a job's limit of {MOST_BYTES / 1e6:g} MB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None


def _parse_json(text: str, path: Path) -> Any:
    """Parse JSON, or return None. It is tried before YAML, which refuses tabs as indentation."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, times in Counter(key for key, _ in pairs).items():
            if times > 1:
                raise BadInput(f'{path}: duplicate key "{key}". Keep one of them.')
        return dict(pairs)

    try:
        document = json.loads(text, object_pairs_hook=unique)
    except ValueError:
        return None
    _check_size(document, _inner_values)
    return document


def _parse_yaml(text: str, field: str = "") -> Any:
    # YAML 1.2, in which 1e-3 is a number and `no` is text.
    yaml, documents = YAML(typ="safe", pure=True), []
    yaml.Constructor = _Constructor
    for node in list(yaml.compose_all(text)):
        # Before anything is built of it, as aliases multiply.
        _check_size(node, _inner_nodes)
        _keep_spelling(node, field)
        if (document := yaml.constructor.construct_document(node)) is not None:
            documents.append(document)
    if len(documents) > 1:
        raise ValueError("it holds several documents, and a job is one")
    return documents[0] if documents else None


def _check_size(top: Any, inner: Callable[[Any], Iterable[Any]]) -> None:
    level, left = [top], MOST_VALUES
    for _ in range(MOST_LEVELS):
        level = list(islice(chain.from_iterable(map(inner, level)), left + 1))
        if (left := left - len(level)) < 0:
            raise _TooLarge(
                f"with its aliases, it has more than the limit of {MOST_VALUES:,} values"
            )
    if level:
        raise _TooLarge(_TOO_DEEP)


def _limit_of(error: Exception) -> str:
    return _TOO_DEEP if isinstance(error, RecursionError) else str(error)


def _inner_values(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _inner_nodes(node: Node) -> Iterable[Node]:
    if isinstance(node, ScalarNode):
        return ()
    return chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value


def _keep_spelling(node: Node, field: str, is_listed: bool = False) -> None:
    """Keep values such as `no` or `1.10` as typed, in the fields that take text.

    A null that is a field's whole value still stands for its default.
    """
    if isinstance(node, MappingNode):
        for key, value in node.value:
            _keep_spelling(value, field if key.value == "<<" else f"{field}.{key.value}".strip("."))
    elif not isinstance(node, ScalarNode):
        for each in node.value:
            _keep_spelling(each, field, is_listed=True)
    elif ".".join(field.split(".")[:2]) in _TEXTS:
        kind = str(node.tag).rpartition(":")[2]
        if kind == "bool" or (kind == "null" and is_listed and node.value):
            node.tag = "tag:yaml.org,2002:str"


def _explain(error: MarkedYAMLError, path: Path) -> str:
    where = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else str(path)
    problem = str(error.problem)
    if isinstance(error, DuplicateKeyError):
        # The values are left out, as one might be a secret.
        key = problem.removeprefix("found ").partition(" with value")[0]
        return f"{where}: {key}. Keep one of them."
    if "'\\t'" in problem:
        return f"{where}: YAML does not allow tabs here. Indent with spaces."
    if "escape" in problem:
        return f"{where}: {problem}. Put text with backslashes in single quotes."
    return f"{where}: this is not valid YAML: {problem}"
