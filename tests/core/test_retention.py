import pytest

from gpuflow.core.registry.gate import pass_through_gate
from gpuflow.core.registry.retention import apply_retention
from gpuflow.training.formats.files import FormatError
from gpuflow.training.formats.shards import Dataset, Shard
from support.runs import made_up_run


def stored_run(store, shards, status="completed", name="test", promoted=False, **fields):
    run = made_up_run(store, {"name": name}, status=status, **{"torn_down": True} | fields)
    held = [Shard(each, 1, 1, 0) for each in shards]
    store.write(run.key("data.json"), Dataset("arrays", "", "", [], held, []).dump())
    for key in (
        *(f"shards/{s.name}" for s in held),
        run.key("checkpoints/1/a"),
        run.key("model/a"),
    ):
        store.write(key, b"x")
    if promoted:
        pass_through_gate(run, None)
    run.save()
    run.lease.release()
    return run.id


def shards_in(store):
    return "".join(name[0] for name in store.children("shards"))


def test_only_what_old_finished_runs_alone_need_is_removed(store):
    spared = [
        stored_run(store, "a", promoted=True),
        stored_run(store, "b", "failed"),
        stored_run(store, "c", "cancelled"),
        stored_run(store, "d", "running"),
        stored_run(store, "e", name="another"),
        stored_run(store, "f", torn_down=False),
    ]
    old = [stored_run(store, "abcdefx"), stored_run(store, "gy", "rejected")]
    spared.append(stored_run(store, "g", "rejected"))
    old.append(stored_run(store, "z", rehearsal=True))
    store.write("shards/just-cut", b"x")
    apply_retention(store, "test", kept_runs=1)
    assert shards_in(store) == "abcdefgj"
    assert [run for run in spared + old if store.sizes(f"runs/{run}/checkpoints")] == spared
    assert all(store.read(f"runs/{run}/model/a") for run in old)


def test_a_manifest_that_cannot_be_read_stops_it(store):
    stored_run(store, "a")
    stored_run(store, "b")
    store.write(f"runs/{stored_run(store, 'a', name='another')}/data.json", b"torn")
    with pytest.raises(FormatError):
        apply_retention(store, "test", kept_runs=1)
    assert shards_in(store) == "ab"


@pytest.mark.parametrize(
    ("model", "is_kept"), [("hparams.yaml", True), ("classes.txt", True), ("model.pt", False)]
)
def test_the_only_weights_of_a_version_stay(store, model, is_kept):
    old, _ = stored_run(store, "a"), stored_run(store, "b")
    store.delete(f"runs/{old}/model")
    for key in (f"model/{model}", "checkpoints/1/last.ckpt"):
        store.write(f"runs/{old}/{key}", b"x")
    apply_retention(store, "test", kept_runs=1)
    assert (shards_in(store), bool(store.sizes(f"runs/{old}/checkpoints"))) == ("b", is_kept)
