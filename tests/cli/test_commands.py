import re
import subprocess
import sys

import pytest

from gpuflow.core import BadInput, Job
from gpuflow.infra.targets.plan import plan_for
from support.command import Command
from support.data import write_idx

pytestmark = pytest.mark.slow

DIGITS = {"data": {"source": "sklearn:digits"}}
# Runs the command with some packages as good as not installed, and says what it imported.
PROBE = """
import atexit, sys
sys.modules.update(dict.fromkeys(["gcsfs", "ocifs"]))
atexit.register(lambda: print("heavy:", sorted({"torch", "prefect"} & sys.modules.keys())))
from gpuflow.cli.main import main
main()
"""


@pytest.fixture
def offline(home, tmp_path):
    with Command(home, tmp_path) as command:
        yield command


def probe(*arguments):
    argv = [sys.executable, "-c", PROBE, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True)


def test_help_imports_nothing_heavy():
    result = probe("--help")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "heavy: []")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({**DIGITS, "train": {"epoch": 1}}, "Did you mean train.epochs?"),
        ({**DIGITS, "target": {"nodes": "two"}}, "target.nodes: should be a whole number"),
        ({"data": {"source": "absent.csv"}}, "absent.csv does not exist"),
        ({"data": {"source": "torchvision:mnist"}}, "Did you mean torchvision:MNIST?"),
        ({**DIGITS, "store": "gs://bucket/x"}, "store: gs:// needs gcsfs"),
        ({"data": {"source": "oci://bucket@space/x"}}, "gpuflow[oci]"),
        ({"train": {"script": "broken.py"}}, "broken.py is not valid Python"),
        ({**DIGITS, "model": {"name": "net.py:biuld"}}, "Did you mean build?"),
        ({**DIGITS, "model": {"args": {"hiden": [1]}}}, "model.args.hiden"),
        ({**DIGITS, "environment": {"python": "no/python"}}, "environment.python: there is no"),
        ({**DIGITS, "target": {"kind": "ssh", "hosts": "a", "key": "k"}}, "target.key: "),
        ({**DIGITS, "environment": {"secrets": {"A": "env:UNSET_1"}}}, "UNSET_1 is not set"),
    ],
)
def test_a_bad_job_is_exit_2_with_nothing_heavy_imported_or_started(offline, job, message):
    (offline.cwd / "broken.py").write_text("def (")
    (offline.cwd / "net.py").write_text("def build(): ...")
    result = probe("run", offline.job(job))
    assert (result.returncode, result.stdout) == (2, "heavy: []\n")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not offline.home.exists()


def test_a_truncated_data_file_is_exit_2_and_starts_nothing(gpuflow):
    write_idx(gpuflow.cwd / "idx", zipped=True)
    torn = gpuflow.cwd / "idx" / "train-images-idx3-ubyte.gz"
    torn.write_bytes(torn.read_bytes()[:900])
    run = gpuflow("run", "--set", "data.source=idx", "--json", code=2)
    assert f"{torn.name} is truncated" in run.json["error"]
    assert "Traceback" not in run.stderr
    assert gpuflow("runs", "--json").json == {"runs": []}
    assert not (gpuflow.home / "nodes").exists()


@pytest.mark.long
def test_a_diverged_run_says_so_and_is_not_retried(gpuflow):
    run = gpuflow("run", "--set", "train.lr=1e30", "--json", code=1)
    assert "the loss is not finite" in run.json["error"]
    assert "Trying again" not in run.stderr
    assert gpuflow("show", run.json["run_id"], "--json").json == run.json


def test_init_writes_a_valid_job_and_overwrites_nothing(offline):
    blanks = {
        "ssh": {"target.hosts": "a"},
        "vertex": {"store": "gs://a/b", "target.project": "ours"},
        "databricks": {"target.volume": "/Volumes/a/b/c"},
        "kubernetes": {"store": "s3://a/b"},
    }
    for kind, filled in blanks.items():
        said = offline("init", kind, "--output", kind).stdout
        assert all(name.rpartition(".")[2] in said for name in filled)
        with pytest.raises(BadInput):
            plan_for(Job.load(offline.cwd / kind))
        assert plan_for(Job.load(offline.cwd / kind, filled)).targets[0].target == kind
    for kind in ("gcp", "aws", "oci", "azure", "runpod"):
        offline("init", kind, "--output", kind)
        assert Job.load(offline.cwd / kind).target.kind == kind
        assert not re.search(r"://|my-|example|203\.0", (offline.cwd / kind).read_text())
    offline("init", "local")
    assert Job.load(offline.cwd / "job.yaml").target.nodes == 2
    assert "exists already" in offline("init", "local", code=2).stderr
    assert "Did you mean local?" in offline("init", "locl", code=2).stderr


@pytest.mark.parametrize("command", ["show", "logs", "resume", "down"])
def test_an_unknown_run_is_exit_2(offline, command):
    assert "There is no run ../x" in offline(command, "../x", code=2).stderr


def test_a_damaged_record_is_reported_and_makes_reap_doubt(offline, store):
    store.write("runs/torn/record.json", b'{"format": 1, "run_')
    assert "runs/torn/record.json is not valid JSON" in offline("runs").stderr
    assert "torn" in offline("reap", code=4).stderr
