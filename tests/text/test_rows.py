"""Rows as people have them, and the checks that come before anything is rented."""

import csv
import gzip
import io
import json
import re
import subprocess
import sys
import tracemalloc
import zipfile

import pandas as pd
import pytest

from gpuflow.core.errors import BadInput
from gpuflow.data.text.json_rows import read_json
from support.language import CHATML, tickets, tiny_model, tiny_tokenizer, write_rows

pytestmark = pytest.mark.slow

ROWS = tickets(40)
PAIRS = [[turn["content"] for turn in row["messages"]] for row in ROWS]
LAYOUTS = {
    "sharegpt": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "completion": lambda q, a: {"prompt": q, "completion": f" {a}"},
    "question": lambda q, a: {"Question": q, "Answer": a},
    "turns": lambda q, a: {
        "prompt": [{"role": "user", "content": [{"type": "text", "text": q}]}],
        "completion": [{"role": "assistant", "content": a}],
    },
}


def as_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
FLAT = [LAYOUTS["alpaca"](*pair) for pair in PAIRS]
FILES = {
    "windows.jsonl": ("\ufeff" + LINES.replace("\n", "\r\n\r\n")).encode(),
    "powershell.jsonl": LINES.encode("utf-16"),
    "joined.jsonl": LINES.replace("\n", "", 1).encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "list.jsonl": json.dumps(ROWS).encode(),
    "lines.json": LINES.encode(),
    "spread.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}).encode(),
    "bare.jsonl": "".join(json.dumps(row["messages"]) + "\n" for row in ROWS).encode(),
    "nested.parquet": pd.DataFrame(ROWS).to_parquet(),
    "flat.csv": as_csv(FLAT).encode(),
    "excel.csv": as_csv(FLAT, delimiter=";").encode("utf-8-sig"),
    "cells.csv": as_csv([{"messages": json.dumps(row["messages"])} for row in ROWS]).encode(),
    "pandas.csv": pd.DataFrame(ROWS).to_csv().encode(),
    "rows.zip": zipped("export/rows.jsonl", LINES),
}


@pytest.fixture
def clean(shard, tmp_path):
    return shard(write_rows(tmp_path / "clean.jsonl", ROWS))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_tokens_masks_and_split(shard, clean, tmp_path, layout):
    found = shard(write_rows(tmp_path / "a.jsonl", [LAYOUTS[layout](*pair) for pair in PAIRS]))
    assert (found.rows("train"), found.rows("test")) == (clean.rows("train"), clean.rows("test"))
    assert len(clean.rows("train")) > len(clean.rows("test")) > 0


def test_a_conversation_that_is_written_out_as_text_gives_the_same_tokens(shard, tmp_path):
    tokenizer = tiny_tokenizer("{{ bos_token }}" + CHATML)
    model = tiny_model(tmp_path / "model", tokenizer=tokenizer)
    texts = [{"text": tokenizer.apply_chat_template(r["messages"], tokenize=False)} for r in ROWS]

    def tokens(name, rows):
        found = shard(write_rows(tmp_path / name, rows), model=model)
        return sorted(each for each, _ in found.rows("train") + found.rows("test"))

    assert tokens("texts.jsonl", texts) == tokens("turns.jsonl", ROWS)


