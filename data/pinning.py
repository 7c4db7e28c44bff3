"""Pins a job's inputs to their versions. Those on this machine are put in the store."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TypeVar

from gpuflow.core.errors import BadInput
from gpuflow.core.home import gpuflow_home, scratch_folder
from gpuflow.core.job.inputs import BUCKETS, HUB, WEB, Input
from gpuflow.core.store import Store
from gpuflow.data.catalog import Catalog, version_of
from gpuflow.data.file_sets import pack_files
from gpuflow.data.listings import pinned_in_bucket, pinned_on_hub, pinned_on_web, sharing_order
from gpuflow.data.shard_store import ShardStore
from gpuflow.data.source import Source, SourceFile
from gpuflow.training.formats.archives import is_archive
from gpuflow.training.formats.files import digest_of
from gpuflow.training.formats.inputs import InputFile, Listing, PinnedInput

_File = TypeVar("_File", InputFile, SourceFile)


@dataclass(frozen=True)
class Pin:
    input: PinnedInput
    listing: Listing
    needs_token: bool = False


def pin_input(name: str, given: Input, store: Store | None, hub_token: str | None) -> Pin:
    """Pin an input. With no store, one on this machine is only measured, as for a plan."""
    field, needs_token = f"inputs.{name}", False

    def choose(files: Sequence[InputFile]) -> list[InputFile]:
        return sorted(_included(field, given, files), key=sharing_order)

    if given.source.startswith(HUB):
        pinned, files, needs_token = pinned_on_hub(name, given.source, choose, hub_token)
    elif given.source.startswith(WEB):
        pinned, files = pinned_on_web(name, given.source)
    elif given.source.startswith(BUCKETS) or store is None:
        source = Source(given.source, field)
        listed = source.files(leave_out=[store.location] if store else [])
        files = choose([InputFile(each.path, each.size, each.tag) for each in listed])
        pinned = pinned_in_bucket(name, source, files)
    else:
        pinned, files = _stored(name, given, store)
    archives = [file for file in files if given.unpack and is_archive(file.path)]
    if given.unpack and not archives:
        raise BadInput(f"{field}.unpack: {pinned.source} is no zip or tar file, and holds none")
    compressed = (file for file in archives if not file.path.lower().endswith(".tar"))
    pinned = replace(
        pinned,
        series=digest_of(pinned.series, given.include),
        unpacks=given.unpack,
        is_shared=given.each_node == "share",
        packed_size=sum(max(file.size, 0) for file in archives),
        compressed_size=sum(max(file.size, 0) for file in compressed),
    )
    return Pin(pinned, Listing(files), needs_token)


def _included(field: str, given: Input, files: Sequence[_File]) -> list[_File]:
    def is_included(path: str) -> bool:
        patterns = (each.rstrip("/") for each in given.include or ["*"])
        return any(fnmatchcase(path, each) or fnmatchcase(path, f"{each}/*") for each in patterns)

    if not files:
        raise BadInput(f"{field}: {given.source} holds no files")
    if not (included := [file for file in files if is_included(file.path)]):
        raise BadInput(f"{field}.include matches none of its files, such as {files[0].path}")
    return included


def _stored(name: str, given: Input, store: Store) -> tuple[PinnedInput, list[InputFile]]:
    source = Source(given.source, field := f"inputs.{name}")
    listed = list(source.files(leave_out=[store.location, str(gpuflow_home())]))
    with closing(Catalog(_included(field, given, listed))) as catalog, scratch_folder() as scratch:
        index, wanted = pack_files(
            source, catalog, ShardStore(store, scratch), *given.include or ()
        )
        entries = {each.key: each for each in catalog.with_keys(wanted)}
    # In the shards' order, so that a node's share takes few of them.
    packed = sorted(index.packed, key=lambda each: (each.shard.place, each.shard.sha256))
    files = [
        InputFile(entries[key].path, entries[key].size, f"{each.shard.name}#{row}")
        for each in packed
        for row, key in enumerate(each.keys.tolist())
        if key in entries
    ]
    pinned = PinnedInput(
        *(name, "store", given.source, digest_of(given.source), version_of("files", wanted)),
        files=len(files),
        size=sum(file.size for file in files),
        is_one_file=source.is_one_file,
        shards=[each.shard.name for each in packed],
    )
    return pinned, files
