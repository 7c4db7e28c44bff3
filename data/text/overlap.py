"""Finds the held-out rows that are also trained on, which would flatter every score."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gpuflow.data.text.records import BadRows, place
from gpuflow.training.formats.shards import Split

_NUMBERED = np.dtype([("number", np.int64), ("hash", np.uint64)])


def find_overlap(
    splits: Mapping[str, Split | None], hashes_of: Callable[[str], Iterator[tuple[int, int]]]
) -> dict[str, Any]:
    """Return, by held-out file, the `hashes` of such rows, their `total` and a `listing`."""
    held_out = [path for path, split in splits.items() if split in ("test", "validation")]
    if not held_out:
        return {}
    rows = {path: np.fromiter(hashes_of(path), _NUMBERED) for path in splits}
    trained = [path for path in splits if path not in held_out]
    joined = np.concatenate([np.empty(0, _NUMBERED), *(rows[path] for path in trained)])
    ends = np.cumsum([len(rows[path]) for path in trained])
    known, firsts = np.unique(joined["hash"], return_index=True)
    found = {}
    for path in held_out:
        shared, bad = rows[path][np.isin(rows[path]["hash"], known)], BadRows(path)
        originals = firsts[np.searchsorted(known, shared["hash"])]
        for number, at in zip(shared["number"].tolist(), originals.tolist(), strict=True):
            file = trained[np.searchsorted(ends, at, side="right")]
            bad.add(number, f"it is also {place(file, joined['number'][at])}")
        if bad.total:
            hashes = sorted(set(shared["hash"].tolist()))
            found[path] = {"hashes": hashes, "total": bad.total, "listing": bad.listing()}
    return found
