import pytest
import torch

from gpuflow.training.formats.model import has_weights, may_be_model
from gpuflow.training.runner.workdir import beside_weights, saves_among


def test_a_save_is_its_weights_and_their_neighbours_unless_one_is_torn(tmp_path):
    for name in ("out/state.json", "out/train.log", "out/next.pt.tmp", "data/0.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    torch.save({"epoch": 1}, weights := tmp_path / "out/snapshot.pt")
    assert {*saves_among(tmp_path, beside_weights(tmp_path))} == {
        "out/snapshot.pt",
        "out/state.json",
    }
    weights.write_bytes(weights.read_bytes()[:-30])
    assert not saves_among(tmp_path, beside_weights(tmp_path))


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
