"""Implements `gpuflow predict`."""

from __future__ import annotations

import csv
import re
import sys
from typing import Annotated, Any

import typer

from gpuflow.cli.download import ModelArgument
from gpuflow.cli.prediction import predictions
from gpuflow.cli.terminal import JsonOption, SetOption, StoreOption, print_json, telling_notes
from gpuflow.core.job.document import parse_assignments

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# A language model's answer keeps its line breaks and tabs.
_CONTROL_IN_ANSWERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A number, or a bare sign.
_HARMLESS = re.compile(r"[-+]+|[-+](\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


def predict(
    model: ModelArgument,
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Images, tables, arrays, prompts or folders."),
    ],
    store: StoreOption = None,
    as_json: JsonOption = False,
    skip_unreadable: Annotated[
        bool, typer.Option("--skip-unreadable", help="Name such files, and go on.")
    ] = False,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add the probability of each class.")
    ] = False,
    threshold: Annotated[
        float | None,
        typer.Option(
            "--threshold",
            metavar="P",
            help="Of two classes, answer with the true or rarer one from this probability on.",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            "--keep", metavar="COLUMN", help="Copy a column, such as an id. May be repeated."
        ),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option("--max-tokens", metavar="N", help="The longest answer. Default: 512."),
    ] = None,
    assignments: SetOption = None,
) -> None:
    """Predict with a trained model. Prints CSV: input, row, and a label or an answer."""
    skipped: list[str] | None = [] if skip_unreadable else None
    answers = predictions(
        model,
        inputs,
        store=store,
        probabilities=probabilities,
        threshold=threshold,
        keep=keep or (),
        overrides=parse_assignments(assignments or []),
        max_tokens=max_tokens,
        skipped=skipped,
    )
    with telling_notes():
        if as_json:
            found = {"predictions": list(answers)}
            print_json(found if skipped is None else found | {"skipped": skipped})
            return
        writer = csv.writer(sys.stdout, lineterminator="\n")
        for number, answer in enumerate(answers):
            by_class = answer.pop("probabilities", {})
            if not number:
                writer.writerow(
                    map(_inert, [*answer, *(f"probability_{name}" for name in by_class)])
                )
            control = _CONTROL_IN_ANSWERS if "finished" in answer else _CONTROL
            writer.writerow(_inert(v, control) for v in [*answer.values(), *by_class.values()])


def _inert(value: Any, control: re.Pattern[str] = _CONTROL) -> Any:
    """Escape text that a spreadsheet or a terminal would otherwise run."""
    if not isinstance(value, str):
        return value
    text = control.sub(lambda found: f"\\x{ord(found[0]):02x}", value)
    is_formula = text.lstrip().startswith(tuple("=+-@")) and not _HARMLESS.fullmatch(text)
    return ("'" if is_formula else "") + text
