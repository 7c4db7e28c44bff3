"""Reboots the nodes that need it, and proves that all of them can train."""

from typing import Any

from gpuflow.core.progress import note
from gpuflow.core.run.record import RunRecord
from gpuflow.core.units import count
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.setup.install import Installer
from gpuflow.infra.setup.reuse import mark_set_up
from gpuflow.infra.setup.verify import take_findings, verify
from gpuflow.tasks.stage import UNDERWAY, stage
from gpuflow.tasks.train import follow_training


@stage("reboot_and_verify")
def reboot_and_verify(context: RunContext) -> None:
    run, cluster = context.run, context.cluster
    nodes, setups, follower = cluster.nodes, cluster.record.setups, cluster.follower
    if not nodes and not cluster.is_joined:
        # A scheduler's runners check their own nodes.
        follow_training(context, until="verified")
        checked = (each["checked"] for each in follower.latest.values() if "checked" in each)
        _take_reports(run.record, next(checked, {"nodes": []})["nodes"])
    elif follower.is_following:
        note(UNDERWAY)
    elif cluster.has_only_verified_nodes:
        note(f"Verified already. {take_findings(run.record, nodes, setups)}")
    elif all(node.name in setups and setups[node.name].made_from for node in nodes):
        note(f"Verified by an earlier run. {take_findings(run.record, nodes, setups)}")
    else:
        context.wait(Installer(run, nodes, setups, context.secrets).reboot())
        context.wait(verify(run, nodes, setups, follower, context.secrets))
        if cluster.record.warmth:
            mark_set_up(run, nodes, setups)
    cluster.note_verified(nodes)


def _take_reports(record: RunRecord, reports: list[dict[str, Any]]) -> None:
    for node, report in zip(record.nodes, reports, strict=False):
        node.address, node.gpus = report["address"], [gpu["name"] for gpu in report["gpus"]]
        has = f"{len(node.gpus)} x {node.gpus[0]}, checked" if node.gpus else "no GPU is asked for"
        note(f"{node.name} at {node.address}: {has}")
    if not reports:
        note("Nothing was checked: this job has no runner that reports")
        return
    processes = count(sum(len(node.gpus) or 1 for node in record.nodes), "process")
    note(f"Training on the {'GPU' if record.device == 'cuda' else 'CPU'}, in {processes}")
