import json
import textwrap
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image

from support.command import EXAMPLES
from support.wheels import write_wheel

pytestmark = pytest.mark.slow

DDP = """
import os, signal, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""


@pytest.fixture
def code(gpuflow):
    folder = gpuflow.cwd / "project"
    folder.mkdir()

    def write(files, train, nodes=2, **sections):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        document = {"target": {"nodes": nodes}, "train": train, **sections}
        return gpuflow.job(document, "project/job.json")

    write.folder = folder
    return write


def test_an_exception_fails_the_run_once_with_the_first_ranks_traceback(gpuflow, code):
    script = """
        def load_batch():
            raise KeyError("no such column")
        try:
            if rank == 1:
                load_batch()
            dist.barrier()
        finally:
            # Its peer fails, and says so, well before this rank does.
            dist.destroy_process_group()
            time.sleep(rank)
    """
    job = code({"train.py": DDP + textwrap.dedent(script)}, {"script": "train.py"})
    run = gpuflow("run", job, "--json", code=1)
    error = run.json["error"]
    assert error.startswith("node-1, rank 1 failed")
    assert "in load_batch" in error
    assert "KeyError: 'no such column'" in error
    assert "Trying again" not in run.stderr


@pytest.mark.long
def test_a_killed_script_is_retried_with_its_last_whole_save_on_every_node(gpuflow, code):
    script = """
        path = os.path.join(sys.argv[1], "state.pt")
        step = torch.load(path)["step"] if os.path.exists(path) else 0
        print("starting at", step)
        dist.barrier()
        if rank == 0 and step == 0:
            torch.save({"step": 1}, path)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 0 and not os.path.exists(sys.argv[2]):
            open(sys.argv[2], "w").close()
            torch.save({"step": 2, "weights": torch.ones(9999)}, path)
            os.truncate(path, 20000)
            os.kill(os.getpid(), signal.SIGTERM)
        dist.barrier()
        if rank == 0:
            torch.save({"step": step}, "beside-the-script.pt")
    """
    train = {"script": "train.py", "args": ["$GPUFLOW_CHECKPOINT_DIR", gpuflow.cwd / "died"]}
    run = gpuflow("run", code({"train.py": DDP + textwrap.dedent(script)}, train), "--json")
    for rank in (0, 1):
        said = [line for line in run.stderr.splitlines() if f"rank {rank}] starting at" in line]
        assert [line[-1] for line in said] == ["0", "1", "1"]
    assert "looks unfinished" in run.stderr
    assert {path.name for path in Path(run.json["model"]).iterdir()} == {
        "beside-the-script.pt",
        "checkpoint",
        "gpuflow.json",
    }


REPORT = """
    import json, os, pathlib, subprocess, sys
    from training import answer
    data = pathlib.Path(os.environ["GPUFLOW_DATA_DIR"])
    seen = {
        "env": {k: v for k, v in os.environ.items() if k.startswith(("GPUFLOW", "MASTER", "MODE"))},
        "args": sys.argv[1:],
        "data": {str(p.relative_to(data)): p.read_text() for p in data.rglob("*") if p.is_file()},
        "code": sorted(os.listdir()),
        "answer": answer,
    }
    name = f"node-{os.environ['GPUFLOW_NODE_RANK']}.json"
    pathlib.Path(os.environ["GPUFLOW_OUTPUT_DIR"], name).write_text(json.dumps(seen))
    subprocess.Popen(["sleep", "600"], start_new_session=True)
