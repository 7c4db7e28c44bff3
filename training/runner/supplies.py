"""Supplies a node with all that its program reads: inputs, data, code, models and set-up."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..formats.events import Journal
from ..formats.files import digest_of
from ..formats.inputs import IMAGES
from ..formats.launch import Launch
from ..formats.shards import Dataset
from ..formats.spec import CHAMPION, DATASET
from ..formats.storage import Storage, download_all, in_parallel
from . import bucket_images, inputs
from .base_models import fetch_base_models
from .diagnosis import Failure
from .file_shards import data_folder, link_files
from .machine import NodeInfo
from .named_inputs import NodeInput, Progress
from .programs import CHECKPOINT, CODE, DATA, OUTPUT, Command, Programs
from .setup import Build, Setup


class Supplies:
    def __init__(self, launch: Launch, host: NodeInfo, store: Storage, env: dict[str, str]) -> None:
        """Prepare to supply a node. `env` is added to the variables of all that is started."""
        self._launch, self._host, self._store, self._env = launch, host, store, env
        self._share, self._attempt = launch.nodes[host.rank], host.attempt(launch.number)
        self._journal = Journal(self._attempt)
        self._progress = Progress(self._journal)
        self.build: Build | None = None
        # Whether the working folder may hold more than the code that was sent.
        self.has_leftovers = False

    def fetch_named_inputs(self) -> None:
        def provide(name: str) -> None:
            if name == IMAGES:
                with self._images.opened():
                    self._images.fetch(self._images.own_rows)
                return
            pinned = next(each for each in self._launch.inputs if each.name == name)
            part = [self._share.part, self._share.part_count] if pinned.is_shared else []
            self._host.input_paths[pinned.variable] = self._input(name).provide()
            self._host.input_versions[pinned.variable] = digest_of(pinned.version, part)

        in_parallel(provide, [each.name for each in self._launch.inputs])

    def fetch_shards(self) -> dict[str, int]:
        # A prefetch leaves as much again for the driver that is being installed.
        room, folder = 1 + (self._launch.purpose == "prefetch"), Path(self._host.shard_dir)
        return inputs.fetch_shards(
            self._store, self._launch.keys, self._share, folder, self._journal, room
        )

    def fetch_rest(self) -> None:
        """Fetch all else that the program reads, and run environment.setup."""
        launch, share, host, keys = self._launch, self._share, self._host, self._launch.keys
        if share.data_dir and not os.access(share.data_dir, os.R_OK):
            raise Failure(f"data.on_nodes, {share.data_dir}, is absent or unreadable there")
        if share.parts is not None:
            cache = Path(host.shard_dir)
            link_files(cache, share.parts, folder := data_folder(cache, host.path(DATA)))
            host.data_dir = host.input_paths["GPUFLOW_DATA_DIR"] = str(folder)
            host.input_versions["GPUFLOW_DATA_DIR"] = digest_of(share.parts)
        for name in (DATA, CHECKPOINT, OUTPUT):
            host.path(name).mkdir(exist_ok=True)
        if keys.code:
            self.has_leftovers = host.path(CODE).exists()
            inputs.fetch_code(self._store, keys.code, host.path(CODE))
        if launch.trainer:
            self._store.download(keys.dataset, self._attempt / DATASET)
        if keys.champion:
            shutil.rmtree(host.path(CHAMPION), ignore_errors=True)
            download_all(self._store, keys.champion, host.path(CHAMPION))
        if launch.setup:
            self._set_up()
        env = {**os.environ, **launch.env, **self._env}
        host.base_models = fetch_base_models(self._store, launch, host, env, self._journal.note)

    def fresh_code(self, folder: Path) -> None:
        """Give a folder the code as it was sent, with what environment.setup has made of it."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(exist_ok=True)
        if self._launch.keys.code:
            inputs.fetch_code(self._store, self._launch.keys.code, folder)
        folder.mkdir(exist_ok=True)
        if self.build:
            self.build.apply(folder)

    def code_archive(self) -> Path:
        self._store.download(self._launch.keys.code or "", archive := self._attempt / "code.zip")
        return archive

    def check_images(self) -> dict[str, Any]:
        return bucket_images.check_part(self._images, self._dataset(), self._host)

    def write_image_shards(self, verdicts: str) -> None:
        images, launch, host = self._images, self._launch, self._host
        dataset, bounds = bucket_images.write_shards(
            images, self._dataset(), verdicts, launch, host.rank
        )
        (self._attempt / DATASET).write_bytes(dataset.dump())
        host.images = {"shard_dir": str(images.tree), "bounds": bounds}
        self._journal.note(f"{IMAGES}: {images.effort}")

    @cached_property
    def _images(self) -> NodeInput:
        return self._input(IMAGES)

    def _input(self, name: str) -> NodeInput:
        pinned = next(each for each in self._launch.inputs if each.name == name)
        return NodeInput(pinned, self._launch, self._host, self._store, self._progress)

    def _dataset(self) -> Dataset:
        return Dataset.load((self._attempt / DATASET).read_bytes())

    def _set_up(self) -> None:
        code = self._host.path(CODE)

        def command() -> Command:
            own = Programs(self._launch, self._host, 0, []).setup()
            return replace(own, env={**os.environ, **own.env, **self._env})

        def reset_code() -> None:
            if self.has_leftovers:
                self.fresh_code(code)

        code.mkdir(exist_ok=True)
        archive = self.code_archive() if self._launch.keys.code else None
        self.build = Setup(self._launch, self._host, archive).run(command, reset_code)