@pytest.mark.parametrize("name", FILES)
def test_each_way_to_save_them_gives_the_same(shard, clean, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    found = shard(tmp_path / name)
    assert (found.rows("train"), found.rows("test")) == (clean.rows("train"), clean.rows("test"))


def test_alpacas_input_system_and_history_are_turns(shard, tmp_path):
    row = {"instruction": "Add", "input": "1 2", "output": "3", "system": "Sum.", "id": 1}
    write_rows(tmp_path / "rows/train.jsonl", [row | {"history": [["Ready?", "Yes"]]}])
    write_rows(tmp_path / "rows/test.jsonl", ROWS[:1])
    said = shard(tmp_path / "rows").said.replace("<|im_start|>", "").replace("<|im_end|>", ".")
    assert "train.jsonl, line 1, as the model sees it" in said
    assert (
        "system\nSum..\nuser\nReady?.\nassistant\n⟦Yes.⟧\nuser\nAdd\n\n1 2.\nassistant\n⟦3.⟧"
        in said
    )
    assert "train.jsonl: not used: id" in said


def test_the_tokens_are_counted_and_said_again_when_the_shards_are_reused(shard, clean, tmp_path):
    rows = clean.read("train")[0]
    tokens, trained = sum(len(row.tokens) for row in rows), sum(row.trained for row in rows)
    again = shard(tmp_path / "clean.jsonl")
    for found in (clean, again):
        assert f"An epoch has {tokens:,} tokens, of which {trained:,} " in found.said
    assert "0 shards written" in again.said and "⟦team:" in again.said


def turns(*pairs):
    return json.dumps({"messages": [{"role": r, "content": c} for r, c in pairs]})


BAD_LINES = {
    "not valid JSON: Expecting ',' delimiter": '{"prompt": "a" "completion": "b"}',
    "should have messages.*and has foo": '{"foo": 1}',
    "should be an object": "7",
    "has prompt, and no completion": '{"prompt": "a"}',
    "no token to train on": turns(("user", "a")),
    "the assistant's, is empty": turns(("user", "a"), ("assistant", " ")),
    "its completion is empty": '{"prompt": "a", "completion": ""}',
    "its messages is empty": '{"messages": [], "id": 1}',
    "has the role 'robot'": turns(("user", "a"), ("robot", "b")),
    "its turn 1 should be text": turns(("user", [{"type": "image"}]), ("assistant", "b")),
    r"holds <\|im_end\|>": turns(("user", "a<|im_end|>"), ("assistant", "b")),
    "half of an emoji": '{"text": "a \\ud83d"}',
    r"has 3\d\d tokens, so its answer would be cut at 256": turns(
        ("user", "~" * 300), ("assistant", "b")
    ),
    "nested too deeply": "[" * 100_000,
}


@pytest.mark.parametrize("problem", BAD_LINES)
def test_a_bad_row_is_named_by_its_line_and_left_out_only_on_request(
    shard, clean, tmp_path, problem
):
    lines = LINES.splitlines()
    (file := tmp_path / "a.jsonl").write_text(
        "\n".join([*lines[:5], "", BAD_LINES[problem], *lines[5:]])
    )
    with pytest.raises(BadInput, match=f"(?s)1 row cannot be used.*a.jsonl, line 7: .*{problem}"):
        shard(file)
    found = shard(file, skip_unreadable=True)
    assert found.rows("train") == clean.rows("train")
    assert re.search(f"Left out 1 row:\n  a.jsonl, line 7: .*{problem}", found.said)


def test_the_length_that_would_hold_all_rows_is_named_and_does(shard, clean, tmp_path):
    longest = clean.dataset.features["longest"]
    with pytest.raises(BadInput, match=f"A train.max_length of {longest} would hold"):
        shard(tmp_path / "clean.jsonl", {"max_length": longest - 1})
    assert shard(tmp_path / "clean.jsonl", {"max_length": longest}).rows("test") == clean.rows(
        "test"
    )
    with pytest.raises(BadInput, match="takes at most 256 tokens"):
        shard(tmp_path / "clean.jsonl", {"max_length": 257})


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        (
            "a.jsonl",
            LINES.encode() + '{"text": "café"}'.encode("cp1252"),
            "line 41: it is not UTF-8",
        ),
        ("a.json", b'[\n{"text": "a"},\n{"text":\n "b" "c"}]', "line 4: it is not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"txt": "b"}]', "line 3: it should have messages"),
        ("a.json", b'[{"text": "a"},\n', "line 2: the list does not end"),
        ("a.csv", b'prompt,completion\na,"b\nc"\nd,\n', "row 4: its completion is empty"),
        ("a.jsonl", b"", "has no rows"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-30], "is truncated"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_broken_file_is_named_with_its_line(shard, tmp_path, name, content, problem):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=problem):
        shard(tmp_path / name)


def test_held_out_rows_that_are_also_trained_on_are_named_in_any_layout(shard, tmp_path):
    write_rows(tmp_path / "rows/train.jsonl", ROWS[:30])
    write_rows(tmp_path / "rows/test.jsonl", [*ROWS[30:], FLAT[4]])
    with pytest.raises(BadInput, match=r"test.jsonl, line 11: it is also train.jsonl, line 5"):
        shard(tmp_path / "rows")
    found = shard(tmp_path / "rows", skip_unreadable=True)
    assert (found.dataset.samples("train"), found.dataset.samples("test")) == (30, 10)


def test_copies_and_groups_stay_on_one_side(shard, tmp_path):
    found = shard(write_rows(tmp_path / "a.jsonl", ROWS * 2))
    assert not any(row in found.rows("train") for row in found.rows("test"))
    rows = [row | {"customer": at % 10} for at, row in enumerate(ROWS)]
    found = shard(write_rows(tmp_path / "b.jsonl", rows), split={"by": "customer", "fraction": 0.4})
    assert found.dataset.samples("test") % 4 == 0 and "not used" not in found.said


def test_only_a_new_file_or_another_tokenizer_is_tokenised_again(shard, tmp_path):
    write_rows(tmp_path / "rows/may.jsonl", ROWS)
    first = shard(tmp_path / "rows")
    write_rows(tmp_path / "rows/june.jsonl", tickets(40, seed=1))
    assert "2 shards written, 2 reused" in shard(tmp_path / "rows").said
    (tmp_path / "rows/june.jsonl").unlink()
    other = tiny_model(tmp_path / "other", tokenizer=tiny_tokenizer(size=300))
    found = shard(tmp_path / "rows", model=other)
    assert found.dataset.version != first.dataset.version
    assert found.dataset.samples("test") == first.dataset.samples("test")


def test_a_model_that_cannot_do_the_task_is_refused(shard, clean, tmp_path):
    plain = tiny_model(tmp_path / "plain", tokenizer=tiny_tokenizer(None))
    with pytest.raises(BadInput, match=r"no chat template, and clean.jsonl, line 1 is a conv"):
        shard(tmp_path / "clean.jsonl", model=plain)
    with pytest.raises(BadInput, match="needs a causal language model, and this is a distilbert"):
        shard(tmp_path / "clean.jsonl", model=tiny_model(tmp_path / "bert", "distilbert"))
    for file in plain.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(BadInput, match="tokenizer"):
        shard(tmp_path / "clean.jsonl", model=plain)


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from gpuflow.core.job.schema import job_from
from gpuflow.core.store import open_store
from gpuflow.data.sharding import shard_dataset
sections = {"data": {"source": sys.argv[1]}, "model": {"name": "hf:" + sys.argv[2]}}
job = job_from({"name": "x", "target": {"kind": "ssh", "hosts": ["a"]}, **sections})
print(shard_dataset(job, open_store(sys.argv[3])).layout)
"""


def test_a_laptop_with_no_torch_makes_the_same_shards(clean, base, tmp_path):
    argv = [sys.executable, "-c", WITHOUT_TORCH, tmp_path / "clean.jsonl", base, tmp_path / "other"]
    assert subprocess.check_output(argv, text=True).strip() == clean.dataset.layout


def test_a_json_list_is_read_in_bounded_memory(tmp_path):
    (file := tmp_path / "a.json").write_text(json.dumps(ROWS * 500, indent=1))
    tracemalloc.start()
    try:
        lines = sum(line for line, _ in read_json(lambda _: file.open("rb"), "a.json", None))
        assert tracemalloc.get_traced_memory()[1] < file.stat().st_size / 5
    finally:
        tracemalloc.stop()
    assert lines == sum(range(2, 12 * 20_000, 12))


REVIEWS = [{"id": at, "review": f"{q}", "stars": at % 3 + 1} for at, (q, _) in enumerate(PAIRS)]


def test_labelled_texts_are_the_same_from_any_format(shard, tmp_path):
    (tmp_path / "a.csv").write_text(as_csv(REVIEWS))
    pd.DataFrame(REVIEWS).to_parquet(tmp_path / "a.parquet")
    write_rows(tmp_path / "a.jsonl", REVIEWS)
    found = [shard(file, text="review", label="stars") for file in tmp_path.glob("a.*")]
    assert [each.dataset.classes for each in found] == [["1", "2", "3"]] * 3
    assert found[0].rows("test") == found[1].rows("test") == found[2].rows("test") != []
    numbers = shard(tmp_path / "a.csv", {"task": "regression"}, text="review", label="stars")
    assert numbers.dataset.features["target"]["mean"] == pytest.approx(
        numbers.read("train")[1].mean()
    )


def test_labelled_texts_that_are_empty_cut_or_absent_are_named(shard, tmp_path):
    (file := tmp_path / "a.csv").write_text(as_csv([*REVIEWS, {"id": 0, "review": "", "stars": 1}]))
    with pytest.raises(BadInput, match=r"a.csv, row 42: its review is empty"):
        shard(file, text="review", label="stars")
    with pytest.raises(BadInput, match=r"no column reviews, which data.text needs. Did you mean"):
        shard(file, text="reviews", label="stars")
    found = shard(file, {"max_length": 8}, text="review", label="stars", skip_unreadable=True)
    assert "only the first 8 tokens are read of 40 texts, such as a.csv, row 2" in found.said
