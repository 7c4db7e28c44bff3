import csv
import io
import json

import pytest

from gpuflow.cli.predict import predict
from gpuflow.core import BadInput
from support.data import write_images
from support.runs import write_model

COLUMNS = [
    {"name": "flow", "mean": 0, "std": 1, "flag_missing": False},
    {"name": "kind", "categories": ["", "oil", "вода"]},
]
IMAGES = {"kind": "images", "shape": [3, 4, 4], "scale": 255, "mean": [0] * 3, "std": [1] * 3}


@pytest.fixture
def predicted(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def predicted(given, classes=("ok", "bad"), inputs=None, **flags):
        write_model(tmp_path / "model", list(classes), COLUMNS, inputs)
        predict("model", [given], **flags)
        out, err = capsys.readouterr()
        return json.loads(out) if flags.get("as_json") else [*csv.reader(io.StringIO(out))][1:], err

    return predicted


def test_a_category_that_training_never_saw_is_named(predicted, tmp_path):
    (tmp_path / "t.csv").write_text("flow,kind\n1,oil\n2,OIL\n3,gas\n4,OIL\n")
    rows, said = predicted("t.csv")
    assert len(rows) == 4
    assert "column kind: training never saw 'OIL' (row 3; it saw 'oil'), 'gas' (row 4)" in said


@pytest.mark.parametrize("units", ["p,-,-", ",-,", "id,n/a,\u2013"])
def test_a_row_of_units_is_left_out_and_named(predicted, tmp_path, units):
    (tmp_path / "t.csv").write_text(f"id,flow,kind\n{units}\n1,,oil\n2,5,\n")
    rows, said = predicted("t.csv")
    assert [row[1] for row in rows] == ["3", "4"]
    assert said == "t.csv: left out row 2, which has only dashes, as a row of units does\n"


def test_a_row_with_no_values_draws_a_warning(predicted, tmp_path):
    (tmp_path / "t.csv").write_text("id,flow,kind\n1,NA,\n2,5,oil\n")
    rows, said = predicted("t.csv")
    assert len(rows) == 2 and "row 2: no column that the model takes has a value" in said


def test_real_units_are_refused(predicted, tmp_path):
    (tmp_path / "t.csv").write_text("flow,kind\nl/s,-\n1,oil\n")
    with pytest.raises(BadInput, match="row 2, column flow: 'l/s'"):
        predicted("t.csv")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        *((each, f"'{each}") for each in ("=1+1", "+A1", "-2+3", "@SUM(1)", " =1")),
        ("\x1b[2Jx\r", "\\x1b[2Jx\\x0d"),
        *((each, each) for each in ("-1", "+1", "-0.5", "-", "a=b", "ü")),
    ],
)
def test_names_stay_text_in_a_spreadsheet_and_a_terminal(predicted, tmp_path, name, shown):
    (tmp_path / (file := f"={name}.csv")).write_text("flow,kind\n1,oil\n")
    ((given, _, label, _),), _ = predicted(file, [name, "other"])
    assert label == shown and given.startswith("'=") and given.isprintable()
    (answer,) = predicted(file, [name, "other"], as_json=True)[0]["predictions"]
    assert (answer["input"], answer["label"]) == (file, name)


def test_unreadable_files_can_be_skipped(predicted, tmp_path):
    write_images(tmp_path, ["new"], range(3))
    (tmp_path / "new/1b.jpg").write_bytes(b"broken")
    with pytest.raises(BadInput, match=r"(?s)new/1b.jpg cannot be used.*--skip-unreadable"):
        predicted("new", inputs=IMAGES)
    answer, said = predicted("new", inputs=IMAGES, skip_unreadable=True, as_json=True)
    assert (len(answer["predictions"]), answer["skipped"]) == (3, ["new/1b.jpg"])
    assert said.startswith("Skipped new/1b.jpg: not an image")
    with pytest.raises(BadInput, match="nothing left"):
        predicted("new/1b.jpg", inputs=IMAGES, skip_unreadable=True)


def test_how_a_table_is_read_can_be_set(predicted, tmp_path):
    (tmp_path / "t.csv").write_text("flow,kind\n1,вода\n", "cp1251")
    with pytest.raises(BadInput, match=r"Name its encoding in data\.encoding"):
        predicted("t.csv")
    assert predicted("t.csv", assignments=["data.encoding=cp1251"])[1] == ""
    with pytest.raises(BadInput, match="should be a name such as cp1251"):
        predicted("t.csv", assignments=["data.encoding=russian"])
    with pytest.raises(BadInput, match="predict takes only"):
        predicted("t.csv", assignments=["train.lr=1"])
