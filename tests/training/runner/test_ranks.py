"""A node's launcher, started with the very command that the runner uses."""

import os
import signal
import subprocess
import sys
from dataclasses import fields
from types import SimpleNamespace

import pytest

from gpuflow.infra.remote.commands import runner_archive
from gpuflow.training.formats.launch import ARCHIVE, Launch, NodeShare
from gpuflow.training.formats.spec import DATASET
from gpuflow.training.runner.diagnosis import NodeJournal, first_cause
from gpuflow.training.runner.machine import NodeInfo, free_port
from gpuflow.training.runner.programs import Programs
from gpuflow.training.runner.ranks import FIRST_RANK
from support.ranks import DEFAULTS, Bench, Outcome

pytestmark = pytest.mark.slow

MODEL = """
import os, sys, torch

def build():
    print("rank", os.environ["RANK"], os.environ["LOCAL_RANK"], "of", os.environ["WORLD_SIZE"])
    print("cache", os.environ["TORCHINDUCTOR_CACHE_DIR"])
    print("unneeded", {{"PIL", "torchvision", "torch._dynamo"}} & sys.modules.keys())
    if os.environ["RANK"] == "1":
        {fault}
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 10))
"""
LATE_MASTER = """
import os, pathlib, socket, sys, time
from gpuflow.training.runner.ranks import fork_ranks

def meet(_):
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "1":
        socket.create_connection(master).sendall(b"met")
        return
    time.sleep(0.3)
    server = socket.create_server(master)
    server.settimeout(20)
    while server.accept()[0].recv(3) != b"met":
        pass

fork_ranks(meet, pathlib.Path(sys.argv[1]))
"""


def launched(folder, fault):
    bench = Bench(folder, shape=(4, 4))
    trainer = {
        "settings": DEFAULTS,
        "architecture": bench.architecture(bench.users_model(MODEL.format(fault=fault))),
        "preprocessing": bench.preprocessing,
        "bounds": {"train": [0, 320, 640], "test": [0, 50, 100]},
    }
    launch = Launch(
        **dict.fromkeys(each.name for each in fields(Launch))
        | {"number": 1, "purpose": "train", "trainer": trainer, "modules": ["torch", "numpy"]}
        | {"nodes": [NodeShare("node", 2, [], 0, None, None)], "device": "cpu", "backend": "gloo"}
        | {"keys": SimpleNamespace(pretrained=None), "env": {"PYTHONPROFILEIMPORTTIME": "1"}}
    )
    place = {"addresses": ["127.0.0.1"], "tool_cache": "/kept", "python": sys.executable}
    host = NodeInfo(0, "", 0, 0, str(folder), str(bench.shards), {}, **place)
    (attempt := host.attempt(1)).mkdir()
    (attempt / DATASET).write_bytes(bench.dataset.dump())
    (folder / ARCHIVE).write_bytes(runner_archive())
    command = Programs(launch, host, free_port(), []).main(restored_ranks=0)
    env = os.environ | command.env
    ended = subprocess.run(command.argv, cwd=command.cwd, env=env, capture_output=True, text=True)
    return Outcome(attempt, [ended.returncode]), ended.stderr.splitlines()


@pytest.fixture(autouse=True)
def no_cache_of_the_users(monkeypatch):
    # torch's compiler sets this in any process that imports it.
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)


def test_torch_is_imported_once_for_all_ranks(tmp_path):
    outcome, launchers_lines = launched(tmp_path, "pass")
    lines = [event["text"] for event in outcome.events("log")]
    assert outcome.codes == [0]
    assert sum(line.endswith(" torch.nn") for line in launchers_lines + lines) == 1
    said = {"rank 0 0 of 2", "rank 1 1 of 2", "cache /kept/torchinductor", "unneeded set()"}
    assert said <= set(lines)


def test_a_rank_that_crashes_is_the_cause_and_says_where(tmp_path):
    outcome, _ = launched(tmp_path, f"os.kill(os.getpid(), {signal.SIGSEGV:d})")
    journal = NodeJournal()
    for event in outcome.events("started") + outcome.events("ended"):
        journal.hear(event)
    message = first_cause({"node": journal}).message
    assert outcome.codes == [1]
    assert message.startswith("node, rank 1 crashed with SIGSEGV") and "in build" in message


def test_no_rank_is_refused_by_a_first_one_that_is_late(tmp_path):
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env = os.environ | master | {FIRST_RANK: "0", "LOCAL_WORLD_SIZE": "2"}
    ended = subprocess.run([sys.executable, "-c", LATE_MASTER, tmp_path], env=env)
    assert ended.returncode == 0, Outcome(tmp_path, []).events("log")
