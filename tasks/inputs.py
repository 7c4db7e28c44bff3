"""Pins a job's inputs for a run."""

from __future__ import annotations

from gpuflow.core.errors import BadInput
from gpuflow.core.job.schema import Job
from gpuflow.core.progress import note
from gpuflow.core.store import Store
from gpuflow.core.units import count, size
from gpuflow.data.pinning import Pin, pin_input
from gpuflow.tasks.base_model import with_hub_access
from gpuflow.tasks.secrets import HF_TOKEN


def pin_inputs(job: Job, store: Store, secrets: dict[str, str]) -> tuple[Job, list[Pin]]:
    """Return the job, with what its nodes need for the Hub, and its inputs."""
    nodes, pins = max(target.node_count for target in job.targets().values()), []
    for name, given in job.inputs.items():
        pins.append(pin := pin_input(name, given, store, secrets.get(HF_TOKEN)))
        own, files = pin.input, count(pin.input.files, "file")
        note(f"{own.field}: {files} ({size(own.size)}) from {own.source}, version {own.version}")
        if own.is_shared and own.files < nodes and not own.shares_members:
            raise BadInput(
                f"{own.field}.each_node: {files} cannot be shared among {nodes} nodes. Split it "
                "into more files, or give each node all."
            )
    if any(pin.input.origin == "hub" for pin in pins):
        job = with_hub_access(job, any(pin.needs_token for pin in pins))
    return job, pins
