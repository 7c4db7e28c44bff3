from gpuflow.training.formats.checkpoints import Checkpoint, SavedFile
from gpuflow.training.formats.commits import ScriptSaves, TrainerSaves

A, B = 0, 1


def saved(path, **fields):
    files = [{"path": path, "size": 1, "sha256": "new", **fields.pop("file", {})}]
    return {"kind": "saved", "folder": "f", "files": files, **fields}


def offered(saves, *stored):
    before = Checkpoint([SavedFile(owner, path, 1, "old") for owner, path in stored])
    offer = saves.next_commit(before, ended=True, succeeded=False)
    return offer and [(file.path, file.sha256) for file in offer.checkpoint.files]


def test_the_trainers_checkpoint_needs_every_rank_at_one_step():
    trainer = TrainerSaves(ranks=2)
    for node, rank, step in ((A, 0, 5), (A, 0, 10)):
        trainer.hear(node, saved("x", rank=rank, step=step, file={"owner": rank}))
    assert offered(trainer) is None
    trainer.hear(B, saved("y", rank=1, step=5, file={"owner": 1}))
    assert trainer.next_commit(None, False, False).checkpoint.step == 5


def test_a_sharded_save_is_not_mixed_with_the_one_before():
    script, stored = ScriptSaves(nodes=2), [(0, "rank0.pt"), (1, "rank1.pt")]
    script.hear(A, saved("rank0.pt"))
    assert offered(script, *stored) is None
    script.hear(B, saved("rank1.pt"))
    assert offered(script, *stored) == [("rank0.pt", "new"), ("rank1.pt", "new")]


def test_a_node_that_died_while_saving_holds_the_others_back():
    script = ScriptSaves(nodes=2)
    script.hear(A, saved("model.pt"))
    script.hear(B, {"kind": "saving"})
    assert offered(script) is None


def test_a_node_that_wrote_something_else_once_does_not():
    script, stored = ScriptSaves(nodes=2), [(0, "model.pt"), (1, "started")]
    script.hear(A, saved("model.pt"))
    assert offered(script, *stored) == [("model.pt", "new"), ("started", "old")]


def test_only_a_numbered_save_that_a_later_one_has_replaced_is_deleted_on_the_other_nodes():
    from gpuflow.training.formats.checkpoints import Checkpoint, SavedFile
    from gpuflow.training.formats.commits import superseded

    def of_first_node(*paths):
        return Checkpoint([SavedFile(owner=0, path=path, size=1, sha256="") for path in paths])

    before = of_first_node("run/step-8/a/b", "run/step-9/a", "8.pt", "latest/a", "warmup-1/a")
    after = of_first_node("run/step-9/a", "run/step-10/a", "9.pt")
    assert superseded(before, after) == ["8.pt", "run/step-8"]
