import datetime
import io

import openpyxl
import pytest

from gpuflow.core import BadInput

HEADER = ["size", "town", "sold", "new", "label"]
ROWS = [
    [
        1.001 + n / 1000,
        ["Köln", "007"][n % 2],
        datetime.datetime(2024, 1, 1 + n % 28),
        n % 3 == 0,
        n % 2,
    ]
    for n in range(60)
]
CSV = "\n".join(
    ",".join(str(c).upper() if isinstance(c, bool) else str(c) for c in row)
    for row in [HEADER, *ROWS]
)
CODES = {"categorical": "town"}


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "sheets",
    [
        {"data": [HEADER, *ROWS]},
        {"about": [["Sales"], ["by", "town"]], "data": [["Title"], [], HEADER, *ROWS, [], []]},
        {"data": [[None, *HEADER], *([None, *row, None, "a note"] for row in ROWS)]},
    ],
)
@pytest.mark.parametrize("decimal", [None, ","])
def test_a_workbook_gives_the_csvs_samples(table, sheets, decimal):
    book, plain = table(workbook(**sheets), "t.xlsx", decimal=decimal, **CODES), table(CSV, **CODES)
    assert book.dataset.all_shards == plain.dataset.all_shards


def test_two_likely_sheets_need_a_choice(table):
    content = workbook(old=[HEADER, *ROWS[:30]], new=[HEADER, *ROWS])
    with pytest.raises(BadInput, match=r"sheets old and new .* data.sheet"):
        table(content, "t.xlsx")
    with pytest.raises(BadInput, match="has no newer, but old, new"):
        table(content, "t.xlsx", sheet="newer")
    dataset = table(content, "t.xlsx", sheet="new", **CODES).dataset
    assert dataset.samples("train") + dataset.samples("test") == 60


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["=1+1", *row[1:]] for row in ROWS], "formulas without their values"),
        ([*ROWS, ["#DIV/0!", *ROWS[0][1:]]], "row 62, column size: '#DIV/0!'"),
        ([*ROWS, ["Total", 5]], "row 62: this is a row of totals"),
    ],
)
def test_what_is_unclear_in_a_sheet_is_named(table, rows, message):
    with pytest.raises(BadInput, match=message):
        table(workbook(data=[HEADER, *rows]), "t.xlsx", **CODES)


def test_in_a_folder_a_workbook_counts_only_with_no_other_table(shard, tmp_path, said):
    (folder := tmp_path / "data").mkdir()
    (folder / "a.xlsx").write_bytes(workbook(data=[HEADER, *ROWS]))
    (folder / "~$a.xlsx").write_bytes(b"a lock")
    alone = shard(folder, **CODES).dataset
    (folder / "b.csv").write_text(CSV)
    assert shard(folder, **CODES).dataset.all_shards == alone.all_shards
    assert said.has("Left out 1 workbook beside other tables, such as a.xlsx")
