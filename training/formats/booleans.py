"""Recognises true and false, which every file format spells in its own way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso"), False),
}


def truth_of(word: str) -> bool | None:
    """Return what the word stands for, or None if it is no spelling of a boolean."""
    return _WORDS.get(word.lower())


def are_booleans(names: Iterable[str]) -> bool:
    """Return whether these values of a column are all booleans, but for the empty one."""
    filled = [name for name in names if name]
    # Single letters and digits may be codes, among which `f` and `n` would differ.
    return any(len(name) > 1 for name in filled) and all(name.lower() in _WORDS for name in filled)


def merge_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each value to itself or, in a column of booleans, to the first spelling of it."""
    values = list(names)
    if not are_booleans(values):
        return {name: name for name in values}
    first: dict[bool | None, str] = {}
    return {name: first.setdefault(truth_of(name), name) for name in values}


def positions_in(known: Sequence[str], names: Iterable[str]) -> list[int]:
    """Return each name's position in `known`, or -1. A boolean is found in any spelling."""
    exact = {name: at for at, name in enumerate(known)}
    is_boolean = all(truth_of(name) is not None for name in known if name)
    by_truth = {truth_of(name): at for name, at in exact.items() if name and is_boolean}
    return [exact.get(name, by_truth.get(truth_of(name), -1)) for name in names]
