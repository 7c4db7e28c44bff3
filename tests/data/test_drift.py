"""Which changes of a column hold a model, and which do not."""

from datetime import date, timedelta

import numpy as np
import pytest

from gpuflow.core.registry.drift import drift_of
from gpuflow.core.run.profile import Profile
from support.retraining import churn_rows, write_rows


@pytest.fixture
def profile(shard, tmp_path):
    def profile(rows, name="t.csv", source=None, **data):
        write_rows(tmp_path / name, rows)
        sharded = shard(tmp_path / (source or name), **data)
        return Profile.model_validate(sharded.dataset.features["profile"])

    return profile


def week_of_orders(week, seed, count):
    dice, monday = np.random.default_rng([seed, week]), date(2025, 11, 3) + timedelta(weeks=week)
    days = [monday + timedelta(int(each)) for each in np.sort(dice.integers(7, size=count))]
    return [
        {
            "date": day,
            "week": week + 1,
            "month": f"{day:%B}",
            "tenure_days": dice.integers(7 * week + 8),
            # Prices creep up, and a few are huge.
            "amount": round(dice.lognormal(3, 1.5) * 1.01**week, 2),
            "balance": round(dice.normal(), 3),
            "refund": round(dice.exponential(20), 2) * (dice.random() < 0.05),
            "age": dice.integers(18, 80) if dice.random() < 0.9 else "",
            "city": f"city {min(dice.zipf(1.5), 60 + week)}",
            "label": dice.choice(["kept", "returned"], p=[0.85, 0.15]),
        }
        for day in days
    ]


@pytest.mark.parametrize(
    ("seed", "count", "layout"),
    [
        (0, 100, "one file"),
        (1, 300, "a file a week"),
        (2, 60, "the last eight weeks"),
        *(
            pytest.param(seed, count, layout, marks=pytest.mark.long)
            for seed, count in enumerate([30, 50, 200, 1000], 3)
            for layout in ("one file", "a file a week", "the last eight weeks")
        ),
    ],
)
def test_twenty_weeks_of_growth_raise_no_alarm(profile, seed, count, layout):
    weeks, champion = [], None
    for week in range(20):
        weeks.append(week_of_orders(week, seed, count + week * count // 20))
        if layout == "a file a week":
            today = profile(weeks[-1], f"weeks/{week:02d}.csv", "weeks")
        else:
            kept = weeks if layout == "one file" else weeks[-8:]
            today = profile([row for each in kept for row in each])
        assert drift_of(today, champion) == {}, f"week {week}"
        champion = today


CHANGES = {
    "monthly_spend has changed its scale": {"monthly_spend": lambda v: float(v) / 1000},
    "monthly_spend is empty in": {"monthly_spend": lambda _: ""},
    "monthly_spend is zero in": {"monthly_spend": lambda _: 0},
    "plan has values such as 'tier basic'": {"plan": lambda v: f"tier {v}"},
    "plan is pro in": {"plan": lambda _: "pro"},
    "plan is empty in": {"plan": lambda _: ""},
}


def changed(rows, change, start):
    return rows[:start] + [r | {k: f(r[k]) for k, f in change.items()} for r in rows[start:]]


@pytest.mark.parametrize("text", CHANGES)
@pytest.mark.parametrize("start", [0, 1000])
def test_a_change_in_all_rows_or_in_one_weeks_is_named(profile, text, start):
    rows = churn_rows(1060)
    if (start, text) == (0, "monthly_spend is empty in"):
        text, start = text, 5
    before = profile(rows[:1000])
    (found,) = drift_of(profile(changed(rows, CHANGES[text], start)), before).values()
    assert text in found


def test_a_change_between_old_and_new_rows_needs_no_champion_and_holds_only_once(profile):
    rows = churn_rows(1300, cents_from=1000)
    first = profile(rows[:1200])
    assert "in the last 200 rows" in drift_of(first, None)["monthly_spend"]
    assert drift_of(profile(rows[:1200]), first) == {}


def test_a_window_that_has_moved_on_shows_its_newest_rows_in_cents(profile):
    rows = churn_rows(1200, cents_from=1100)
    shuffled = list(np.random.default_rng(0).permutation(rows[200:]))
    assert [*drift_of(profile(shuffled), profile(rows[:1000]))] == ["monthly_spend"]


@pytest.mark.parametrize("column", ["label", "monthly_spend", "plan", "calls"])
def test_rows_that_are_sorted_have_not_drifted(profile, column):
    rows = churn_rows(1200)
    rows.sort(key=lambda row: float(row[column]) if column == "monthly_spend" else row[column])
    assert drift_of(profile(rows), None) == {}


def test_a_column_that_rises_steadily_has_not_drifted(profile):
    assert (
        drift_of(profile([r | {"total": n / 8} for n, r in enumerate(churn_rows(600))]), None) == {}
    )
