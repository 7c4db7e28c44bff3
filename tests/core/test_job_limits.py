"""A job's text stays as it is written, and one that is too large is refused at once."""

import resource
import subprocess
import sys

import pytest

from gpuflow.core import Job
from gpuflow.core.job.document import parse_assignments

OWN = "name: a\ntrain: {command: run"


def test_words_that_yaml_knows_reach_a_program_as_they_are_written(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        "name: a\ntrain: {command: [run, TRUE], args: [--fp16, True, null, ~, 0x1F, 1e-3], "
        "warm_start: True}\nenvironment: {env: {A: False}}\ndata: {missing: [NULL]}\n"
    )
    job = Job.load(path)
    assert job.train.args == ["--fp16", "True", "null", "~", "0x1F", "1e-3"]
    assert (job.train.command, job.train.warm_start) == (["run", "TRUE"], True)
    assert (job.environment.env, job.data.missing) == ({"A": "False"}, ["NULL"])
    job = Job.load(path, parse_assignments(["train.args=[False]", "environment.env.A=TRUE"]))
    assert (job.train.args, job.environment.env) == (["False"], {"A": "TRUE"})


def test_anchors_and_merges_work(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        f"{OWN}}}\nmodel: {{args: {{a: &a {{x: [1, 2]}}, b: {{<<: *a, y: *a}}}}}}"
    )
    assert Job.load(path).model.args["b"] == {"x": [1, 2], "y": {"x": [1, 2]}}


def multiplying(line):
    levels = (f"  a{n}: &a{n} {line % ', '.join([f'*a{n - 1}'] * 10)}\n" for n in range(1, 10))
    return f"{OWN}}}\nmodel:\n args:\n  a0: &a0 {{x: 1}}\n{''.join(levels)}"


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (multiplying("[%s]"), "100,000 values"),
        (multiplying("{<<: [%s]}"), "100,000 values"),
        (f"{OWN}, args: &a [*a]}}", "50 levels"),
        (f"{OWN}, args: {'[' * 60}{']' * 60}}}", "50 levels"),
        ('{"name": ' + "[" * 60 + "]" * 60 + "}", "50 levels"),
        ('{"name": ' + "[" * 200_000, "50 levels"),
        ("#" * 1_000_001, "1 MB"),
    ],
    ids=["aliases", "merges", "a loop", "deep", "deep JSON", "endless JSON", "long"],
)
def test_past_a_limit_it_is_refused_within_little_time_and_memory(tmp_path, text, limit):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (500 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    (path := tmp_path / "job.yaml").write_text(text)
    argv = [sys.executable, "-c", "from gpuflow.cli.main import main; main()", "plan", path]
    done = subprocess.run(argv, capture_output=True, text=True, preexec_fn=cap)
    assert (done.returncode, f"limit of {limit}" in done.stderr) == (2, True), done.stderr
