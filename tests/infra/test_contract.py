"""What every target does alike. A new one is tested here once `Case` can describe it."""

import asyncio
import json
import sys
import time
import uuid
from contextlib import closing
from pathlib import Path

import pytest

from gpuflow.core import GpuflowError
from gpuflow.core.job.schema import job_from
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.run.cluster import ClusterRecord, NodeSetup
from gpuflow.core.store import keys, open_store
from gpuflow.data.bundle import CodeBundle, packed_inputs
from gpuflow.infra.attempts.follow import Follower
from gpuflow.infra.attempts.launch import next_launch
from gpuflow.infra.remote.commands import put_runner
from gpuflow.infra.targets.base import Owner
from gpuflow.infra.targets.completion import with_machines
from gpuflow.infra.targets.registry import BACKENDS
from support.hosts import L4
from support.runs import made_up_run
from support.wheels import write_fickle_source

pytestmark = pytest.mark.slow
QUEUES = ("kubernetes", "slurm")
WORK = """
    rank=$GPUFLOW_NODE_RANK
    cat "$GPUFLOW_DATA_DIR"/* > "$GPUFLOW_OUTPUT_DIR/seen-$rank"
    echo "$GPUFLOW_NODE_ADDRS" > "$GPUFLOW_OUTPUT_DIR/peers"
    echo state > "$GPUFLOW_CHECKPOINT_DIR/state-$rank"
    setsid -f sleep 600 >/dev/null 2>&1
"""
EVALUATION = """
import json, os, pathlib
output = pathlib.Path(os.environ["GPUFLOW_OUTPUT_DIR"])
(output / "metrics.json").write_text(json.dumps({"nodes": len(list(output.glob("seen-*")))}))
"""


class Case:
    """A target's test bed, and what there is of a run on it."""

    def __init__(self, kind, request):
        self.kind, self._get, self._theirs = kind, request.getfixturevalue, []
        self.is_queue, self.is_platform = kind in QUEUES, kind in ("vertex", "databricks")
        self.is_rented = kind not in ("local", "ssh", *QUEUES)
        self.is_scheduler = self.is_queue or self.is_platform
        self._earlier_jobs = self._get(kind).submitted() if self.is_queue else set()
        # A second Databricks node would need Spark, which has a test of its own.
        self.nodes = 1 if kind == "databricks" else 2

    def sections(self, in_their_network=False):
        if self.kind == "kubernetes":
            return self._get("kubernetes").sections(uuid.uuid4().hex, nodes=self.nodes)
        if self.kind == "slurm":
            slurm = self._get("slurm")
            if not in_their_network:
                return {"target": slurm.target(nodes=self.nodes)}
            self._get("monkeypatch").setenv("SLURM_CONF", slurm.environment["SLURM_CONF"])
            return slurm.as_login_node(nodes=self.nodes)
        if not self.is_scheduler:
            return {"target": self._machines(in_their_network)}
        self._get("monkeypatch").setattr("gpuflow.core.store.bucket.BucketStore.poll_seconds", 0.5)
        target = self._get("cloud").target(self.kind, nodes=self.nodes)
        return {"target": target, "store": "gs://bucket/ours", "environment": {}}

    def _machines(self, in_their_network):
        if self.kind == "local":
            return {"nodes": 2}
        if self.kind == "ssh":
            self._get("network").add(2, gpus=[L4])
            return self._get("network").target(allow_install=True, allow_reboot=True)
        cloud = self._get("cloud")
        target = cloud.target(self.kind, gpu=True, groups=[{"name": "worker"}])
        if not in_their_network:
            return target | ({} if self.kind == "oci" else {"reservation": True})
        subnet = cloud.apis[self.kind].existing_subnet(cloud)
        self._theirs = list(cloud.left)
        return target | {"network": {"subnet": subnet, "private": True}, "allow_from": []}

    @property
    def jobs(self):
        if self.is_queue:
            return list(self._get(self.kind).submitted() - self._earlier_jobs)
        return self._get("cloud").jobs if self.is_rented else []

    def shared_folder(self, sections):
        """One that all nodes see: its path here, and there."""
        if self.kind == "kubernetes":
            return Path(sections["store"]), "/gpuflow/store"
        if self.kind == "local":
            return (self._get("tmp_path"),) * 2
        return self._get("slurm" if self.kind == "slurm" else "network").shared, "/shared"

    def left(self):
        if self.is_queue:
            return self._get(self.kind).left()
        if self.kind == "local":
            return list(self._get("home").glob("nodes/*"))
        if self.kind == "ssh":
            hosts = self._get("network").hosts
            return [
                each for host in hosts for each in (*host.ours.glob("runs/*"), *host.processes())
            ]
        assert all(each.state == "running" and not each.tags for each in self._theirs)
        return [each for each in self._get("cloud").left if each not in self._theirs]


@pytest.fixture(params=BACKENDS)
def case(request):
    return Case(request.param, request)


