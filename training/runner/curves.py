"""Finds the metrics that the user's program logs or prints, and journals them as curves."""

from __future__ import annotations

import csv
import json
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ..formats.curves import MOST_CURVES, Curve, thinned
from ..formats.events import JOURNAL, Journal, redactor
from . import tensorboard
from .printed import PrintedMetrics

# In the attempt's folder.
METRICS_FILE = "metrics.jsonl"
_POLL_SECONDS = 1.0
# Searching a folder with very many files takes no more than this share of the time.
_BUSY_SHARE = 0.05
_STEPS = ("step", "global_step", "epoch")
# Keras writes the same tags in a folder for each of these.
_PARTS = ("train", "validation", "val", "test", "eval")
_LONGEST_NAME = 200
_MARK_BYTES = 64

Rows = Iterator[tuple[Any, dict[str, Any]]]


@dataclass
class _Position:
    """The place up to which a file has been read."""

    offset: int = 0
    # The bytes before the offset, which show whether the file has been written anew.
    mark: bytes = b""
    stamp: tuple[int, int] = (0, 0)


class CurveWatcher:
    def __init__(
        self,
        attempt: Path,
        folders: list[Path],
        secrets: Iterable[str] = (),
        patterns: dict[str, str] | None = None,
    ) -> None:
        """Start watching. Skip what the folders and the journal hold now, which is older."""
        offset = (attempt / JOURNAL).stat().st_size if patterns else 0
        self._printed = PrintedMetrics(attempt, patterns or {}, offset)
        self._journal, self._own, self._folders = Journal(attempt), attempt / METRICS_FILE, folders
        self._positions: dict[Path, _Position] = defaultdict(_Position)
        self._last_steps: dict[str, int] = {}
        self._said: set[str] = set()
        self._redact, self._not_finite = redactor(secrets), set[str]()
        for path, _ in self._files():
            self._read(path, _skip_all, {})

    def run(self, is_halted: threading.Event) -> None:
        is_last, pause = False, _POLL_SECONDS
        while not is_last:
            is_last, began = is_halted.wait(pause), time.monotonic()
            self.look()
            pause = max(_POLL_SECONDS, (time.monotonic() - began) / _BUSY_SHARE)

    def look(self) -> None:
        found: dict[str, Curve] = {}
        before = set(self._not_finite)
        for path, reader in self._files():
            self._read(path, reader, found)
        for step, values in self._printed.new_rows():
            for name, value in values.items() if math.isfinite(step or 0) else ():
                self._add(name, step, value, found)
        if self._not_finite != before:
            self._journal.tell("not_finite", names=sorted(self._not_finite))
        if found:
            self._journal.tell("curves", curves={name: thinned(found[name]) for name in found})

    def _files(self) -> Iterator[tuple[Path, Callable[[BinaryIO], Rows]]]:
        yield self._own, self._json_lines
        for parent, _, names in (each for top in self._folders for each in os.walk(top)):
            # Keras' other workers log into such a folder, and delete it before its end is read.
            if "/workertemp_" in parent:
                continue
            for name in sorted(names):
                if ".tfevents." in name:
                    yield Path(parent, name), _events
                elif reader := _READERS.get(name):
                    yield Path(parent, name), reader

    def _read(
        self, path: Path, reader: Callable[[BinaryIO], Rows], found: dict[str, Curve]
    ) -> None:
        position = self._positions[path]
        try:
            if (stamp := ((stat := path.stat()).st_size, stat.st_mtime_ns)) == position.stamp:
                return
            position.stamp = stamp
            with path.open("rb") as file:
                if _before(file, position.offset) != position.mark:
                    file.seek(0)
                for step, values in reader(file):
                    for name, value in values.items():
                        self._add(self._redact(name)[:_LONGEST_NAME], step, value, found)
                position.offset = file.tell()
                position.mark = _before(file, position.offset)
        except FileNotFoundError:
            return
        except (OSError, ValueError, TypeError, OverflowError, csv.Error) as error:
            self._say_once(str(path), f"No curve can be read from {path}: {error}")

    def _add(self, name: str, step: Any, value: Any, found: dict[str, Curve]) -> None:
        last = self._last_steps.get(name, -1)
        step = last + 1 if step is None else int(step)
        if name in _STEPS or type(value) not in (int, float) or step <= last:
            return
        if name not in self._last_steps and len(self._last_steps) >= MOST_CURVES:
            self._say_once("", f"Only {MOST_CURVES} curves are kept. {name} is the first left out")
        elif not math.isfinite(value):
            self._not_finite.add(name)
            self._say_once(name, f"{name} is {value} at step {step:,}, which its curve leaves out")
        else:
            self._last_steps[name] = step
            self._not_finite.discard(name)
            found.setdefault(name, []).append((step, float(value)))

    def _json_lines(self, file: BinaryIO) -> Rows:
        for line in filter(bytes.strip, _whole_lines(file)):
            try:
                step = _step_of(row := json.loads(line))
                yield None if step is None else int(step), row
            except (ValueError, TypeError, AttributeError, OverflowError):
                wanted = '{"step": 10, "loss": 0.4}'
                problem = f"A line of $GPUFLOW_METRICS_FILE is not like {wanted}, and is left out"
                self._say_once(METRICS_FILE, problem)

    def _say_once(self, subject: str, text: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self._journal.note(self._redact(text))


def _events(file: BinaryIO) -> Rows:
    folder = Path(file.name).parent.name
    prefix = f"{folder}/" if folder in _PARTS else ""
    for step, numbers in tensorboard.scalars(file):
        yield step, {prefix + tag: number for tag, number in numbers.items()}


def _trainer_state(file: BinaryIO) -> Rows:
    """Read the history that Hugging Face's Trainer writes whole with each save."""
    file.seek(0)
    try:
        history = dict(json.load(file)).get("log_history", ())
    except ValueError:
        # It is still being written.
        return
    for row in map(dict, history):
        # The summary at the end of training is no point of a curve.
        if "train_runtime" not in row:
            yield _step_of(row), row


def _metrics_csv(file: BinaryIO) -> Rows:
    """Read Lightning's metrics.csv, in which a row's absent metrics are empty cells."""
    offset, _, header = file.tell(), file.seek(0), next(_whole_lines(file), b"")
    file.seek(max(offset, len(header)))
    names = next(csv.reader([header.decode("utf-8-sig")]), [])
    for cells in csv.reader(line.decode() for line in _whole_lines(file)):
        row = {name: _number(cell) for name, cell in zip(names, cells, strict=False)}
        # With no step, it is some other table of that name.
        if (step := _step_of(row)) is not None:
            yield step, row


_READERS = {"trainer_state.json": _trainer_state, "metrics.csv": _metrics_csv}


def _skip_all(file: BinaryIO) -> Rows:
    file.seek(0, os.SEEK_END)
    return iter(())


def _before(file: BinaryIO, offset: int) -> bytes:
    file.seek(start := max(0, offset - _MARK_BYTES))
    return file.read(offset - start)


def _whole_lines(file: BinaryIO) -> Iterator[bytes]:
    while (line := file.readline()).endswith(b"\n"):
        yield line
    file.seek(-len(line), os.SEEK_CUR)


def _step_of(row: dict[str, Any]) -> Any:
    return next((row[name] for name in _STEPS if row.get(name) is not None), None)


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None
