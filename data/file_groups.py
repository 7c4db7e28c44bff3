"""Shards a source one file at a time, so that a file which the store knows is not read again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

from gpuflow.core.job.data import Data
from gpuflow.core.job.trainer import warn_of_test_only_classes
from gpuflow.core.progress import Advance, announce, note
from gpuflow.data.catalog import Catalog
from gpuflow.data.file_sets import (
    holdout_of,
    note_held_out,
)
from gpuflow.data.shard_store import ShardStore
from gpuflow.data.source import Source
from gpuflow.training.formats import folders
from gpuflow.training.formats.files import digest_of
from gpuflow.training.formats.holdout import Holdout
from gpuflow.training.formats.parts import Part
from gpuflow.training.formats.shards import Split

if TYPE_CHECKING:
    from gpuflow.data.tables.splitting import Cutoffs
    from gpuflow.data.tables.table import Table

Groups = list[tuple[Sequence[str], Split | None]]
_ShardPart = Callable[[Sequence[str], Split | None, Holdout], Part]
# Left out of the data's version while they are not set, so that stored data keeps its version.
_LATER_FIELDS = ("encoding", "sheet", "day_first", "labels", "text", "time", "validation")


# Raise this when files are checked or counted in a new way, so that each is read once more.
READING = 2


@dataclass(frozen=True)
class FileGroups:
    """A source's files, in groups that are read together, such as IDX images and labels."""

    source: Source
    catalog: Catalog
    shard_store: ShardStore
    data: Data
    regresses: bool

    def paths(self, test: Callable[[str], bool]) -> list[str]:
        return sorted(p for p in self.catalog.paths() if test(p) and not folders.is_clutter(p))

    def cutoffs(self, groups: Groups, open_table: Callable[[str], Table]) -> Cutoffs | None:
        from gpuflow.data.tables.splitting import Cutoffs, time_cutoffs

        holdout = self.holdout(groups)
        timed = [paths[0] for paths, split in groups if holdout.decides(split)]
        if not (self.data.split.time and timed):
            return None
        shares = holdout.fraction if groups[0][1] is None else 0, holdout.validation
        stamps = [self.catalog.entry(path).key for path in timed]
        find = partial(time_cutoffs, map(open_table, timed), self.data, *shares)
        identity = [self.source.location, stamps, self.settings(timed), *shares]
        return Cutoffs(*self.shard_store.remembered(identity, find))

    def with_splits(self, groups: Sequence[Sequence[str]]) -> Groups:
        """Return the groups of files to use, each with the split that its name gives it."""
        data, firsts = self.data, [group[0] for group in groups]
        roles = folders.roles_of_files(firsts, [] if self.source.is_one_file else data.split.test)
        splits = folders.splits_by_role(roles, bool(data.split.validation))
        for path, role in zip(firsts, roles, strict=True):
            if role not in splits:
                note(f"{path} is not used: test is held out. data.split.validation would use it")
            elif splits[role] == "validation":
                note(f"Validation, going by the name: {path}")
        used = [(g, splits[role]) for g, role in zip(groups, roles, strict=True) if role in splits]
        note_held_out([group[0] for group, split in used if split == "test"], data)
        return used

    def holdout(self, groups: Groups) -> Holdout:
        return holdout_of(self.data).beside([split for _, split in groups])

    def parts(
        self,
        groups: Groups,
        make_part: _ShardPart,
        cutoffs: Sequence[float] | None = None,
        more_settings: Callable[[str], dict[str, Any]] = lambda _: {},
    ) -> tuple[str, list[Part]]:
        """Shard each group of files that the store lacks. Returns the data's version too."""
        settings, holdout = self.settings([paths[0] for paths, _ in groups]), self.holdout(groups)
        if self.data.split.validation or cutoffs:
            settings["division"] = holdout.validation, cutoffs
        identities, parts = [], []
        for done, (paths, split) in enumerate(groups):
            if len(groups) > 2:
                announce(Advance(done / len(groups), paths[0]))
            stamps = [self.catalog.entry(path).key for path in paths]
            identities.append([stamps, split, settings | more_settings(paths[0])])
            make = partial(make_part, paths, split, holdout)
            identity = [self.source.location, identities[-1], READING]
            parts.append(self.shard_store.part(identity, make))
        warn_of_test_only_classes(
            (name, None if p.train else "test") for p in parts for name in p.classes
        )
        return digest_of(identities), parts

    def settings(self, paths: list[str]) -> dict[str, Any]:
        data = self.data
        of_no_effect = {"source", "image", "skip_unreadable", "each_node", "shard_on"}
        settings = data.model_dump(exclude=of_no_effect)
        del settings["split"]["test"]
        for section, name in product((settings, settings["split"]), _LATER_FIELDS):
            if name in section and section[name] is None:
                del section[name]
        # Older shards had that mark applied to typed columns too, and must not be reused.
        if data.decimal == "," and any(p.lower().endswith((".parquet", ".pq")) for p in paths):
            settings["keeps_types"] = True
        return settings | ({"task": "regression"} if self.regresses else {})