def test_the_whole_flow_runs_and_leaves_nothing(case, run_on, said, tmp_path):
    (tmp_path / "data").write_text("content")
    (tmp_path / "work/score.py").write_text(EVALUATION)
    sections = case.sections() | {"evaluate": {"script": str(tmp_path / "work/score.py")}}
    result = run_on(command=WORK, data={"source": str(tmp_path / "data")}, **sections)

    assert (result.status, result.torn_down) == ("completed", True)
    assert (result.metrics, len(result.stages)) == ({"nodes": case.nodes}, 8)
    store, folder = open_store(sections.get("store")), keys.of_run(result.run_id, keys.MODEL)
    model = {name: store.read(f"{folder}/{name}").decode() for name in store.sizes(folder)}
    assert [model[f"seen-{rank}"] for rank in range(case.nodes)] == ["content"] * case.nodes
    assert model["peers"].strip() == ",".join(node.address for node in result.nodes)
    saved = Checkpoints(store, result.run_id).newest_complete().checkpoint.files
    assert [file.path for file in saved] == [f"state-{rank}" for rank in range(case.nodes)]
    assert said.has("rebooted; the driver") == (case.kind != "local" and not case.is_scheduler)
    assert (result.cost > 0, bool(result.job_id)) == (case.is_rented, case.is_scheduler)
    assert bool(result.nodes[0].cloud_id) == (case.is_rented and not case.is_scheduler)
    assert not said.has("destroy failed")
    assert (case.left(), store.children(keys.CLUSTERS)) == ([], [])


@pytest.mark.parametrize(
    "case",
    [pytest.param(k, marks=[pytest.mark.long] * (k in ("gcp", "oci", *QUEUES))) for k in BACKENDS],
    indirect=True,
)
def test_another_process_follows_cancels_and_tears_down_from_the_record_alone(case, document):
    command = 'echo 1 >"$GPUFLOW_CHECKPOINT_DIR/state"; sleep 600'
    sections = document(command=command, **case.sections(in_their_network=True))
    job, backend, saves = with_machines(job_from(sections)), BACKENDS[case.kind], []
    store = open_store(job.store)
    run = made_up_run(store, sections | {"data": {}})
    store.write(run.key(keys.CODE), packed_inputs(job, store, CodeBundle())[keys.CODE])
    config = job.target
    where = {"zone": config.zones_to_try[0], "deadline": time.time() + 3600}
    record = ClusterRecord(
        id=run.id, kind=case.kind, settings=config.model_dump(mode="json"), **where
    )

    def opened(record):
        def save():
            saves.append((record.model_dump_json(), case.left()))

        target = backend.open(record, store, Owner(save, run.lease.confirm))
        return target, Follower(target, record, store)

    def from_the_last_save():
        stored = json.loads(saves[-1][0])
        for part in (stored, stored["settings"]):
            part["from_a_later_release"] = True
        return opened(ClusterRecord(**stored))

    async def use():
        owner, follower = opened(record)
        with closing(owner):
            nodes = await owner.provision(job, config)
            assert (bool(json.loads(saves[0][0])["state"]), saves[0][1]) == (True, [])
            assert len(nodes) == (0 if case.is_scheduler else case.nodes)
            for node in nodes:
                await put_runner(node)
                record.setups[node.name] = NodeSetup(
                    python="/usr/bin/python3", cores=1, has_torch=False
                )
            assert list(owner.gpus_by_node().values()) == [0] * case.nodes
            await follower.start(next_launch(run, "train", owner.gpus_by_node()), {})
            await follower.follow(until="sharded")

        heir, follower = from_the_last_save()
        with closing(heir):
            same = await heir.provision(job, config)
            assert [(n.name, n.machine) for n in same] == [(n.name, n.machine) for n in nodes]
            assert await follower.join()
            while not Checkpoints(heir.volume, run.id).newest():
                assert not (await heir.status()).has_ended
                await asyncio.sleep(heir.poll_seconds)

        for _ in range(2):
            remover = from_the_last_save()[0]
            with closing(remover):
                if case.left():
                    await remover.cancel()
                await remover.teardown()
            assert case.left() == []

    asyncio.run(use())
    run.lease.release()
    assert len(case.jobs) == case.is_scheduler
    assert not case.is_platform or case.jobs[0].phase == "cancelled"
    assert Checkpoints(store, run.id).newest_complete()


CRASH = """
import os, time
if os.environ["GPUFLOW_NODE_RANK"] == "{}":
    raise ValueError("the planted fault")
time.sleep(600)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "fault"),
    [
        *((kind, "script") for kind in ("local", "vertex", "kubernetes", "slurm")),
        *((kind, "evaluate.script") for kind in ("ssh", "vertex")),
        *((kind, "install") for kind in ("ssh", "kubernetes", "slurm")),
    ],
    indirect=["case"],
)
def test_a_failure_on_one_node_ends_the_run_at_once_with_its_error_and_one_job(
    case, run_on, fault, tmp_path, said
):
    case.nodes, work = 2, tmp_path / "work"
    sections = case.sections()
    sections["target"] |= {} if case.is_scheduler else {"gpus": 0}
    command = f"{sys.executable} crash.py" if fault == "script" else "true"
    # Scores come from the first node alone.
    (work / "crash.py").write_text(CRASH.format(int(fault == "script")))
    if fault == "evaluate.script":
        sections["evaluate"] = {"script": str(work / "crash.py")}
    if fault == "install":
        shared, seen_as = case.shared_folder(sections)
        write_fickle_source(shared / "sources", f"{seen_as}/has-failed")
        (work / "requirements.txt").write_text("fickle")
        offline = {f"{tool}_FIND_LINKS": f"{seen_as}/sources" for tool in ("PIP", "UV")}
        offline |= {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
        own = {"requirements": str(work / "requirements.txt"), "env": offline, "python": None}
        sections["environment"] = sections.get("environment", {}) | own
    with pytest.raises(GpuflowError, match="the planted fault") as end:
        run_on(command=command, **sections)
    result = end.value.result
    assert (result.status, result.version, result.recoveries) == ("failed", None, 0)
    assert not said.has("Trying again") and not said.has("has restarted")
    # For Slurm, the environment is built before there is a job.
    has_job = case.is_scheduler and (case.kind, fault) != ("slurm", "install")
    assert (len(case.jobs), case.left()) == (has_job, [])
