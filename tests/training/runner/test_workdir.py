import pytest
import torch

from gpuflow.training.formats.model import has_weights, may_be_model
from gpuflow.training.runner.workdir import note_as_sent, saves_in, sent_files


def test_a_save_is_new_weights_and_their_new_neighbours(tmp_path):
    def write(*names):
        for name in names:
            (code / name).parent.mkdir(parents=True, exist_ok=True)
            (code / name).write_text("{}")

    code = tmp_path / "code"
    write("train.py", "base.pt", "out/README.txt")
    note_as_sent(code, code)
    write("notes.txt", "out/state.json", "out/train.log", "out/next.pt.tmp", "out/loss.png")
    write("data/train.bin", ".cache/hub/model.safetensors")
    assert saves_in(code, sent_files(code)) == {}
    torch.save({"epoch": 1}, code / "out/snapshot.pt")
    with (code / "out/output.txt").open("w"):
        assert {*saves_in(code, sent_files(code))} == {"out/snapshot.pt", "out/state.json"}


@pytest.mark.parametrize(
    ("name", "size", "is_certain", "is_possible"),
    [
        ("logs/epoch=1.ckpt", 1, True, True),
        ("model_best.pth.tar", 1, True, True),
        ("variables.data-00000-of-00001", 1, True, True),
        ("booster.json", 1, False, True),
        ("model.pt", 0, False, False),
        ("training_args.bin", 1, False, False),
        ("train_log.txt", 1, False, False),
        ("all_results.json", 1, False, False),
    ],
)
def test_weights_are_known_by_their_names(name, size, is_certain, is_possible):
    assert (has_weights({name: size}), may_be_model({name: size})) == (is_certain, is_possible)
