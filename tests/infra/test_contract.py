"""What every target does alike. A new cloud joins by its name in `case`."""

import asyncio
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gpuflow.core.job.schema import job_from
from gpuflow.core.run.record import RunRecord, new_run_id
from gpuflow.infra.targets.registry import target_of
from support.hosts import L4

pytestmark = pytest.mark.slow

WORK = """
    rank=$GPUFLOW_NODE_RANK
    cat "$GPUFLOW_DATA_DIR"/* > "$GPUFLOW_OUTPUT_DIR/seen-$rank"
    echo "$GPUFLOW_NODE_ADDRS" > "$GPUFLOW_OUTPUT_DIR/peers"
    echo state > "$GPUFLOW_CHECKPOINT_DIR/state-$rank"
    echo '{"score": 0.5}' > "$GPUFLOW_OUTPUT_DIR/metrics.json"
    setsid -f sleep 600 >/dev/null 2>&1
"""


class Case:
    """A target of two nodes, and what there is of a run on it."""

    def __init__(self, kind, request):
        self.kind, self._get = kind, request.getfixturevalue
        self.is_rented = kind not in ("local", "ssh")
        self._theirs = []

    def target(self, in_their_network=False):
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

    def left(self):
        if self.kind == "local":
            return list(self._get("home").glob("nodes/*"))
        if self.kind == "ssh":
            hosts = self._get("network").hosts
            return [
                each for host in hosts for each in (*host.ours.glob("runs/*"), *host.processes())
            ]
        assert all(each.state == "running" and not each.tags for each in self._theirs)
        return [each for each in self._get("cloud").left if each not in self._theirs]


@pytest.fixture(params=["local", "ssh", "gcp", "aws", "oci"])
def case(request):
    return Case(request.param, request)


@pytest.mark.parametrize(
    "case",
    ["local", "ssh", "gcp", pytest.param("aws", marks=pytest.mark.chaos), "oci"],
    indirect=True,
)
def test_the_whole_flow_runs_and_leaves_nothing(case, run_on, store, said, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "file").write_text("content")
    result = run_on(case.target(), WORK, data={"source": str(tmp_path / "data")})
    assert (result.status, result.torn_down, result.metrics) == ("completed", True, {"score": 0.5})
    model = {file.name: file.read_text() for file in Path(result.model).iterdir()}
    assert model["seen-0"] == model["seen-1"] == "content"
    assert model["peers"].strip() == ",".join(node.address for node in result.nodes)
    assert any(
        name.endswith("state-1") for name in store.sizes(f"runs/{result.run_id}/checkpoints")
    )
    assert said.has("rebooted; the driver") == (case.kind != "local")
    assert (result.cost > 0) == all(node.cloud_id for node in result.nodes) == case.is_rented
    assert not said.has("destroy failed")
    assert case.left() == []


@pytest.mark.parametrize(
    "case",
    [
        "local",
        "ssh",
        "aws",
        *(pytest.param(each, marks=pytest.mark.chaos) for each in ("gcp", "oci")),
    ],
    indirect=True,
)
def test_nodes_are_recorded_first_and_another_process_can_use_and_remove_them(
    case, document, store, tmp_path
):
    job = job_from(document(case.target(in_their_network=True)))
    known = {"run_id": new_run_id("test"), "name": "test", "started_at": datetime.now(UTC)}
    record = RunRecord(**known, target=case.kind, job=job.model_dump(mode="json"))
    saves = []

    def another_process():
        return target_of(RunRecord(**json.loads(saves[-1][0])), store)

    async def use():
        owner = target_of(record, store)

        def save():
            saves.append((record.model_dump_json(), case.left()))

        first = await owner.provision(save)
        assert json.loads(saves[0][0])["placement"]
        assert saves[0][1] == []
        made = case.left()
        again = await owner.provision(save)
        assert [(n.name, n.machine) for n in again] == [(n.name, n.machine) for n in first]
        assert case.left() == made != []
        await owner.check(after_failure=True)
        owner.close()

        other = another_process()
        nodes = await other.attach()
        assert [node.folder for node in nodes] == [node.folder for node in first]
        (tmp_path / "sent").write_bytes(b"12345")
        await nodes[1].put(tmp_path / "sent", f"{nodes[1].folder}/new/file")
        await nodes[1].get(f"{nodes[1].folder}/new/file", tmp_path / "back")
        assert (tmp_path / "back").read_bytes() == b"12345"
        assert await nodes[1].read(f"{nodes[1].folder}/new/file", 3) == b"45"
        assert await nodes[0].read(f"{nodes[0].folder}/new/file", 0) == b""
        assert (await nodes[0].run(["sh", "-c", "exit 3"])).code == 3
        for remover in (other, another_process()):
            await remover.teardown()
            remover.close()
            assert case.left() == []

    asyncio.run(use())
