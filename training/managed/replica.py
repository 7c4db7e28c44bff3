"""One replica's life: set up, meet the others, train, and hand in what it has made."""

from __future__ import annotations

import errno
import json
import os
import posixpath
import shutil
import signal
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..agent.machine import free_port
from ..agent.supervisor import is_alive
from ..agent.unpack import list_files
from ..formats import launch as words
from ..formats.checkpoint_store import StoredCheckpoint
from ..formats.checkpoints import Checkpoint
from ..formats.events import Journal
from ..formats.files import write_json
from ..formats.launch import AGENT, LAUNCH, SEALED, Launch, sealed
from ..formats.model import DESCRIPTION, METRICS
from ..formats.redaction import redactor
from ..formats.spec import DATASET, SPEC
from . import program, setting_up
from .exchange import Exchange
from .failure import Failure
from .journals import Publisher, Tail
from .meeting import Meeting, Seat, interface_with
from .primary import Primary
from .training import Training

_POLL_SECONDS = 0.1
# Databricks keeps its large disk here.
_LARGE_DISK = Path("/local_disk0")


def run_replica(job_folder: Path, seat: Seat, pad: str) -> bool:
    """Returns whether it has succeeded."""
    parent = _LARGE_DISK if _LARGE_DISK.is_dir() else None
    with tempfile.TemporaryDirectory(prefix="gpuflow-", dir=parent) as folder:
        return _Replica(Exchange(job_folder), seat, Path(folder), pad).run()