"""


@pytest.mark.parametrize("each_node", ["all", "share"])
def test_a_command_gets_its_variables_arguments_code_and_files(gpuflow, code, each_node):
    data = {f"part {n}/é{n}.txt": f"row {n}" for n in range(5)} | {".zattrs": "{}"}
    files = {f"data/{name}": text for name, text in data.items()}
    files |= {"report.py": REPORT, "training/__init__.py": "answer = 42", "data/.DS_Store": ""}
    files |= {".gitignore": "*.bin", "big.bin": ""}
    args = ["${GPUFLOW_NODE_RANK}/$GPUFLOW_NUM_NODES", "$MODE", "a b; $(false) $HOME", 3.5]
    job = code(
        files,
        {"command": "python report.py", "args": args},
        data={"source": "data", "each_node": each_node},
        environment={"env": {"MODE": "offline"}},
    )
    model = Path(gpuflow("run", job, "--json").json["model"])
    nodes = [json.loads((model / f"node-{rank}.json").read_text()) for rank in (0, 1)]
    for rank, node in enumerate(nodes):
        assert node["args"] == [f"{rank}/2", "offline", "a b; $(false) $HOME", "3.5"]
        assert node["env"]["GPUFLOW_NODE_ADDRS"] == "127.0.0.1,127.0.0.1"
        assert node["env"]["GPUFLOW_GPUS_PER_NODE"] == "0"
        assert node["env"]["MASTER_PORT"] == nodes[0]["env"]["MASTER_PORT"]
        assert set(node["code"]) - {"__pycache__"} == {
            *(".gitignore", "job.json", "report.py", "training")
        }
        assert (node["answer"], len(node["data"])) == (42, 6 if each_node == "all" else 3)
    assert nodes[0]["data"] | nodes[1]["data"] == data


def test_an_evaluation_script_scores_all_nodes_output(gpuflow, code):
    evaluate = """
        import json, pathlib, sys
        out = pathlib.Path(sys.argv[1])
        scores = {"parts": len(list(out.glob("part-*"))), "val": {"loss": 0.25}, "note": "text"}
        (out / "metrics.json").write_text(json.dumps(scores))
    """
    command = 'touch "$GPUFLOW_OUTPUT_DIR/part-$GPUFLOW_NODE_RANK"'
    scoring = {"script": "score.py", "args": "$GPUFLOW_OUTPUT_DIR"}
    job = code({"score.py": evaluate}, {"command": command}, evaluate=scoring)
    assert gpuflow("run", job, "--json").json["metrics"] == {"parts": 2, "val.loss": 0.25}


def test_a_secret_reaches_the_program_and_nothing_else(gpuflow, code, prefect_url):
    secret = gpuflow.env["PLANTED"] = "hunter2-planted-secret"
    script = """
        import os, psutil
        token = os.environ["TOKEN"]
        assert token == "hunter2-planted" + "-secret"
        assert not any(token in str(p.info) for p in psutil.process_iter(["cmdline"]))
        assert os.system('grep -rqF -e "$TOKEN" "$GPUFLOW_HOME"')
        print("the token is", token)
        raise SystemExit(f"bad token {token}")
    """
    environment = {"secrets": {"TOKEN": "env:PLANTED"}}
    job = code({"t.py": script}, {"command": ["python", "t.py"]}, 1, environment=environment)
    run = gpuflow("run", job, "--json", code=1)
    assert "the token is ***" in run.stderr
    assert "bad token ***" in run.json["error"]
    in_prefect = [httpx.post(f"{prefect_url}/{kind}/filter").text for kind in ("logs", "flow_runs")]
    stored = [p.read_bytes().decode("latin-1") for p in gpuflow.home.rglob("*") if p.is_file()]
    assert not any(secret in text for text in [run.stdout, run.stderr, *in_prefect, *stored])


@pytest.mark.long
@pytest.mark.parametrize("kind", ["requirements.txt", "pyproject.toml"])
def test_requirements_are_built_once_and_the_users_torch_pin_is_kept(gpuflow, code, kind):
    wheels = gpuflow.cwd / "wheels"
    for version in ("2.7.0", "2.99.0"):
        # Each stands for the real torch, which it puts on the path.
        write_wheel(wheels, "torch", version, with_tests_packages=True)
    write_wheel(wheels, "in_house", "1.0")
    files = {
        "requirements.txt": "-r more/base.txt\nin_house\n",
        "more/base.txt": "torch==2.7.0\n",
        "pyproject.toml": """
            [project]
            name = "project"
            version = "1"
            dependencies = ["torch==2.7.0", "in_house"]
        """,
        "train.py": """
            import importlib.metadata, in_house, sys
            print("torch", importlib.metadata.version("torch"), "in", sys.prefix)
        """,
    }
    environment = {"requirements": kind, "env": {"UV_FIND_LINKS": wheels}}
    job = code(files, {"script": "train.py"}, 1, environment=environment)
    first = gpuflow("run", job)
    assert "built the environment" in first.stderr
    assert f"torch 2.7.0 in {gpuflow.home}" in first.stderr
    if kind == "requirements.txt":
        assert "reused the environment" in gpuflow("run", job).stderr
        (code.folder / "more" / "base.txt").write_text("torch==1.0.0\n")
        assert "torch==1.0.0" in gpuflow("run", job, "--json", code=1).json["error"]


@pytest.mark.long
def test_a_rehearsal_stops_a_script_after_a_few_steps(gpuflow):
    job = EXAMPLES / "script" / "job.yaml"
    remote = "target={kind: ssh, hosts: [a, b, c], key: /not/here}", "environment.python=/there/py"
    run = gpuflow("run", job, "--rehearse", "--set", remote[0], "--set", remote[1], "--json")
    assert "stopping the script after 5 optimizer steps" in run.stderr
    assert "epoch 1:" not in run.stderr
    assert (run.json["rehearsal"], run.json["target"], len(run.json["nodes"])) == (True, "local", 2)


@pytest.mark.long
def test_a_rehearsal_shows_a_bug_in_a_model_and_a_sound_model_stands_alone(gpuflow, code):
    files = {
        "nets/net.py": """
            from torch import nn
            from layers import head
            def build(num_classes, width):
                return nn.Sequential(nn.Flatten(), head(width, num_classes))
        """,
        "nets/layers.py": "from torch.nn import Linear as head",
        "unused.py": "",
    }
    model = {"name": "nets/net.py:build", "args": {"width": 63}}
    job = code(files, {"epochs": 1000}, 1, model=model, data={"source": "sklearn:digits"})
    assert "cannot be multiplied" in gpuflow("run", job, "--rehearse", code=1).stderr

    run = gpuflow("run", job, "--rehearse", "--set", "model.args.width=64", "--json")
    assert "step 5," in run.stderr
    kept = {path.name for path in Path(run.json["model"], "code").rglob("*.py")}
    assert kept == {"net.py", "layers.py"}
    np.save(gpuflow.cwd / "new.npy", np.zeros((3, 8, 8), np.uint8))
    code.folder.rename(gpuflow.cwd / "moved")
    Image.new("RGB", (20, 20)).save(gpuflow.cwd / "black.png")
    inputs = "new.npy", "black.png", "--json"
    predicted = gpuflow("predict", run.json["model"], *inputs).json["predictions"]
    assert [each["row"] for each in predicted] == [0, 1, 2, None]
    assert predicted[3]["confidence"] == pytest.approx(predicted[0]["confidence"], abs=1e-5)


@pytest.mark.long
def test_a_run_with_a_bucket_as_its_store(gpuflow, bucket):
    job = {"store": f"{bucket}/store", "data": {"source": "sklearn:digits"}, "train": {"epochs": 1}}
    result = gpuflow("run", gpuflow.job(job), "--json").json
    assert result["model"].startswith(bucket)
    assert gpuflow("runs", "--store", f"{bucket}/store", "--json").json == {"runs": [result]}
    assert "[teardown] done" in gpuflow("logs", result["run_id"], "--store", job["store"]).stdout


def test_tf_config_names_a_worker_on_each_node_unless_it_is_set(gpuflow, code):
    command = 'echo "$TF_CONFIG" >"$GPUFLOW_OUTPUT_DIR/$GPUFLOW_NODE_RANK"'
    result = gpuflow("run", code({}, {"command": command}), "--json").json
    first, second = (json.loads(Path(result["model"], rank).read_text()) for rank in "01")
    assert (first["cluster"], len(set(first["cluster"]["worker"]))) == (second["cluster"], 2)
    assert [first["task"], second["task"]] == [{"type": "worker", "index": n} for n in (0, 1)]
    gpuflow.env["TF_CONFIG"] = "the platform's"
    result = gpuflow("run", code({}, {"command": command}, nodes=1), "--json").json
    assert Path(result["model"], "0").read_text() == "the platform's\n"


def test_arguments_arrive_as_written_and_links_in_the_output_are_kept_or_named(gpuflow, code):
    script = """
        import json, os, pathlib, sys
        os.chdir(os.environ["GPUFLOW_OUTPUT_DIR"])
        os.mkdir("step-9")
        pathlib.Path("step-9/w.bin").write_text(json.dumps(sys.argv[1:]))
        links = {"best": "step-9", "last": "best/w.bin", "step-9/up": "..", "out": "/etc/passwd"}
        for name, target in (links | {"gone": "absent", "self": "self"}).items():
            os.symlink(target, name)
    """
    args = ["--m", "5", "--", "--n", "-h", "--nnodes=3", "", "a b"]
    run = gpuflow(
        "run", code({"train.py": script}, {"script": "train.py", "args": args}, 1), "--json"
    )
    model = Path(run.json["model"])
    files = {str(path.relative_to(model)) for path in model.rglob("*") if path.is_file()}
    assert files == {"gpuflow.json", "step-9/w.bin", "best/w.bin", "last"}
    assert json.loads((model / "best/w.bin").read_text()) == args
    assert all(
        f"The link {name} is left out" in run.stderr for name in ("out", "gone", "step-9/up")
    )


@pytest.mark.long
def test_saves_that_the_first_node_deletes_go_on_the_others_too(gpuflow, code):
    command = """
        cd "$GPUFLOW_CHECKPOINT_DIR"
        for step in 1 2 3 4 5 6; do
            mkdir step-$step && echo $step >step-$step/rank-$GPUFLOW_NODE_RANK
            [ $GPUFLOW_NODE_RANK != 0 ] || rm -rf step-$((step - 1))
            until grep -qs step-$step/rank-1 "$STORE"/runs/*/checkpoints/*/manifest.json; do
                sleep 0.1
            done
            sleep 0.5
        done
        ls >"$GPUFLOW_OUTPUT_DIR/on-$GPUFLOW_NODE_RANK"
    """
    environment = {"env": {"STORE": gpuflow.home / "store"}}
    result = gpuflow("run", code({}, {"command": command}, environment=environment), "--json").json
    assert set(Path(result["model"], "on-1").read_text().split()) <= {"step-5", "step-6"}
    manifest = max(gpuflow.only_run().glob("checkpoints/*/manifest.json")).read_text()
    assert "step-6/rank-1" in manifest and "step-3" not in manifest
