"""A text table is read in blocks, of which pyarrow takes the regular ones."""

import contextlib
import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuflow.core import BadInput
from gpuflow.data.tables import text
from gpuflow.training.formats.files import FormatError

CELLS = st.sampled_from(["", "1", "a b", "a,b", 'say "x"', "two\nlines", "é", "#7", "Total", "a"])
NOISE = st.sampled_from([*[None] * 8, "", "# a note", ",,", "a,b,c"])


def read(content):
    def opened(_):
        return contextlib.nullcontext(io.BytesIO(content.encode()))

    batches = text.TextTable(opened, "t.csv", ["a", "b", "c"], None).batches(["a", "b", "c"])
    cells = ((each.rows, *(c.to_pylist() for c in each.cells.values())) for each in batches)
    return [row for each in cells for row in zip(*each, strict=True)]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    rows=st.lists(st.tuples(NOISE, CELLS, CELLS, CELLS), max_size=12),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    gap=st.sampled_from([",", ", "]),
    block=st.integers(1, 20),
)
def test_rows_and_their_numbers_do_not_depend_on_where_blocks_end(rows, end, gap, block):
    content, expected = f"a,b,c{end}", []
    for noise, *cells in [*rows, (None, "z", "z", "z")]:
        content += "" if noise is None else noise + end
        first = next(filter(None, cells), "")
        if first and not (first == "#7" and not any(cells[1:])):
            expected.append((len(content.splitlines()) + 1, *cells))
        quoted = ('"' + c.replace('"', '""') + '"' if set(c) & set(',"\n') else c for c in cells)
        content += gap.join(quoted) + end
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_CELL_CHARACTERS", 1)
        patch.setattr(text, "batch_rows", lambda _: block)
        assert read(content) == expected


@pytest.mark.parametrize("wide", [2, 50])
def test_regular_rows_never_reach_the_slow_reader(monkeypatch, wide):
    monkeypatch.setattr(text, "_WIDE", wide)
    monkeypatch.setattr(text.TextTable, "_irregular", None)
    assert read('a,b,c\r\n,"x,y",é\r\n1,2,3') == [(2, "", "x,y", "é"), (3, "1", "2", "3")]


@pytest.mark.parametrize("rest", ["\n", "\n4,5,6\n7,8,9\n"])
def test_a_quote_that_stays_open_is_named(rest):
    with pytest.raises(FormatError, match=r"row 3: .* Is a quote open"):
        read(f'a,b,c\n1,2,3\n1,2,"3{rest}')


def test_a_cell_has_the_same_limit_in_either_reader():
    with pytest.raises(FormatError, match="row 2: field larger"):
        read(f"a,b,c\n1,2,{'x' * (csv.field_size_limit() + 1)}\n")


@pytest.mark.parametrize("odd", ["1,5", "inf", "0x10", "1e", "1_0"])
def test_a_late_oddity_among_plain_numbers_is_still_found(table, monkeypatch, odd):
    monkeypatch.setattr(text, "batch_rows", lambda _: 300)
    rows = "".join(f"{n}.25;{n % 2}\n" for n in range(4000))
    with pytest.raises(BadInput, match=f"row 4002, column x: '{odd}'"):
        table(f"x;label\n{rows}{odd};1\n")
