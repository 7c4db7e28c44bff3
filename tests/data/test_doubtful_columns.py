"""Columns that can be read, and would teach a model nothing or the wrong thing."""

import numpy as np
import pytest

from gpuflow.core import BadInput
from support.retraining import write_rows

DICE = np.random.default_rng(0)
NOISE = DICE.normal(size=1000).round(3)
SORTED, MIXED = ["a"] * 500 + ["b"] * 500, list(DICE.choice(["a", "b"], 1000))


@pytest.fixture
def columns(shard, tmp_path):
    def columns(data=None, name="t.csv", **cells):
        rows = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
        return shard(write_rows(tmp_path / name, rows), **data or {})

    return columns


@pytest.mark.parametrize(
    ("name", "values", "labels"),
    [
        ("customer_id", range(10_000, 11_000), SORTED),
        ("customerId", DICE.choice(10**8, 1000, replace=False), MIXED),
        ("Ticket No.", range(1000), MIXED),
        ("ref", range(7000, 0, -7), SORTED),
    ],
)
def test_an_id_is_no_feature_unless_the_job_names_it(columns, name, values, labels):
    cells = {name: values, "x": NOISE, "label": labels}
    with pytest.raises(BadInput, match=f"column {name}: .* looks like an id"):
        columns(**cells)
    assert len(columns({"features": [name, "x"]}, **cells).dataset.features["columns"]) == 2


def test_whole_numbers_that_are_no_ids_pass(columns):
    cells = {"day": range(1000), "store_id": np.arange(1000) % 5, "paid": DICE.permutation(1000)}
    assert len(columns(**cells, label=MIXED).dataset.features["columns"]) == 3


def test_all_doubtful_columns_are_named_in_one_message(columns):
    reviews = [f"this was my visit number {min(n, 800)}" for n in range(1000)]
    names = [f"user{n}" for n in range(1000)]
    with pytest.raises(BadInput) as refusal:
        columns(id=range(1000), review=reviews, author=names, x=NOISE, label=MIXED)
    lines = str(refusal.value).splitlines()
    assert [line.partition("column ")[2].partition(":")[0] for line in lines] == [
        *("author", "review", "id")
    ]
    assert "is free text" in lines[1] and "data.drop" in lines[1]


@pytest.mark.parametrize("combined", [["rust scab", "scab rust"], ["rust|scab"], ["a;b", "b;a"]])
def test_labels_that_are_made_of_others_need_confirming(columns, combined):
    labels = (["rust", "scab", *combined] * 500)[:1000]
    with pytest.raises(BadInput, match=r"is made of other labels.*data\.categorical"):
        columns(x=NOISE, label=labels)
    confirmed = columns({"categorical": "label"}, x=NOISE, label=labels)
    assert confirmed.dataset.classes == sorted({*labels})


def test_labels_of_several_words_are_classes(columns):
    labels = ["apple scab", "apple rust", "healthy", "very healthy"] * 250
    assert len(columns(x=NOISE, label=labels).dataset.classes) == 4


def test_a_boolean_is_one_value_in_any_spelling(columns, shard, tmp_path):
    flags = np.array(MIXED) == "a"
    spelt = {}
    for words in ("True False", "TRUE FALSE", "true false", "yes no"):
        cells = np.where(flags, *words.split())
        sharded = columns(name=f"all/{len(spelt)}.csv", x=NOISE, member=cells, label=cells)
        spelt[words] = [x for x, _ in sharded.samples("test")]
    assert all(each == spelt["True False"] for each in spelt.values())
    joined = shard(tmp_path / "all")
    assert (
        len(joined.dataset.classes) == len(joined.dataset.features["columns"][0]["categories"]) == 2
    )
    x, labels = joined.read("train")
    assert [joined.dataset.classes.index(each) for each in labels] == list(x[:, 0])


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (["猫", "犬"], "shift_jis"),
        (["正常", "異常"], "shift_jis"),
        (["はい", "いいえ"], "shift_jis"),
        (["ネコ", "イヌ"], "euc_jp"),
        (["合格", "不合格"], "gbk"),
        (["정상", "불량"], "euc_kr"),
        (["ήλιος", "φως"], "cp1253"),
        (["mały", "duży"], "cp1250"),
    ],
)
def test_text_in_another_encoding_is_refused_and_then_read_right(table, labels, encoding):
    content = "x,label\n" + "".join(f"{x},{labels[n % 2]}\n" for n, x in enumerate(NOISE[:100]))
    with pytest.raises(BadInput, match=r"data\.encoding"):
        table(content.encode(encoding))
    assert table(content.encode(encoding), encoding=encoding).dataset.classes == sorted(labels)


@pytest.mark.parametrize("labels", [["5 €", "ok"], ["£5", "£6"], ["20 °C", "été"], ["año", "niño"]])
def test_few_western_words_are_read_right_too(table, labels):
    content = "x,label\n" + "".join(f"{x},{labels[n % 2]}\n" for n, x in enumerate(NOISE[:100]))
    assert table(content.encode("cp1252")).dataset.classes == sorted(labels)


def test_excels_western_text_is_read_right(table):
    labels = [
        "Größe",
        "créée",
        "São João",
        "à l\u2019œil",
        "¿Sí?",
        "5 €",
        "“ok”",
        "m²",
        "20 °C",
        "€€€€",
    ]
    labels += ["Hyvää", "Ærø", "«été»", "A \u2013 B", "µm", "Åland", "½ l", "informação"]
    content = "x;label\n" + "".join(f"{n}.5;{labels[n % len(labels)]}\n" for n in range(200))
    assert table(content.encode("cp1252")).dataset.classes == sorted(labels)
