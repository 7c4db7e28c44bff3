import csv
import gzip
import io
import random
import re

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from gpuflow.core import BadInput
from gpuflow.core.job.data import Data
from gpuflow.data.prediction_inputs import read_inputs
from gpuflow.training.trainer.preprocess import BatchPreprocessor

HEADER = ["price", "town", "age", "label"]
_dice = random.Random(0)
ROWS = [
    [
        f"{_dice.uniform(-50, 3000):.2f}",
        _dice.choice(["Köln", "St. Ives, Kent", "NA", ""]),
        _dice.choice(["", *map(str, range(1, 9))]),
        _dice.choice(["yes", "no"]),
    ]
    for _ in range(60)
]


def text(rows=ROWS, header=HEADER, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return buffer.getvalue()


def column(index, change):
    return [[*row[:index], change(row[index]), *row[index + 1 :]] for row in ROWS]


def cell(row, index, value):
    """`row` as a spreadsheet counts, with the header in row 1."""
    rows = [list(each) for each in ROWS]
    rows[row - 2][index] = value
    return text(rows)


def german(price):
    return f"{float(price):,.2f}".translate(str.maketrans(",.", ".,"))


def test_a_clean_table_is_read_value_for_value(table):
    result = table(text())
    age, price, town = result.dataset.features["columns"]
    assert town["categories"] == ["", "Köln", "NA", "St. Ives, Kent"]
    assert (age["flag_missing"], price["flag_missing"]) == (True, False)
    assert price["mean"] == pytest.approx(result.read("train")[0][:, 1].mean())
    found = [
        [f"{x[1]:.2f}", town["categories"][int(x[2])], "" if np.isnan(x[0]) else f"{x[0]:.0f}", y]
        for split in ("train", "test")
        for x, y in zip(*result.read(split), strict=True)
    ]
    assert sorted(found) == sorted(ROWS)


VARIANTS = {
    "semicolons": text(delimiter=";"),
    "tabs": text(delimiter="\t"),
    "decimal commas": text(column(0, lambda price: price.replace(".", ",")), delimiter=";"),
    "german thousands": text(column(0, german), delimiter=";"),
    "quoted thousands": text(column(0, lambda price: f"{float(price):,.2f}")),
    "bom and crlf": text(lineterminator="\r\n").encode("utf-8-sig"),
    "old mac": text(lineterminator="\r"),
    "utf-16": text(delimiter="\t").encode("utf-16"),
    "windows-1252": text().encode("cp1252"),
    "gzip": gzip.compress(text().encode()),
    "empty rows": text([[], *ROWS[:9], [""] * 4, *ROWS[9:], [], []]),
    "title rows": "Sales by label, 2026\nexported today,,,\n\n" + text(),
    "sep line": "sep=;\n" + text(delimiter=";"),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "padding": text([[f" {each} " for each in row] for row in ROWS], [f"{n} " for n in HEADER]),
    "trailing delimiter": text([[*row, ""] for row in ROWS], [*HEADER, ""]),
    "row numbers": text([[n, *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
    "other order": text([row[::-1] for row in ROWS[::-1]], HEADER[::-1]),
    "repeated header": text([*ROWS[:30], HEADER, *ROWS[30:]]),
    "other blanks": text(column(2, lambda age: age or "NA")),
    "whole floats": text(column(2, lambda age: age and f"{age}.0")),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_real_tables_give_the_clean_files_result(table, variant):
    clean, messy = table(text(), "clean.csv"), table(VARIANTS[variant])
    for split in ("train", "test"):
        assert messy.samples(split) == clean.samples(split)


def test_parquet_gives_the_csvs_result(table, shard, tmp_path):
    clean = table(text())
    pyarrow.parquet.write_table(
        pyarrow.csv.read_csv(tmp_path / "table.csv"), tmp_path / "t.parquet"
    )
    assert shard(tmp_path / "t.parquet").dataset.train == clean.dataset.train
    with pytest.raises(BadInput, match=r"torn\.parquet is truncated"):
        table((tmp_path / "t.parquet").read_bytes()[:-20], "torn.parquet")


REFUSED = [
    (cell(7, 0, "12.5O"), "row 7, column price: '12.5O' is not a plain number"),
    (cell(7, 0, "12,5"), "row 7, column price: '12,5' is not a number with '.'"),
    (cell(7, 0, "inf"), "row 7, column price"),
    (cell(7, 0, "1e300"), "row 7, column price: '1e300' is too large"),
    (cell(9, 3, ""), "row 9, column label: '' is no label"),
    (cell(61, 3, "yes."), "row 61, column label: 'yes.' is also spelt 'yes'"),
    (text(column(0, lambda price: f"${price}")), "row 2, column price: '$"),
    (text(column(2, lambda age: age and f"{age}%")), "column age"),
    (text(column(2, lambda age: f"2026-02-3{age or 0}")), "column age: '2026-02-3"),
    (text([[p, t, f"id-{p}", y] for p, t, _, y in ROWS]), "differs in nearly every row"),
    (text([[1, t, a, p] for p, t, a, _ in ROWS]), "train.task to regression"),
    (text([[1, t, a, int(float(p))] for p, t, a, _ in ROWS]), "continuous label"),
    (text(column(0, lambda price: f"1,{len(price)}00"), delimiter=";"), "Set data.decimal"),
    (text() + "1,2,3,4,5\n", "row 62: it has 5 cells, and the header 4"),
    (text() + "1,Kö", "row 62: it has 2 cells"),
    (text([row[::-1] for row in ROWS] + [["Total", 1, "", 2]], HEADER[::-1]), "row 62: this is"),
    (text(header=["price", "town", "age", "lable"]), "no column label, which data.label needs"),
    (text(header=["price", "price", "age", "label"]), "two columns called price"),
    (text([["-"] * 4, *ROWS]), "row 2, column label: '-' is in a row with no number"),
    (text([]), "a header and no rows"),
    ("", "is empty"),
    (b"PK\x03\x04", "Save it as .xlsx or CSV"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[each[1] for each in REFUSED])
def test_what_is_unclear_is_refused_by_row_and_column(table, content, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        table(content)


def test_the_remedies_that_messages_name_work(table):
    ambiguous = text(column(0, lambda price: f"1,{len(price)}00"), delimiter=";")
    assert table(ambiguous, decimal=",").read("train")[0][:, 1].max() < 2
    assert table(ambiguous, decimal=".").read("train")[0][:, 1].min() > 1000
    assert table(cell(7, 0, "unknown"), missing="Unknown").dataset.features["columns"][1][
        "flag_missing"
    ]
    assert table(cell(61, 3, "yes."), categorical="label").dataset.classes == ["no", "yes", "yes."]


def test_features_drop_and_split_by(table):
    def names(result):
        return [each["name"] for each in result.dataset.features["columns"]]

    assert names(table(text(), drop="Town")) == ["age", "price"]
    assert names(table(text(), features=["town", "price"], label="LABEL")) == ["price", "town"]
    assert names(table(text(), split={"by": "price"})) == ["age", "town"]
    grouped = table(text(), features=["age", "price"], split={"by": "age", "fraction": 0.5})
    train, test = ({str(age) for age in grouped.read(s)[0][:, 0]} for s in ("train", "test"))
    assert not train & test


def test_a_new_file_with_new_categories_leaves_the_old_ones_unread(shard, reads, tmp_path):
    (tmp_path / "weeks").mkdir()
    (tmp_path / "weeks" / "1.csv").write_text(text())
    shard(tmp_path / "weeks")
    reads.clear()
    (tmp_path / "weeks" / "2.csv").write_text(text([[n, "Aarhus", 1, "maybe"] for n in range(20)]))
    result = shard(tmp_path / "weeks")
    assert set(reads) == {"2.csv"}
    assert result.dataset.classes == ["maybe", "no", "yes"]
    towns = result.dataset.features["columns"][2]["categories"]
    x, y = result.read("train")
    assert [towns[int(town)] == "Aarhus" for town in x[:, 2]] == [each == "maybe" for each in y]


def test_rows_for_prediction_are_encoded_as_in_training(tmp_path):
    columns = [
        {"name": "age", "mean": 4, "std": 2, "flag_missing": True},
        {"name": "town", "categories": ["", "Köln"]},
    ]
    spec = {"kind": "table", "columns": columns}
    (tmp_path / "new.csv").write_text("Town;extra;AGE\nKöln;x;5,5\n;y;\nOslo;z;0\n")
    ((names, x),) = read_inputs(str(tmp_path / "new.csv"), spec, Data(), None)
    assert [row for _, row in names] == [2, 3, 4]
    encoded = BatchPreprocessor(spec, torch.device("cpu"))(torch.tensor(x))
    assert encoded.tolist() == [[0.75, 0, 0, 1], [0, 1, 1, 0], [-2, 0, 0, 0]]
