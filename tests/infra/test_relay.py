"""What a node may have the controller do in the store."""

import asyncio
from base64 import b64encode
from contextlib import suppress
from itertools import count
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


KEY = "runs/a/checkpoints/2/x"


def put(store, method, confirm):
    async def get(remote, local):
        local.write_bytes(b"sent")

    request = {"id": 1, "method": method, "key": KEY, "path": "/save", "data": b64encode(b"sent")}
    asyncio.run(RelayServer(store, KEYS, confirm, None).answer(SimpleNamespace(get=get), request))


@pytest.mark.parametrize("method", ["write", "upload"])
def test_an_owner_that_sleeps_just_after_its_check_overwrites_nothing(store, method):
    def confirm():
        if store.read(KEY):
            raise Superseded("another has the run")
        store.write(KEY, b"the new owner's")

    with pytest.raises(Superseded):
        put(store, method, confirm)
    assert store.read(KEY) == b"the new owner's"


@pytest.mark.parametrize("method", ["write", "upload"])
@pytest.mark.parametrize("is_there", [False, True])
def test_the_owner_stores_a_file_whether_or_not_it_is_there(store, method, is_there):
    if is_there:
        store.write(KEY, b"earlier")
    put(store, method, lambda: None)
    assert store.sizes("runs") == {KEY.removeprefix("runs/"): 4}
    assert store.read(KEY) == b"sent"


MODEL = {"weights": b"new", "sub/more": b"new", "gpuflow.json": b"{}"}


def carry_out(store, confirm, method, key):
    request = {"id": 1, "method": method, "key": key, "data": b64encode(b"old")}
    return asyncio.run(RelayServer(store, KEYS, confirm, None).answer(None, request))


def model_in(store):
    return {name: store.read(f"{KEYS.model}/{name}") for name in store.sizes(KEYS.model)}


def sleep_after_check(store, stored_meanwhile, number=1):
    """Return a lease check. After its call of this number, a later owner replaces the model."""
    store.write(f"{KEYS.model}/weights", b"old")
    store.write(f"{KEYS.model}/sub/more", b"old")
    calls = count(1)

    def confirm():
        if (call := next(calls)) > number:
            raise Superseded("another has the run")
        if call == number:
            store.delete_as_owner(KEYS.model, lambda: None)
            for name, data in stored_meanwhile.items():
                store.write(f"{KEYS.model}/{name}", data)

    return confirm


@pytest.mark.parametrize("number", [1, 2])
def test_an_owner_that_sleeps_just_before_a_delete_spares_the_next_model(store, number):
    with suppress(Superseded):
        carry_out(store, sleep_after_check(store, MODEL, number), "delete", KEYS.model)
    assert model_in(store) == MODEL


def test_once_a_delete_cannot_be_stopped_no_earlier_owner_completes_the_model(store):
    store.write(f"{KEYS.model}/weights", b"old")
    calls, began = count(1), []

    def sleep_at_last_check():
        if next(calls) == 2:
            raise KeyboardInterrupt

    def let_next_owner_begin():
        if not began:
            began.append(True)
            with suppress(KeyboardInterrupt):
                store.delete_as_owner(KEYS.model, sleep_at_last_check)

    with pytest.raises(FileNotFoundError):
        store.create_as_owner(f"{KEYS.model}/gpuflow.json", b"{}", let_next_owner_begin)
    assert "gpuflow.json" not in model_in(store)


@pytest.mark.parametrize("begun", [{}, {"weights": b"new"}])
def test_an_owner_that_sleeps_just_before_the_description_completes_no_other_model(store, begun):
    with pytest.raises(Superseded):
        carry_out(store, sleep_after_check(store, begun), "write", f"{KEYS.model}/gpuflow.json")
    assert model_in(store) == begun
