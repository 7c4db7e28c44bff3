"""Interprets the names in a data folder: classes, splits and clutter."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from .files import FormatError
from .shards import Split

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".heic", ".heif"),
)
_SYSTEM_FILES = {
    *("__macosx", ".ds_store", "icon\r", "thumbs.db", "desktop.ini", "$recycle.bin"),
    *("@eadir", ".git"),
}
_ROLES = {
    **dict.fromkeys(("train", "training", "trainset", "trainingset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "t10k", "testset"), "test"),
}
# Words that go with those, as in test_set and seg_train, and say nothing of their own.
_FILLERS = {
    *("set", "data", "dataset", "images", "imgs", "img", "image", "files", "seg", "split", "part"),
    *("labels", "idx1", "idx3", "ubyte", "of"),
}


def is_system_file(path: str) -> bool:
    """Return whether a file manager, an archiver or version control has left this file behind."""
    return "/._" in f"/{path}" or not _SYSTEM_FILES.isdisjoint(path.lower().split("/"))


def is_clutter(path: str) -> bool:
    """Return whether this is a system file, a hidden file or a spreadsheet's lock file."""
    return "/." in f"/{path}" or "/~$" in f"/{path}" or is_system_file(path)


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def roles_of_files(paths: Sequence[str], test: Sequence[str] | None = None) -> list[str | None]:
    """Return train, val or test for each file that has such a word in its path, else None.

    `test` has the patterns of those that are held out, in place of that.
    """
    if test is not None:
        return ["test" if _matches(path, test) else None for path in paths]
    named = [_named_part(path) for path in paths]
    roles = [role for role, _ in named]
    # A word such as `test` may be about what the data is, and not about its use.
    stems = {
        _stem(path.rpartition("/")[2]) for path, role in zip(paths, roles, strict=True) if not role
    }
    for path, (role, part) in zip(paths, named, strict=True):
        if role and "train" not in roles and _stem(part) and _stem(part) not in stems:
            raise FormatError(
                f"{path} may be the held-out part, or just more of the same data. Set "
                "data.split.test to its name, or to [] if it is not."
            )
    return roles


def _named_part(path: str) -> tuple[str | None, str]:
    for part in path.split("/"):
        if len(roles := {_ROLES[word] for word in _words(part) if word in _ROLES}) == 1:
            return roles.pop(), part
    return None, ""


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z][a-z0-9]*|[^\W_a-z]+", name)]


def _stem(name: str) -> frozenset[str]:
    """Return the words of a name, without its role and its number."""
    words = _words(name.partition(".")[0])
    return frozenset(w for w in words if w not in _ROLES and w not in _FILLERS and not w.isdigit())


def _matches(path: str, patterns: Sequence[str]) -> bool:
    names = path, path.partition("/")[0]
    return any(fnmatchcase(name, each.rstrip("/")) for name in names for each in patterns)


def splits_by_role(
    roles: Collection[str | None], validates: bool = False
) -> dict[str | None, Split | None]:
    """Return each usable role's split, or None where samples are to be split by hash.

    A role that is absent from the result is left unused.
    """
    if "train" not in roles and None not in roles:
        raise FormatError("it has held-out data, but none to train on")
    held_out = next((role for role in ("test", "val") if role in roles), None)
    if held_out is None:
        return {"train": None, None: None}
    splits: dict[str | None, Split | None] = {"train": "train", None: "train", held_out: "test"}
    if validates and "val" in roles:
        splits.setdefault("val", "validation")
    return splits


class ImageLabel(NamedTuple):
    # train, val or test, if the image lies in such a part, and that part's folder.
    role: str | None
    name: str
    part: str


def label_of_image(path: str, test: tuple[str, ...] | None = None) -> ImageLabel | None:
    """Return the class and role of an image in a class's folder, or None for any other file."""
    folder, _, name = path.rpartition("/")
    return _label_of_folder(folder, test) if is_image(name) and not name.startswith(".") else None


@lru_cache(maxsize=4096)
def _label_of_folder(folder: str, test: tuple[str, ...] | None) -> ImageLabel | None:
    top, *below = parts = folder.split("/")
    if test is None:
        # With no classes in it, valid_images or train_images may well be one itself.
        is_class = not below and not is_bare_role(top) and {"valid", "train"} & {*_words(top)}
        role = None if is_class or _stem(top) or "." in top else _named_part(top)[0]
    else:
        role = ("test" if _matches(top, test) else "train") if test else None
    # An archive that is unpacked into a folder of its own name has that twice.
    depth = 0 if role is None else 1 + (len(below) > 1 and below[0] == top)
    # macOS and Linux spell accents differently.
    name = unicodedata.normalize("NFC", next(iter(parts[depth:]), ""))
    label = ImageLabel(role, name, "/".join(parts[:depth]))
    return label if name and not is_clutter(folder) else None


def role_of_folder(path: str, test: Sequence[str] | None) -> str | None:
    """Return the role that its top folder gives to a file whose label comes from elsewhere."""
    if test is not None:
        return "test" if _matches(path, test) else None
    top = path.rpartition("/")[0].partition("/")[0]
    return None if _stem(top) else _named_part(top)[0]


def role_of_word(word: str) -> str | None:
    return _ROLES.get(word.lower())


def is_bare_role(name: str) -> bool:
    return name.lower() in _ROLES


def require_clear_classes(paths: Iterable[str]) -> None:
    """Refuse class folders that all hold folders of the same names, and so may be parts instead."""
    inner: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        # Below a part's folder, the next one is a class beyond doubt.
        if (label := label_of_image(path)) and not label.part:
            inner[label.name].update(path.split("/")[1:-1][:1])
    shared = sorted(set.intersection(*inner.values())) if len(inner) > 1 else []
    if shared:
        raise FormatError(
            f"the classes would be {', '.join(sorted(inner)[:5])}, though each holds the folders "
            f"{', '.join(shared[:5])}. If those are the classes, name the held-out folder in "
            "data.split.test. If not, set that to []."
        )


def sorted_classes(names: Iterable[str]) -> list[str]:
    unique = set(names)
    if all(re.fullmatch(r"-?[0-9]+", name) for name in unique):
        return sorted(unique, key=lambda name: (int(name), name))
    return sorted(unique)
