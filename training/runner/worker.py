"""Does on one node what the leader asks, and keeps the leader told of its program."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..formats.checkpoints import (
    CLAIM,
    OUTPUT_DIR,
    WORKDIR,
    Checkpoint,
    SavedFile,
    StoredCheckpoint,
)
from ..formats.commits import files_for_ranks, files_for_script, heir_of
from ..formats.events import Journal, JournalTail
from ..formats.files import has_checksum, sha256_of, write_json
from ..formats.launch import VARIABLES, Launch
from ..formats.model import DESCRIPTION, METRICS, TRAINERS_SCORES, written_since
from ..formats.spec import CHAMPION, RESTORE, SAVE_REQUEST
from ..formats.storage import Storage, download_all, in_parallel
from . import environment, notice, saves, vetting, workdir
from .completeness import is_scratch
from .curves import CurveWatcher
from .diagnosis import DAMAGED, Failure, as_failure
from .inputs import list_files
from .machine import NodeInfo, free_port, sample_gpus
from .peers import SILENCE_SECONDS, Channel, in_thread
from .printed import PrintedMetrics
from .process import SECRET_NAMES, Process, end_marked
from .programs import CHECKPOINT, CODE, OUTPUT, PRETRAINED, STOP_FILE, Programs
from .rented import watch_for_notice
from .supplies import Supplies
from .times import restore_times

_POLL_SECONDS = 0.05
# Every process of a program inherits this, by which `halt` finds it.
_MARKER = "GPUFLOW_ATTEMPT_DIR"
_FOLDER_OF = {WORKDIR: CODE, OUTPUT_DIR: OUTPUT}
# The events that the leader needs in full. Of the others it hears only that there were some.
_FOR_LEADER = {
    *("started", "stopping", "noticed", "ended", "halting"),
    *("restoring", "resumed", "saving", "saved", "progress", "preempted", "evicted"),
}


class Worker:
    """The leader calls the methods that follow `serve`, each in a thread of its own."""

    def __init__(self, launch: Launch, host: NodeInfo, store: Storage, leader: Channel) -> None:
        self._launch, self._host, self._store, self._leader = launch, host, store, leader
        self._share, self._attempt = launch.nodes[host.rank], host.attempt(launch.number)
        self._journal, self._tail = Journal(self._attempt), JournalTail(self._attempt)
        self._forwarding, self._is_halted = threading.Lock(), threading.Event()
        self._helpers: list[Future[Any]] = []
        self._process: Process | None = None
        self._restored_ranks = 0
        # The processes of the user's script that are running, by their ranks.
        self._pids: dict[int, int] = {}
        # Those that came with the code or a checkpoint. Known once the program has started.
        self._old_scores: set[tuple[int, Path]] | None = None
        self._env = {
            _MARKER: str(self._attempt),
            SECRET_NAMES: " ".join(host.secrets),
            **host.secrets,
        }
        self._supplies = Supplies(launch, host, store, self._env)

    def serve(self) -> dict[str, Any]:
        """Answer the leader's calls. Return its last message, which is empty if it was lost."""
        is_over = threading.Event()
        in_thread(self._keep_forwarding, is_over)
        try:
            for message in self._leader:
                if message["method"] == "finish":
                    return dict(message["arguments"])
                if message["method"] == "ping":
                    self._leader.socket.settimeout(SILENCE_SECONDS)
                else:
                    in_thread(self._answer, message)
            return {}
        finally:
            is_over.set()
            self.halt()

    def set_up(self, addresses: list[str]) -> dict[str, Any]:
        host, env = self._host, self._launch.env | self._env
        host.python = environment.build_python(self._store, self._launch, Path(host.folder), env)
        gpus = environment.check_node(self._launch, host.runner, self._share.gpus)
        host.gpus, host.addresses = [gpu["uuid"] for gpu in gpus], addresses
        return {"address": addresses[host.rank], "gpus": gpus}

    def check_gpus(self) -> None:
        if self._host.gpus:
            environment.check_gpus(self._host.runner, self._host.gpus)

    def supply(self, step: str, **arguments: Any) -> Any:
        """Call a method of the node's Supplies."""
        return getattr(self._supplies, step)(**arguments)

    def restore(self, folder: str = "", manifest: str = "") -> str | None:
        """Fetch a stored checkpoint, or with none start afresh. Returns a damaged file's key."""
        launch, rank = self._launch, self._host.rank
        stored = _stored(folder, manifest)
        self._journal.write("restoring")
        files, self._restored_ranks = stored.checkpoint.files, stored.checkpoint.owners
        if launch.trainer:
            wanted = files_for_ranks(stored.checkpoint, launch.ranks(rank), launch.world_size)
            into = self._attempt / RESTORE
        else:
            wanted, into = files_for_script(files, rank), self._host.path(CHECKPOINT)
        shutil.rmtree(into, ignore_errors=True)
        if damaged := self._download(stored, wanted, into):
            return damaged
        if launch.program:
            self._adopt(wanted, into)
        elif launch.keys.pretrained and rank == 0 and not (files or self._host.base_models):
            self._store.download(launch.keys.pretrained, self._host.path(PRETRAINED))
        return None

    def restore_elsewhere(self, place: str, folder: str = "", manifest: str = "") -> str | None:
        """Give one of OTHER_PLACES these saves, and no others. Return a damaged file's key."""
        into, stored = self._host.path(_FOLDER_OF[place]), _stored(folder, manifest)
        if place == OUTPUT_DIR:
            for name in workdir.saves_in(into, {}):
                (into / name).unlink()
        elif self._supplies.has_leftovers:
            self._reset_code()
        self._supplies.has_leftovers = True
        wanted = files_for_script(stored.checkpoint.files, self._host.rank)
        if damaged := self._download(stored, wanted, into):
            return damaged
        self._adopt(wanted, into, place)
        return None

    def restore_model(self) -> None:
        """Fetch the model for the evaluation script, without the training script's scores."""
        output = self._host.path(OUTPUT)
        for name in saves.copies_from_others(self._attempt, output, OUTPUT_DIR):
            (output / name).unlink()
        download_all(self._store, self._launch.keys.model, output)
        for name in (DESCRIPTION, METRICS):
            (output / name).unlink(missing_ok=True)

    def restore_champion(self) -> None:
        """Prepare the champion's evaluation, with its model as it was stored and fresh code."""
        folder = self._host.path(CHAMPION)
        if self._launch.starts_from_champion:
            # Training may have changed it.
            shutil.rmtree(folder, ignore_errors=True)
            download_all(self._store, self._launch.keys.champion or "", folder)
        for name in (DESCRIPTION, METRICS):
            (folder / name).unlink(missing_ok=True)
        self._supplies.fresh_code(self._attempt / CHAMPION / CODE)

    def champions_metrics(self) -> str | None:
        if not (path := self._host.path(CHAMPION) / METRICS).is_file():
            return None
        text = path.read_text("utf-8", "replace")
        return vetting.without_secrets(METRICS, text, self._host.secrets.values())

    def vet(self, paths: list[str]) -> dict[str, Any]:
        return vetting.vet(paths, self._host.secrets.values(), self._attempt / "masked")

    def packages(self) -> dict[str, str]:
        return vetting.packages_of(self._host.python)

    def free_port(self) -> int:
        return free_port()

    def heeds_notice(self) -> bool:
        code, program = self._host.path(CODE), self._launch.program
        return bool(program and notice.heeds_notice(program, code, workdir.sent_files(code) or {}))

    def give_notice(self) -> None:
        assert self._launch.program is not None
        # First, so that no exit which follows from the notice can pass for the end of training.
        self._journal.write("noticed")
        (self._attempt / STOP_FILE).touch()
        program, launcher = self._launch.program, self._process and self._process.pid
        if program.stop_signal and launcher:
            self._forward()
            pids = [launcher] if program.command else list(self._pids.values())
            notice.send_signal(program.stop_signal, pids)

    def start(
        self,
        port: int,
        node_ports: list[int],
        evaluates: bool = False,
        of_champion: bool = False,
        has_saves: bool = False,
        heeds_notice: bool = False,
    ) -> None:
        launch, programs = self._launch, Programs(self._launch, self._host, port, node_ports)
        evaluation = launch.evaluation if evaluates else None
        if evaluation:
            command = programs.evaluation(evaluation, of_champion)
        else:
            command = programs.main(self._restored_ranks, has_saves, heeds_notice)
        env = {**os.environ, **command.env, **self._env}
        self._is_halted = is_halted = threading.Event()
        watchers: list[saves.SaveWatcher | CurveWatcher] = []
        if launch.purpose == "train" and launch.program and not evaluates:
            self._old_scores, path = self._trainers_scores(), self._host.path
            folders, secrets = [path(CODE), path(CHECKPOINT), path(OUTPUT)], self._host.secrets
            watchers = [
                saves.SaveWatcher(self._attempt, path(CHECKPOINT)),
                *(saves.SaveWatcher(self._attempt, path(_FOLDER_OF[at]), at) for at in _FOLDER_OF),
                CurveWatcher(self._attempt, folders, secrets.values(), launch.program.metrics),
            ]
        self._host.is_training = launch.purpose == "train" and not evaluates
        if launch.purpose == "train" and not of_champion:
            # For `gpuflow shell`. It has no secrets.
            exports = (f"export {key}={shlex.quote(value)}\n" for key, value in command.env.items())
            with suppress(OSError):
                self._host.path(VARIABLES).write_text("".join(exports))
        if command.blocks_sigterm:
            # The program inherits it from this call's own thread.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        process = self._process = Process(command.argv, command.cwd, env, self._journal, rank=None)
        self._helpers = [in_thread(process.wait), *(in_thread(w.run, is_halted) for w in watchers)]
        if self._host.gpus:
            in_thread(sample_gpus, self._journal, self._host.gpus, is_halted)
        if self._host.spot_notice and launch.purpose == "train":
            in_thread(watch_for_notice, self._journal, self._host.spot_notice, is_halted)

    def request_save(self) -> None:
        (self._attempt / SAVE_REQUEST).touch()

    def halt(self) -> None:
        """End the program and all that it has started, since the node may outlive the run."""
        if self._helpers and not self._is_halted.is_set():
            self._journal.tell("halting")
        self._is_halted.set()
        end_marked(f"{_MARKER}={self._attempt}")
        if self._process:
            self._process.kill_after(1)
        for helper in self._helpers:
            helper.exception()

    def settle(self, succeeded: bool, is_whole: bool) -> None:
        """Take the last snapshots. `is_whole` says that the program has not died while saving."""
        saves.settle(str(self._attempt), str(self._host.path(CHECKPOINT)), is_whole)
        # After a success, what counts of the other places is in the model.
        for place, name in () if succeeded else _FOLDER_OF.items():
            saves.settle(str(self._attempt), str(self._host.path(name)), is_whole, place)

    def list_output(self) -> dict[str, Any]:
        """Return the output folder, and each file's checksum and size by its path there."""
        folder = self._host.path(OUTPUT)
        files = list_files(str(folder), self._journal.note).items()
        copies = saves.copies_from_others(self._attempt, folder, OUTPUT_DIR)
        return _listing(folder, {name: sha256 for name, sha256 in files if name not in copies})

    def list_checkpoint(self) -> dict[str, Any]:
        folder, program = self._host.path(CHECKPOINT), self._launch.program
        files = list_files(str(folder), lambda _: None).items()
        patterns = program.scratch if program else None
        copies = saves.copies_from_others(self._attempt, folder)
        own = {n: s for n, s in files if not is_scratch(n, patterns) and n not in copies}
        return _listing(folder, own)

    def list_workdir(self, only_saves: bool = False) -> dict[str, Any]:
        """List the new files in the working folder, with checksums."""
        folder, build = self._host.path(CODE), self._supplies.build
        if only_saves:
            names = workdir.saves_in(folder, workdir.sent_files(folder) or {})
            files = {name: sha256_of(folder / name) for name in names}
        else:
            files = list_files(str(folder), self._journal.note)
        if files:
            files = written_since(self._supplies.code_archive().read_bytes(), files)
        made = set(build.made() if build else ())
        return _listing(folder, {name: files[name] for name in files if name not in made})

    def printed_scores(self) -> list[str] | None:
        """Write the last values that the job's patterns find. Return the path and checksum."""
        assert self._launch.program is not None
        if scores := PrintedMetrics(self._attempt, self._launch.program.metrics).last_values():
            write_json(path := self._attempt / METRICS, scores)
            return [str(path), sha256_of(path)]
        return None

    def find_scores(self) -> list[str] | None:
        """Return the path and checksum of the last scores of Hugging Face's Trainer, if any."""
        new = () if self._old_scores is None else self._trainers_scores() - self._old_scores
        return [str(path := max(new)[1]), sha256_of(path)] if new else None

    def claim(self, folder: str, is_held: bool) -> bool:
        """Protect a save from pruning, or release it. Return False if it is pruned already."""
        # On a full disk it is uploaded without a claim.
        with saves.PRUNING, suppress(OSError):
            Path(folder, CLAIM).touch() if is_held else Path(folder, CLAIM).unlink()
        return Path(folder).exists()

    def remove_saves(self, names: list[str]) -> None:
        for path in (self._host.path(CHECKPOINT) / name for name in names):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def upload(self, files: list[list[str]]) -> None:
        """Upload files, each given as a path, a checksum and a key."""

        def upload(file: list[str]) -> None:
            path = Path(file[0])
            # Beside the upload, which counts only once a manifest or a description names it.
            if not path.exists():
                raise Failure(f"{path} {DAMAGED}")
            written_at, is_sound = path.stat().st_mtime_ns, in_thread(has_checksum, path, file[1])
            self._store.upload(path, file[2])
            # It may be a link to the script's own file.
            if not is_sound.result() or path.stat().st_mtime_ns != written_at:
                raise Failure(f"{path} {DAMAGED}")

        in_parallel(upload, files)

    def sync(self) -> None:
        """Do nothing. Like every call, this returns once the leader has all events so far."""

    def _reset_code(self) -> None:
        code = self._host.path(CODE)
        sent = workdir.sent_files(code)
        left = workdir.saves_in(code, sent or {})
        # A lone node is at odds with no other, so it keeps what else it has made there.
        if sent is not None and len(self._launch.nodes) == 1 and not left.keys() & sent.keys():
            for name in left:
                (code / name).unlink()
        else:
            self._supplies.fresh_code(code)

    def _adopt(self, restored: list[SavedFile], folder: Path, place: str = "") -> None:
        launch, rank = self._launch, self._host.rank
        assert launch.program is not None
        restore_times(folder, restored)
        own = [file.path for file in restored if heir_of(file, len(launch.nodes)) == rank]
        saves.adopt(str(self._attempt), str(folder), own, launch.program.scratch, place)

    def _download(self, stored: StoredCheckpoint, files: list[SavedFile], into: Path) -> str | None:
        def find_damage(file: SavedFile) -> str | None:
            with suppress(FileNotFoundError):
                self._store.download(stored.key(file), into / file.path)
            return None if has_checksum(into / file.path, file.sha256) else stored.key(file)

        return next(filter(None, in_parallel(find_damage, files)), None)

    def _trainers_scores(self) -> set[tuple[int, Path]]:
        folders = map(self._host.path, (CODE, CHECKPOINT, OUTPUT))
        return {(p.stat().st_mtime_ns, p) for top in folders for p in top.rglob(TRAINERS_SCORES)}

    def _answer(self, call: dict[str, Any]) -> None:
        try:
            reply = {"result": getattr(self, call["method"])(**call["arguments"])}
        except Exception as error:
            reply = {"failure": as_failure(error, self._share.name).fields()}
        self._forward()
        self._leader.send({"id": call["id"], **reply})

    def _keep_forwarding(self, is_over: threading.Event) -> None:
        while not is_over.wait(_POLL_SECONDS):
            self._forward()

    def _forward(self) -> None:
        with self._forwarding:
            events = self._tail.new_events()
            if any(event["kind"] in ("log", "scoring", "curves") for event in events):
                has_logged = any(event["kind"] == "curves" for event in events)
                self._leader.send({"kind": "active", "has_logged": has_logged})
            for event in events:
                if event["kind"] == "started" and event["rank"] is not None:
                    self._pids[event["rank"]] = event["pid"]
                elif event["kind"] == "ended":
                    self._pids.pop(event["rank"], None)
                if event["kind"] in _FOR_LEADER:
                    self._leader.send(event)


def _stored(folder: str, manifest: str) -> StoredCheckpoint:
    empty = StoredCheckpoint("", Checkpoint([]))
    return StoredCheckpoint.load(folder, manifest.encode()) if folder else empty


def _listing(folder: Path, files: dict[str, str]) -> dict[str, Any]:
    sizes = {name: (folder / name).stat().st_size for name in files}
    return {"folder": str(folder), "files": files, "sizes": sizes}
