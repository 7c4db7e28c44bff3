"""A node's supplies, in this process."""

from dataclasses import replace

from gpuflow.core.job.inputs import Input
from gpuflow.data.pinning import pin_input
from gpuflow.infra.attempts.launch import launch_for
from gpuflow.infra.attempts.read_access import _read_access
from gpuflow.infra.remote.commands import runner_archive
from gpuflow.training.formats.events import JournalTail
from gpuflow.training.formats.inputs import READ_ACCESS, listing_key
from gpuflow.training.runner.machine import NodeInfo
from gpuflow.training.runner.supplies import Supplies
from support.runs import made_up_run


def pinned_run(store, train=None, environment=None, **inputs):
    sections = {"data": {}, "train": train or {"command": "true"}, "environment": environment}
    run = made_up_run(store, sections)
    run.lease.release()
    for name, given in inputs.items():
        given = given if isinstance(given, dict) else {"source": given}
        pin = pin_input(name, Input(**given), store, None)
        store.write(listing_key(run.key("inputs"), name), pin.listing.dump())
        run.record.inputs.append(pin.input)
    return run


class Node:
    """Each has a new folder, as for a new run, and the caches of its `machine`."""

    def __init__(self, run, machine, rank=0, nodes=1, **changes):
        gpus = {f"node-{at}": 0 for at in range(nodes)}
        self.launch = launch = replace(launch_for(run, 1, "train", gpus), **changes)
        self.folder = folder = machine / "runs" / str(len(list(machine.glob("runs/*"))))
        (folder / "attempt-1").mkdir(parents=True)
        (folder / "runner.pyz").write_bytes(runner_archive())
        secrets = {READ_ACCESS: _read_access(run.store, launch)}
        self.host = NodeInfo(rank, "", 0, 0, str(folder), f"{machine}/cache/shards", secrets)
        self.host.tool_cache, self.host.addresses = f"{machine}/cache", ["127.0.0.1"] * nodes
        self.supplies = Supplies(launch, self.host, run.store, {})

    def fetch(self, name="a"):
        self.supplies.fetch_named_inputs()
        return self.path(name)

    def path(self, name):
        return type(self.folder)(self.host.input_paths[f"GPUFLOW_INPUT_{name.upper()}"])

    @property
    def said(self):
        events = JournalTail(self.folder / "attempt-1").new_events()
        return "\n".join(each.get("text", "") for each in events)


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_text() for each in files}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
