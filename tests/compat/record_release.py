"""Writes the archive that the compatibility tests open. It is not collected with the tests.

Copy it into tests/ of a checkout of the release, and there, as root:

    ARCHIVE=/path/to/RELEASE.tar.gz unshare --uts sh -c \\
        'hostname laptop && .venv/bin/pytest tests/record_release.py'
"""

import json
import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path

# The records name this folder, and so do the tests that open them somewhere else.
PROJECT = Path("/tmp/gpuflow-release")
PUMPS = {
    "name": "pumps",
    "store": "store",
    "data": {"source": "pumps", "label": "state", "drop": "serial"},
    "model": {"args": {"hidden": [8]}},
    "train": {"epochs": 20, "batch_size": 16},
    "gate": {"compare": "f1"},
}
SCRIPT = """echo '{"score": 7}' >"$GPUFLOW_OUTPUT_DIR/metrics.json"\n"""


# Its second checkpoint reuses a file of the first, which takes format 2.
SAVING = """
cd "$GPUFLOW_CHECKPOINT_DIR"
if [ -e base.bin ]; then
    { cat base.bin; ls -t step-*; } >"$GPUFLOW_OUTPUT_DIR/found.bin"
    exit
fi
echo base >base.bin; echo 8 >step-8.bin; echo 9 >step-9.bin
until ls "$STORE"/runs/saving-*/checkpoints/*/manifest.json 2>/dev/null; do sleep 0.2; done
echo base >base.bin; echo 10 >step-10.bin
sleep 600
"""


def record_later_features(gpuflow):
    """Record what release 210f0af did not have: reused files, a sweep and a pin."""
    (PROJECT / "saving").mkdir()
    train = {"command": SAVING, "workdir": "saving"}
    job = {"name": "saving", "store": "store", "train": train}
    job["environment"] = {"env": {"STORE": PROJECT / "store"}}
    run = gpuflow.start("run", gpuflow.job(job, "saving.json"), "--json")
    run.until_said("Stored checkpoint 2")
    run.process.send_signal(signal.SIGINT)
    facts = {"saving": run.ends(1).json}

    job = gpuflow.job(PUMPS | {"name": "swept", "gate": None}, "swept.json")
    grid = "--grid", "train.lr=[0.01, 0.05]", "--metric", "f1"
    facts["sweep"] = gpuflow("sweep", job, *grid, "--json").json
    gpuflow("promote", "swept@1", "--pin", "--why", "It is in use", "--store", "store")
    facts["swept_models"] = gpuflow("models", "swept", "--store", "store", "--json").json
    return facts


def test_record(impatient, cloud, api):
    from prefect.workers.process import ProcessWorker

    from support.command import EXAMPLES

    gpuflow, gpuflow.cwd, facts = impatient, PROJECT, {}
    shutil.rmtree(PROJECT, ignore_errors=True)
    shutil.copytree(EXAMPLES / "table/pumps", PROJECT / "pumps")
    for file in (PROJECT / "pumps").iterdir():
        # A file's time is part of the data's version, and tar keeps only whole seconds exactly.
        os.utime(file, (1e9, 1e9))
    (PROJECT / "code").mkdir()
    (PROJECT / "code/train.sh").write_text(SCRIPT)

    job = gpuflow.job(PUMPS, "pumps.json")
    facts["finished"] = gpuflow("run", job, "--json").json
    facts["models"] = gpuflow("models", "pumps", "--store", "store", "--json").json
    facts["predictions"] = gpuflow("predict", "pumps", "pumps/test.csv", "--store", "store").stdout
    facts["plan"] = gpuflow("plan", EXAMPLES / "aws.yaml", "--json").json

    longer = {"epochs": 200, "batch_size": 16, "checkpoint": {"every_steps": 100}}
    job = gpuflow.job(PUMPS | {"name": "longer", "train": longer}, "longer.json")
    run = gpuflow.start("run", job, "--json")
    run.until_said("Stored the checkpoint")
    run.process.send_signal(signal.SIGINT)
    facts["cancelled"] = run.ends(1).json

    train = {"command": 'echo 1 >"$GPUFLOW_CHECKPOINT_DIR/state"; sleep 600', "workdir": "code"}
    rented = {"name": "rented", "store": "store", "train": train, "target": cloud.target("aws")}
    job = gpuflow.job(rented | {"environment": {"python": "python3"}}, "rented.json")
    run = gpuflow.start("run", job)
    run.until_said("Stored checkpoint 1")
    run.process.kill()
    run.process.wait()
    facts["instance_tags"] = cloud.instances()[0].tags

    template = ProcessWorker.get_default_base_job_template()
    api.post("work_pools/", name="pool", type="process", base_job_template=template)
    train = {"command": "sh train.sh", "workdir": "code"}
    job = gpuflow.job({"name": "deployed", "store": "store", "train": train}, "deployed.json")
    gpuflow("deploy", job, "--pool", "pool")
    reaper = f"reaper/store-{facts['instance_tags']['gpuflow-store']}"
    kept = "name", "entrypoint", "path", "parameters", "parameter_openapi_schema"
    facts["deployments"] = {
        name: {key: api.deployment(name)[key] for key in kept}
        for name in ("distributed-training/deployed", reaper)
    }

    shutil.rmtree(PROJECT / "code")
    facts |= record_later_features(gpuflow)
    (PROJECT / "facts.json").write_text(json.dumps(facts))
    for file in (*PROJECT.rglob("*.log"), *PROJECT.rglob("*.json")):
        text = file.read_text().replace(sys.prefix, "/venv").replace(str(EXAMPLES), "/examples")
        file.write_text(text.replace(str(EXAMPLES.parent), "/gpuflow"))
    with tarfile.open(os.environ["ARCHIVE"], "w:gz") as archive:
        archive.add(PROJECT, ".")
    shutil.rmtree(PROJECT)
