"""`gpuflow models` and `gpuflow promote`."""

from __future__ import annotations

import sys
from typing import Annotated, Any

import typer

from gpuflow.cli.terminal import JsonOption, StoreOption, console, print_json, silence_prefect, tell
from gpuflow.core.errors import BadInput
from gpuflow.core.registry.versions import Version, Versions
from gpuflow.core.store import Store, open_store

_SHOWN_METRICS = 5


def models(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A job's name.")],
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List a job's model versions, newest first."""
    from gpuflow.cli.report import table

    opened = open_store(store)
    versions = Versions.of_known_job(opened, name)
    promoted, known = [each.version for each in versions.promotions()], versions.all()
    standings = dict.fromkeys(promoted, "former") | dict.fromkeys(promoted[-1:], "champion")
    listed = [_facts(opened, v) | {"standing": standings.get(v.version, "rejected")} for v in known]
    if as_json:
        print_json({"name": name, "champion": next(reversed(promoted), None), "versions": listed})
        return
    metrics = list(dict.fromkeys(key for each in known for key in each.metrics))[:_SHOWN_METRICS]
    rows = (
        [
            f"{name}@{each.version}",
            facts["standing"],
            f"{each.created_at.astimezone():%Y-%m-%d %H:%M}",
            each.run_id,
            *(each.metrics.get(key, "") for key in metrics),
        ]
        for each, facts in zip(known, listed, strict=True)
    )
    console(sys.stdout).print(table(["version", "standing", "made", "run", *metrics], rows, 4))


def promote(
    reference: Annotated[str, typer.Argument(metavar="NAME@VERSION", help="As in mnist@3.")],
    store: StoreOption = None,
) -> None:
    """Make a version the champion, whatever the gate said. An older one rolls back."""
    if "@" not in reference:
        raise BadInput(f"Name a version, as in {reference}@1. `gpuflow models` lists them.")
    opened = open_store(store)
    versions, version = find_version(opened, reference)
    while (last := versions.last_promotion()) is None or last.version != version.version:
        if versions.promote(version.version, after=last, by="hand"):
            before = f", in place of version {last.version}" if last else ""
            print(text := f"{reference} is the champion{before}", flush=True)
            _emit_promoted(versions.name, text, _facts(opened, version))
            return
    print(f"{reference} is the champion already")


def find_version(store: Store, reference: str) -> tuple[Versions, Version]:
    """NAME@VERSION, or NAME for the champion. Its model is there."""
    name, at, number = reference.partition("@")
    versions = Versions.of_known_job(store, name)
    if at and not number.isdecimal():
        raise BadInput(f"{reference}: a version is a number, as in {name}@1")
    if (version := versions.get(int(number)) if at else versions.champion()) is None:
        raise BadInput(f"{name} has no champion, as no model has passed its gate. Name a version.")
    versions.require_model(version)
    return versions, version


def _facts(store: Store, version: Version) -> dict[str, Any]:
    shown = {"version", "run_id", "created_at", "metrics", "data_version"}
    return version.model_dump(mode="json", include=shown) | {"model": store.url(version.folder)}


def _emit_promoted(name: str, text: str, facts: dict[str, Any]) -> None:
    """Whatever follows a promotion by the gate should follow a roll-back too."""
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
