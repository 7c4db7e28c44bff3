from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from gpuflow.core import BadInput
from gpuflow.core.job.data import Data
from gpuflow.data.prediction_inputs import read_inputs

MOMENTS = [datetime(2023, 11, 1) + timedelta(hours=37 * n, minutes=n % 2) for n in range(100)]


def dated(form="%Y-%m-%d %H:%M:%S", numbers=range(100)):
    rows = (f'"{MOMENTS[n]:{form}}",{n},{n % 2}\n' for n in numbers)
    return "at,n,label\n" + "".join(rows)


def numbers_in(sharded, split):
    return sorted(sharded.read(split)[0][:, -1].astype(int))


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%dT%H:%M:%S.000+00:00", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M"),
        *("%d/%m/%Y %H:%M", "%-m/%-d/%y %-I:%M %p", "%d-%b-%Y %H:%M", "%B %-d, %Y %H:%M UTC"),
    ],
)
def test_dates_give_the_same_samples_however_they_are_written(table, form):
    assert table(dated(form)).dataset.all_shards == table(dated(), "iso.csv").dataset.all_shards


def test_parquets_timestamps_give_the_same_too(table, shard, tmp_path):
    columns = {"at": MOMENTS, "n": range(100), "label": [n % 2 for n in range(100)]}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert shard(tmp_path / "t.parquet").dataset.all_shards == table(dated()).dataset.all_shards


def test_a_date_becomes_a_trend_and_its_place_in_year_week_and_day(table, tmp_path, said):
    columns = table(dated("%d/%m/%Y %H:%M")).dataset.features["columns"]
    assert said.has("Features: at (dates), n")
    # Alone, the first could be in March. The model knows that days come first.
    (tmp_path / "new.csv").write_text("at,n\n03/01/1970 06:00,1\n,2\n")
    spec = {"kind": "table", "columns": columns}
    ((_, x),) = read_inputs(str(tmp_path / "new.csv"), spec, Data(), None)
    angles = 2 * np.pi * 2.25 / np.array([365.2425, 7, 1])
    waves = np.column_stack([np.sin(angles), np.cos(angles)]).ravel()
    np.testing.assert_allclose(x[0], [2.25, *waves, 1], atol=1e-6)
    assert np.isnan(x[1, :-1]).all()


def test_dates_that_could_be_in_either_order_need_a_choice(table):
    unclear = dated("%m/%d/%Y", [n for n in range(100) if MOMENTS[n].day <= 12])
    with pytest.raises(BadInput, match=r"row 2, column at: '11/01/2023' .* data.day_first"):
        table(unclear)
    assert table(unclear, day_first=False).dataset != table(unclear, day_first=True).dataset
    with pytest.raises(BadInput, match="'31/01/2024' is no date with the month first"):
        table(dated("%m/%d/%Y") + "31/01/2024,1,1\n")


@pytest.mark.parametrize("odd", ["2024-02-30", "1.2.3", "soon", "25:00", "7"])
def test_what_is_no_date_among_dates_is_named(table, odd):
    with pytest.raises(BadInput, match=f"row 102, column at: '{odd}' is no date"):
        table(dated() + f"{odd},1,1\n")


@pytest.mark.parametrize("column", ["at", "n"])
def test_the_newest_rows_of_all_files_are_held_out(shard, tmp_path, reads, said, column):
    (folder := tmp_path / "data").mkdir()
    (folder / "a.csv").write_text(dated(numbers=range(99, 0, -2)))
    (folder / "b.csv").write_text(dated("%d.%m.%Y %H:%M", range(0, 60, 2)))
    split = {"time": column, "validation": 0.1}
    assert numbers_in(shard(folder, split=split), "test") == [*range(69, 100, 2)]
    (folder / "c.csv").write_text(dated(numbers=range(60, 100, 2)))
    sharded = shard(folder, split=split)
    parts = [numbers_in(sharded, each) for each in ("train", "validation", "test")]
    assert parts == [[*range(70)], [*range(70, 80)], [*range(80, 100)]]
    assert said.has(f"Held out: from {column} {MOMENTS[80] if column == 'at' else 80} on")
    reads.clear()
    assert shard(folder, split=split).dataset == sharded.dataset and not reads


def test_rows_of_one_time_stay_together(table):
    sharded = table(dated("%Y-%m-01"), split={"time": "at"})
    assert numbers_in(sharded, "test") == [
        n for n in range(100) if MOMENTS[n] >= datetime(2024, 3, 1)
    ]
    with pytest.raises(BadInput, match="too few values"):
        table(dated("2024-01-01"), split={"time": "at"})
    with pytest.raises(BadInput, match="row 102, column at: '' is no time"):
        table(dated() + ",1,1\n", split={"time": "at"})


def test_beside_a_test_file_time_picks_only_the_validation_part(shard, tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "test.csv").write_text(dated(numbers=range(50)))
    (folder / "train.csv").write_text(dated(numbers=range(50, 100)))
    sharded = shard(folder, split={"time": "at", "validation": 0.1})
    assert numbers_in(sharded, "validation") == [*range(95, 100)]
    assert numbers_in(sharded, "test") == [*range(50)]
