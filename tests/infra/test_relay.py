"""What a node may have the controller do in the store."""

import asyncio
from types import SimpleNamespace

import pytest

from gpuflow.core.errors import Superseded
from gpuflow.infra.remote.relay import RelayServer
from gpuflow.training.formats.launch import StoreKeys

KEYS = StoreKeys(
    *("runs/a/jobs/1", "runs/a/checkpoints", "runs/a/model", "shards", "runs/a/data.json"),
    *("runs/a/code.zip", None, None, "runs/b/model"),
)


@pytest.mark.parametrize(
    ("method", "key", "is_allowed"),
    [
        *(
            (method, key, False)
            for method in ("children", "sizes")
            for key in ("shards", "runs/a/model")
        ),
        *(("read", key, True) for key in ("shards/x", "runs/a/code.zip", "runs/b/model/x")),
        *(
            ("read", key, False)
            for key in ("runs/c/model/x", "runs/a/record.json", "shards/../cuts/x")
        ),
        *(("write", key, False) for key in ("shards/x", "runs/b/model/x", "runs/a/model/../x")),
        *(("delete", key, False) for key in ("shards", "runs/a", "runs/a/models")),
        ("write", "runs/a/checkpoints/1/x", True),
        ("delete", "runs/a/model", True),
    ],
)
def test_a_node_lists_nothing_and_reaches_only_its_runs_keys(store, method, key, is_allowed):
    store.write("shards/x", b"of another job")
    request = {"id": 1, "method": method, "key": key, "data": ""}
    relay = RelayServer(store, KEYS, lambda: None, None)
    reply = asyncio.run(relay.answer(SimpleNamespace(name="node-0"), request))
    refusal = {"text": f"it may not {method} {key}", "cause": "permanent"}
    assert reply.get("failure") == (None if is_allowed else refusal)
    assert store.read("shards/x") == b"of another job"


def test_an_owner_that_is_superseded_during_an_upload_stores_nothing(store):
    key, copies = "runs/a/checkpoints/2/x", []
    store.write(key, b"the new owner's")

    async def get(remote, local):
        copies.append(local.write_bytes(b"stale"))

    def confirm():
        if copies:
            raise Superseded("another has the run")

    request = {"id": 1, "method": "upload", "key": key, "path": "/save"}
    with pytest.raises(Superseded):
        asyncio.run(
            RelayServer(store, KEYS, confirm, None).answer(SimpleNamespace(get=get), request)
        )
    assert store.read(key) == b"the new owner's"
