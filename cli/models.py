"""Implements `gpuflow models` and `gpuflow promote`."""

from __future__ import annotations

import socket
import sys
from datetime import datetime
from typing import Annotated, Any

import psutil
import typer

from gpuflow.cli.terminal import JsonOption, StoreOption, console, print_json, silence_prefect, tell
from gpuflow.core.errors import BadInput
from gpuflow.core.registry.versions import Promotion, Version, Versions
from gpuflow.core.report.words import failed_checks
from gpuflow.core.run.record import find_record
from gpuflow.core.run.run import Run
from gpuflow.core.store import Store, keys, open_existing_store, open_store

_SHOWN_METRICS = 5


def models(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A job's name.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List a job's model versions and promotions, or every job with its champion."""
    opened = open_existing_store(store)
    if name is None:
        _list_jobs(opened, as_json)
    else:
        _list_versions(opened, Versions.of_known_job(opened, name), as_json)


def _list_jobs(store: Store, as_json: bool) -> None:
    from gpuflow.cli.report import table

    listed, rows = [], []
    for name in sorted(store.children(keys.MODELS)):
        versions = Versions(store, name)
        if not (newest := versions.newest_number()):
            continue
        last = versions.last_promotion()
        metrics = versions.get(last.version).metrics if last else {}
        listed.append({"name": name, **_champion(last), "versions": newest, "metrics": metrics})
        champion = f"{name}@{last.version}{', pinned' if last.pinned else ''}" if last else "none"
        score = next((f"{key} {value:.4f}" for key, value in metrics.items()), "")
        rows.append([name, champion, _when(last.at) if last else "", score, newest])
    if as_json:
        print_json({"models": listed})
    elif rows:
        console(sys.stdout).print(table(["job", "champion", "since", "score", "versions"], rows, 4))
    else:
        print(f"There are no models in {store.location}")


def _list_versions(store: Store, versions: Versions, as_json: bool) -> None:
    from gpuflow.cli.report import table

    name, promotions, known = versions.name, versions.promotions(), versions.all()
    promoted = [each.version for each in promotions]
    standings = dict.fromkeys(promoted, "former") | dict.fromkeys(promoted[-1:], "champion")
    listed = [
        _facts(store, each) | {"standing": standings.get(each.version) or _unpromoted(store, each)}
        for each in known
    ]
    if as_json:
        history = [each.model_dump(mode="json") for each in reversed(promotions)]
        champion = _champion(promotions[-1] if promotions else None)
        print_json({"name": name, **champion, "versions": listed, "promotions": history})
        return
    metrics = list(dict.fromkeys(key for each in known for key in each.metrics))[:_SHOWN_METRICS]
    rows = (
        [
            f"{name}@{each.version}",
            facts["standing"],
            _when(each.created_at),
            each.run_id,
            *(each.metrics.get(key, "") for key in metrics),
        ]
        for each, facts in zip(known, listed, strict=True)
    )
    (out := console(sys.stdout)).print(
        table(["version", "standing", "made", "run", *metrics], rows, 4)
    )
    if promotions:
        steps = (
            [
                f"to {p.version}{', pinned' if p.pinned else ''}",
                _when(p.at),
                p.who or f"by {p.by}",
                p.why or "",
            ]
            for p in reversed(promotions)
        )
        out.print()
        out.print(table(["promotion", "when", "who", "why"], steps, 4))


def promote(
    reference: Annotated[
        str, typer.Argument(metavar="NAME@VERSION", help="As in mnist@3, or a run's id.")
    ],
    store: StoreOption = None,
    pin: Annotated[
        bool, typer.Option("--pin", help="Keep it champion until the next promote.")
    ] = False,
    why: Annotated[str | None, typer.Option("--why", help="A reason, for the history.")] = None,
) -> None:
    """Make a version the champion, whatever the gate said. An older one rolls back."""
    opened = open_store(store)
    reference = reference if "@" in reference else _version_of_run(opened, reference)
    versions, version = find_version(opened, reference)
    record, who = (
        find_record(opened, version.run_id),
        f"{psutil.Process().username()}@{socket.gethostname()}",
    )
    failed = failed_checks(record) if record else []
    if failed:
        tell("\n  ".join([f"Warning: the gate has rejected {reference}", *failed]))
    if not versions.may_hold_model(version):
        tell(f"Warning: {reference} holds no weights")
    while True:
        last = versions.last_promotion()
        is_champion = last is not None and last.version == version.version
        if last and is_champion and last.pinned == pin:
            print(f"{reference} is the champion already")
            return
        usual = _usual_reason(last, version, bool(failed), pin)
        if versions.promote(version.version, last, "hand", who, why or usual, pin):
            break
    before = f", in place of version {last.version}" if last and not is_champion else ""
    pinning = ". It is pinned" if pin else (". It is no longer pinned" if is_champion else "")
    print(text := f"{reference} is the champion{before}{pinning}", flush=True)
    if last and last.version > version.version and not pin:
        tell("The next run that passes the gate will replace it. --pin prevents that.")
    if not is_champion:
        _emit_promoted(versions.name, text, _facts(opened, version))


def _version_of_run(store: Store, name: str) -> str:
    """Return NAME@VERSION. A sweep's trial that has not met the gate gets a version for this."""
    if (record := find_record(store, name)) is None:
        versions = Versions.of_known_job(store, name)
        raise BadInput(
            f"Name a version, as in {name}@{versions.newest_number()}. `gpuflow models {name}` "
            "lists them."
        )
    if record.version is None and not (record.sweep and record.status == "completed"):
        raise BadInput(f"The run {name} is {record.status}, and has no version to promote")
    if record.version is None:
        tell(
            f"Warning: {name} has not met the gate. `gpuflow resume {record.sweep}` judges the best"
        )
        from gpuflow.core.registry.gate import draft_version

        run = Run.take(store, name, "promote")
        with run.lease:
            run.record.version = Versions(store, record.name).add(draft_version(run)).version
            run.save()
        record = run.record
    return f"{record.name}@{record.version}"


def _usual_reason(last: Promotion | None, version: Version, was_rejected: bool, pin: bool) -> str:
    if last and last.version == version.version:
        return "pinned" if pin else "unpinned"
    if was_rejected:
        return "against the gate's verdict"
    return (
        f"a rollback from {last.version}" if last and last.version > version.version else "approved"
    )


def _unpromoted(store: Store, version: Version) -> str:
    record = find_record(store, version.run_id)
    return "held" if record and record.verdict and record.verdict.held else "rejected"


def _champion(last: Promotion | None) -> dict[str, Any]:
    return {"champion": last.version if last else None, "pinned": bool(last and last.pinned)}


def _when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def find_version(store: Store, reference: str) -> tuple[Versions, Version]:
    """Find NAME@VERSION, or NAME's champion. Raise if its model has been deleted."""
    name, at, number = reference.partition("@")
    versions = Versions.of_known_job(store, name)
    if at and not number.isdecimal():
        raise BadInput(f"{reference}: a version is a number, as in {name}@1")
    if (version := versions.get(int(number)) if at else versions.champion()) is None:
        raise BadInput(f"{name} has no champion, as no model has been promoted. Name a version.")
    versions.require_model(version)
    return versions, version


def _facts(store: Store, version: Version) -> dict[str, Any]:
    shown = {"version", "run_id", "created_at", "metrics", "data_version"}
    return version.model_dump(mode="json", include=shown) | {"model": store.url(version.folder)}


def _emit_promoted(name: str, text: str, facts: dict[str, Any]) -> None:
    """Emit the gate's `promoted` event, so that automations follow a roll-back too."""
    silence_prefect()
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from gpuflow.flows.api import existing_api
    from gpuflow.tasks import reporting

    try:
        url = existing_api()
    except BadInput as error:
        tell(f"Warning: no event was sent. {error}")
        return
    if url:
        with temporary_settings({PREFECT_API_URL: url}):
            reporting.tell("promoted", name, text, facts, None)