class _Replica:
    def __init__(self, exchange: Exchange, seat: Seat, folder: Path, pad: str) -> None:
        self._exchange, self._seat, self._folder = exchange, seat, folder
        self._launch = Launch.load(Path(exchange.url(f"{exchange.job}/{LAUNCH}")).read_bytes())
        self._role, self._journal = self._launch.roles[seat.number], Journal(folder)
        self._training, self._evaluation = folder / "attempt-1", folder / "attempt-2"
        self._meeting = Meeting(seat, len(self._launch.roles))
        self._primary = None if seat.number else Primary(exchange, self._launch, self._note)
        hidden = exchange.read(f"{exchange.job}/{SEALED}")
        self._secrets = json.loads(sealed(hidden, bytes.fromhex(pad))) if hidden else {}
        self._known = {words.FOLDER: str(folder)}
        self._gpus: list[str] = []

    def run(self) -> bool:
        folders = [self._folder, self._training, self._evaluation]
        publisher = Publisher(self._exchange, self._role.name, folders)
        try:
            with suppress(ValueError):
                signal.signal(signal.SIGTERM, _stopped)
            self._note("Started")
            self._work()
        except Exception as error:
            failure = error if isinstance(error, Failure) else _unforeseen(error)
            text = redactor(self._secrets.values())(str(failure))
            self._journal.write("failed", text=text, cause=failure.cause)
            # For the platform's own log.
            print(text or "Training has failed: see gpuflow's log.", flush=True)
            return False
        finally:
            program.end_all(self._folder)
            publisher.close()
        return True

    def _work(self) -> None:
        exchange, launch, folder = self._exchange, self._launch, self._folder
        exchange.download(f"{exchange.job}/{AGENT}", folder / AGENT)
        python = setting_up.build_python(exchange, launch, folder, launch.env | self._secrets)
        gpus = setting_up.check_machine(launch, self._role, python, folder)
        setting_up.fetch_inputs(exchange, self._role, folder)
        setting_up.fetch_champion(exchange, launch, folder)
        terms = self._meeting.hold(self._decide)
        addresses, self._gpus = self._meeting.addresses, [gpu["uuid"] for gpu in gpus]
        self._known |= {
            words.PYTHON: python,
            words.ADDRESSES: ",".join(addresses),
            words.MASTER_ADDR: addresses[0],
            words.MASTER_PORT: str(terms["port"]),
        }
        self._journal.write("ready", address=addresses[self._seat.number], gpus=gpus)
        if not terms["has_model"]:
            self._train(terms["checkpoint"])
        if self._primary and launch.evaluation:
            self._evaluate(self._primary, launch.evaluation)

    def _decide(self) -> dict[str, Any]:
        assert self._primary is not None
        has_model = self._primary.has_model
        chosen = None if has_model else self._primary.choose_checkpoint()
        checkpoint = chosen and (chosen.folder, chosen.checkpoint.dump().decode())
        return {"port": free_port(), "has_model": has_model, "checkpoint": checkpoint}

    def _train(self, chosen: list[str] | None) -> None:
        attempt, number = self._training, self._seat.number
        generation = (
            StoredCheckpoint(chosen[0], Checkpoint.load(chosen[1].encode())) if chosen else None
        )
        attempt.mkdir()
        restored = setting_up.restore(self._exchange, self._launch, number, generation, attempt)
        if spec := self._role.program["spec"]:
            write_json(attempt / SPEC, program.filled(spec, self._known) | restored)
            self._exchange.download(self._exchange.of_run(DATASET), attempt / DATASET)
        self._start(attempt, self._role.program)
        training = Training(self._exchange, self._launch, number, attempt, self._meeting)
        if self._primary:
            training.follow_as_primary(self._primary)
        else:
            training.follow_as_worker()

    def _evaluate(self, primary: Primary, evaluation: dict[str, Any]) -> None:
        """What the script writes or changes in the output folder joins the stored model."""
        output, model = self._folder / "output", Path(self._exchange.url(primary.model_key("")))
        shutil.copytree(model, output, copy_function=shutil.copyfile, dirs_exist_ok=True)
        for name in (DESCRIPTION, METRICS):
            (output / name).unlink(missing_ok=True)
        before = list_files(str(output))
        self._start(self._evaluation, evaluation)
        while is_alive(str(self._evaluation)):
            if time.time() > self._launch.stop_at:
                raise Failure("", "limit")
            time.sleep(_POLL_SECONDS)
        ends = [event for event in Tail(self._evaluation).new_events() if event["kind"] == "ended"]
        if not ends or ends[-1]["code"]:
            raise Failure("", "passing")
        after = list_files(str(output))
        if METRICS not in after:
            raise Failure(f"evaluate.script did not write {METRICS} in $GPUFLOW_OUTPUT_DIR")
        for name, _ in after.items() - before.items():
            kept_as = f"{self._role.name}/{name}" if name == DESCRIPTION else name
            self._exchange.upload(output / name, primary.model_key(kept_as))

    def _start(self, attempt: Path, wanted: dict[str, Any]) -> None:
        number, python = self._seat.number, self._known[words.PYTHON]
        address, processes = self._meeting.addresses[number], self._role.gpus or 1
        defaults = {
            "PATH": f"{posixpath.dirname(python)}:{os.environ.get('PATH', os.defpath)}",
            "PYTHONUNBUFFERED": "1",
            "CUDA_VISIBLE_DEVICES": ",".join(self._gpus),
        }
        if interface := interface_with(address):
            defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
        if not self._gpus or processes > 1:
            cores = len(os.sched_getaffinity(0)) // self._meeting.addresses.count(address)
            defaults["OMP_NUM_THREADS"] = str(max(1, cores // processes))
        ready = program.filled(wanted, self._known)
        ready["env"] = defaults | self._launch.env | ready["env"]
        if ready["per_rank"]:
            place = len(self._launch.roles), number, processes, address
            ready = program.under_torchrun(ready, attempt, self._known, place)
        program.start(python, attempt, ready, self._secrets, self._gpus)

    def _note(self, text: str) -> None:
        self._journal.write("note", text=text)


def _stopped(*_: object) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise Failure("The platform has stopped it", "passing")


def _unforeseen(error: Exception) -> Failure:
    # A mounted bucket reports a passing fault of its service as an I/O error.
    is_passing = isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE)
    return Failure(traceback.format_exc(), "passing" if is_passing else "lasting")
