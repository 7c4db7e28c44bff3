"""Puts the simulation's stand-ins at the edges of the real code, and plays seeds."""

import gc
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from gpuflow.core import clock
from gpuflow.core.run.cluster import NodeSetup
from gpuflow.infra.lifecycle import watchdog
from gpuflow.infra.pulumi.resources import Resource
from gpuflow.infra.targets import registry
from gpuflow.infra.targets.machines import aws, azure, runpod
from gpuflow.infra.targets.machines.cloud.backend import CloudBackend
from gpuflow.infra.targets.schedulers import vertex
from gpuflow.infra.targets.schedulers.managed.backend import PlatformBackend
from gpuflow.tasks.recording_engine import RecordingEngine
from support.simulation import vendor
from support.simulation.ssh import SshNode
from support.simulation.world import World


@dataclass(frozen=True)
class _ProcessId:
    host: str
    pid: int

    @classmethod
    def own(cls):
        return cls("here", clock.current().pid)

    def is_provably_dead(self):
        return SshNode.world.shares_host and not SshNode.world.processes[self.pid].is_alive


class _Watchdog:
    def __init__(self, run, until, *cluster):
        process = SshNode.world.start(
            "watchdog", lambda: watchdog.main("", run.id, until, *cluster)
        )
        owner = clock.current()
        self.kill = lambda: owner.require_alive() or process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


async def _install_software(run, nodes, node, secrets, backend):
    node.require_link()
    return NodeSetup(python="python", cores=1, has_torch=False)


async def _is_set_up(*_):
    return False


def _program(config, spec):
    kind = "runpod:pods:Pod" if config.kind == "runpod" else "pulumi:providers:any"
    # The boot script has been given the time at which a new machine ends itself.
    return [Resource(kind, "all", {"spec": spec, "timer": spec.boot_script.args[2]})]


def _request(config, submission):
    return {"tags": submission.tags, "folder": submission.folder.partition("/store/")[2]}


@contextmanager
def _old_objects_frozen():
    # Each seed leaves cycles, and the collector would search all imported libraries for them.
    gc.freeze()
    try:
        yield
    finally:
        # Otherwise the next batch would freeze this one's garbage, whose tasks slow asyncio down.
        gc.collect()
        gc.unfreeze()


@contextmanager
def simulating():
    """Yield a function that plays a seed, and returns its world."""

    def account(place):
        return vendor.Account(SshNode.world, place)

    def open_bucket(url, place):
        return SshNode.world.store_at(url)

    def play(seed, faults=None):
        SshNode.world = world = World(seed, faults)
        try:
            world.play()
        except Exception as error:
            error.add_note("\n".join([f"Seed {seed}:", *world.lines]))
            raise
        return world

    def nothing(*_, **__):
        return None

    key = SimpleNamespace(convert_to_public=nothing)
    keys = SimpleNamespace(login_public="key", host_private="", login=key, host=key)
    own = {"account": account, "errors": vendor.ERRORS, "needs": ()}
    edges = {
        "core.run.lease.ProcessId": _ProcessId,
        "core.run.checkpoints.has_checksum": lambda path, _: path.exists(),
        "infra.targets.mirror.in_parallel": lambda work, items: list(map(work, items)),
        "infra.lifecycle.watchdog._start": _Watchdog,
        "infra.lifecycle.watchdog.open_store": lambda _: SshNode.world.store,
        "infra.setup.install.install_software": _install_software,
        "infra.targets.billing.resources.Stack": lambda *_: vendor.Stack(SshNode.world),
        "infra.targets.billing.resources.passphrase": nothing,
        "infra.targets.machines.cloud.target.SshNode": SshNode,
        "infra.targets.machines.cloud.target.derive_keys": lambda *_: keys,
        "infra.targets.machines.cloud.target.passphrase": nothing,
        "tasks.evaluate.attach_scores": nothing,
        "tasks.install_drivers.is_set_up": _is_set_up,
        "tasks.prefect_engine.PrefectEngine": lambda: RecordingEngine(nothing),
        "tasks.stage._BACKOFF_SECONDS": [1],
        "tasks.reaping._close_flow_run": nothing,
        "tasks.ownership.progress_bar": nullcontext,
        "tasks.ownership.uninterrupted": nullcontext,
        "tasks.reaping.open_store": lambda _: SshNode.world.store,
        "tasks.reporting.attach_summary": nothing,
        "core.report.page.render": lambda _: "",
    }
    with pytest.MonkeyPatch.context() as patch, _old_objects_frozen():
        for name, stand_in in edges.items():
            patch.setattr(f"gpuflow.{name}", stand_in)
        for real in (aws.CLOUD, azure.CLOUD, runpod.CLOUD):
            cloud = replace(real, program=_program, open_bucket=open_bucket, **own)
            patch.setitem(registry.BACKENDS, real.kind, CloudBackend(cloud))
        platform = replace(vertex.PLATFORM, request=_request, **own)
        patch.setitem(registry.BACKENDS, "vertex", PlatformBackend(platform))
        yield play
