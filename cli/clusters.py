"""Implements `gpuflow clusters` and `shell`."""

from __future__ import annotations

import asyncio
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from gpuflow.cli.terminal import JsonOption, StoreOption, console, print_json, tell
from gpuflow.core.errors import BadInput
from gpuflow.core.progress import listening
from gpuflow.core.run.cluster import ClusterRecord, cluster_ids, find_cluster
from gpuflow.core.run.lease import current_claim
from gpuflow.core.run.log import LineWriter
from gpuflow.core.run.record import find_record, load_record
from gpuflow.core.store import Store, keys, open_existing_store, open_store
from gpuflow.core.units import dollars, duration
from gpuflow.training.formats.files import FormatError, NewerFormatError

_REMEDIES = {"abandoned": "abandoned: reap it", "expired": "expired: reap what is left"}


def clusters(store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List all that is up now, with its run, its cost so far and its deadline."""
    from gpuflow.cli.report import table

    opened = open_existing_store(store)
    found = [(each, _facts(opened, each)) for each in _all_clusters(opened)]
    if as_json:
        print_json({"clusters": [facts for _, facts in found]})
        return
    if not found:
        print(f"Nothing is up in {opened.location}")
        return
    header = "cluster", "state", "run", "target", "an hour", "so far", "ends in"
    rows = (
        (
            *(each.id, _REMEDIES.get(facts["state"], facts["state"]), each.run_id),
            " ".join(filter(None, (each.kind, each.zone, facts["machine"]))),
            *(
                "?" if facts[key] is None else dollars(facts[key])
                for key in ("hourly_cost", "cost")
            ),
            duration(max(each.seconds_left, 0)) if each.deadline else "",
        )
        for each, facts in found
    )
    console(sys.stdout).print(table(header, rows, 4))


def shell(
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or a cluster's.")],
    node: Annotated[
        str | None, typer.Argument(metavar="[NODE]", help="A name or a number. Default: 0.")
    ] = None,
    store: StoreOption = None,
    forward: Annotated[
        list[str] | None,
        typer.Option(metavar="[LOCAL:]PORT", help="Lead a port here to one on the node."),
    ] = None,
) -> None:
    """Open a shell on a node, in the job's folder and environment."""
    from gpuflow.infra.lifecycle.execute import open_shell

    opened, ports = open_store(store), dict(map(_ports, forward or ()))
    if keys.is_warm_cluster(run_id):
        if (cluster := find_cluster(opened, run_id)) is None:
            raise BadInput(f"There is no cluster {run_id} in {opened.location}")
        run_id = cluster.run_id
    with listening(LineWriter(tell)):
        code = asyncio.run(open_shell(opened, load_record(opened, run_id), node, ports))
    raise typer.Exit(code)


def _ports(text: str) -> tuple[int, int]:
    ports = text.split(":")
    if len(ports) > 2 or not all(each.isdecimal() and 0 < int(each) < 65536 for each in ports):
        raise BadInput(f"--forward: should be a port such as 6006, or LOCAL:PORT, not {text}")
    return int(ports[0]), int(ports[-1])


def _all_clusters(store: Store) -> list[ClusterRecord]:
    found = []
    for name in cluster_ids(store):
        try:
            found.append(find_cluster(store, name))
        except (FormatError, NewerFormatError) as error:
            tell(f"Warning: {error}")
    return sorted(filter(None, found), key=lambda each: each.began_at or 0, reverse=True)


def _facts(store: Store, cluster: ClusterRecord) -> dict[str, Any]:
    return {
        "id": cluster.id,
        "state": _state(store, cluster),
        "run_id": None if cluster.is_idle else cluster.run_id,
        "last_run_id": cluster.run_id,
        "target": cluster.kind,
        "zone": cluster.zone,
        "machine": cluster.settings.get("machine"),
        "hourly_cost": cluster.hourly_cost,
        "cost": 0 if cluster.hourly_cost == 0 else cluster.cost_so_far(),
        "deadline": cluster.deadline and datetime.fromtimestamp(cluster.deadline, UTC).isoformat(),
    }


def _state(store: Store, cluster: ClusterRecord) -> str:
    if cluster.seconds_left <= 0:
        return "expired"
    if cluster.is_idle:
        return "idle"
    if (claim := current_claim(store, cluster.run_id)[1]) and claim.is_live():
        return "kept" if claim.outlives_holder else "busy"
    with suppress(FormatError, NewerFormatError):
        if (run := find_record(store, cluster.run_id)) and run.detached and run.status == "running":
            return "busy"
    return "abandoned"
