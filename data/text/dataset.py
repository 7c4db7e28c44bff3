"""Turns a source of text rows into a dataset."""

from __future__ import annotations

from typing import Any

from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.units import count
from gpuflow.data.file_groups import FileGroups, Groups
from gpuflow.data.hf_models import BaseModel
from gpuflow.data.text import row_files_among
from gpuflow.data.text.conversations import ConversationSharder
from gpuflow.data.text.labelled import LabelledSharder
from gpuflow.data.text.overlap import find_overlap
from gpuflow.data.text.sharding import TextSharder, join_text
from gpuflow.training.formats.files import FormatError, digest_of
from gpuflow.training.formats.parts import join_parts
from gpuflow.training.formats.shards import Dataset


class TextFiles(FileGroups):
    def shard(self, job: Job, base: BaseModel) -> Dataset:

        if not (paths := row_files_among(self.paths(bool), self.source.is_one_file)):
            raise FormatError("found no rows. An hf: model reads JSONL, JSON, Parquet and CSV.")
        groups, max_length = self.with_splits([[path] for path in paths]), base.max_length(job)
        arguments = self.source, self.data, self.shard_store, base, max_length
        sharder: TextSharder
        if job.train.kind.generates:
            sharder, cutoffs = ConversationSharder(*arguments), None
        else:
            sharder = LabelledSharder(*arguments, self.regresses)
            cutoffs = self.cutoffs(groups, sharder.open)
        left_out = self._overlap(groups, sharder, is_fault=job.train.kind.generates)
        # A file's shards depend on these too.
        settings = {"tokenizer": base.tokenizer_version, "max_length": max_length}
        settings |= {"task": job.train.task, "skips": self.data.skip_unreadable}
        version, parts = self.parts(
            groups,
            lambda p, at, how: sharder.shard(p[0], at, how, cutoffs, set(left_out.get(p[0], ()))),
            cutoffs,
            lambda path: settings | {"left_out": digest_of(left_out.get(path))},
        )
        features = join_text(parts) | {"max_length": max_length}
        return join_parts("text", self.source.location, version, parts, features)

    def _overlap(self, groups: Groups, sharder: TextSharder, is_fault: bool) -> dict[str, Any]:
        """Report the held-out rows that are also trained on. Return those to leave out, by file.

        Short texts to classify repeat by chance, so those are left out with a warning.
        """

        splits = {paths[0]: split for paths, split in groups}
        stamps = [(self.catalog.entry(path).key, split) for path, split in splits.items()]
        identity = ["overlap", self.source.location, stamps, self.settings([]), is_fault]
        found = self.shard_store.remembered(identity, lambda: find_overlap(splits, sharder.hashes))
        for each in found.values():
            rows = f"the training part also has {count(each['total'], 'held-out row')}"
            if is_fault and not self.data.skip_unreadable:
                raise FormatError(
                    f"{rows}, which would flatter the scores. Remove them from either, or set "
                    f"data.skip_unreadable to true to leave them out of scoring.{each['listing']}"
                )
            note(f"Warning: {rows}, left out of scoring:{each['listing']}")
        return {path: each["hashes"] for path, each in found.items()}
