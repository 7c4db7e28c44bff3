"""Large checkpoints, and lost nodes, on the stand-in clouds. Needs root and `make tools`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from contest import ROOT, contest, print_ratios

sys.path.insert(0, str(ROOT / "tests"))

from gpuflow.core.store import open_store
from gpuflow.training.formats.grant import Scope
from support.cloud.world import STORES, World
from support.command import Command
from support.hosts import Network
from support.servers import prefect_server

ENDPOINT = "https://s3.eu-west-1.amazonaws.com"
OURS = """
from gpuflow.training.formats.files import sha256_of
from gpuflow.training.formats.grant import Grant
from gpuflow.training.runner.objects import Objects
from gpuflow.training.runner.peers import in_thread
objects = Objects(Grant(**json.load(sys.stdin)), "", time.time)
start, checksum = time.monotonic(), in_thread(sha256_of, path)
objects.upload(path, "file")
checksum.result()
"""
# With no checksum, which only makes it faster.
BOTO3 = f"""
import boto3, botocore.config
settings = {{"request_checksum_calculation": "when_required", "s3": {{"addressing_style": "path"}}}}
s3 = boto3.client("s3", endpoint_url="{ENDPOINT}", config=botocore.config.Config(**settings))
start = time.monotonic()
s3.upload_file(path, "s3-bucket", "ours/file")
"""
SAVING = """
    { yes || true; } | head -c 1000000000 >"$GPUFLOW_CHECKPOINT_DIR/weights.bin"
    echo saved; sleep 900
"""
# A step is a second's sleep, so that the two cores are left to gpuflow.
STEPPING = """
    cd "$GPUFLOW_CHECKPOINT_DIR"; step=$(cat step 2>/dev/null || echo 10000)
    while [ $step -lt $((10000 + {steps})) ]; do
        sleep 1; step=$((step + 1))
        [ $((step % 60)) != 0 ] || {{ echo $step >step.tmp; mv step.tmp step; }}
    done
"""


@contextmanager
def world():
    with (
        Network() as network,
        tempfile.TemporaryDirectory() as name,
        closing(World(network, Path(name, "cloud"), ROOT / ".tools")) as cloud,
    ):
        os.environ.update(cloud.environment, SSL_CERT_FILE=cloud.environment["AWS_CA_BUNDLE"])
        os.environ.pop("https_proxy", None)
        yield cloud, Path(name)


@contextmanager
def started(folder, target, command):
    (folder / "code").mkdir()
    job = {"target": target, "store": STORES["aws"], "environment": {"python": "/usr/bin/python3"}}
    job["train"] = {"command": command, "workdir": folder / "code"}
    with prefect_server() as url, Command(folder / "home", folder, PREFECT_API_URL=url) as gpuflow:
        yield gpuflow.start("run", gpuflow.job(job), "--json")


def upload():
    with world() as (cloud, folder):
        (folder / "file").write_bytes(os.urandom(10**6) * 1000)
        grant = open_store(STORES["aws"]).grant(Scope(["file"], ["file"]), time.time() + 3600)
        given = json.dumps(asdict(replace(grant, urls={"": f"{ENDPOINT}/s3-bucket/ours/"})))

        def timed(program):
            start = "import json, pathlib, sys, time; path = pathlib.Path(sys.argv[1])"
            argv = [sys.executable, "-Pc", f"{start}{program}print(time.monotonic() - start)"]
            seconds = float(subprocess.check_output([*argv, folder / "file"], input=given.encode()))
            (cloud.buckets["s3-bucket"].folder / "ours/file").unlink()
            return {"megabytes_a_second": 1000 / seconds}

        contenders = {"gpuflow": lambda: timed(OURS), "boto3": lambda: timed(BOTO3)}
        medians = contest("1 GB to a bucket, over TLS", contenders, 7)
    print_ratios(medians, "megabytes_a_second", ("gpuflow", "boto3"))


def slow_controller():
    def with_link(megabits):
        with world() as (cloud, folder):
            over_ssh = cloud.network.add()[0].meter_ssh(megabits)
            with started(folder, cloud.network.target(), SAVING) as run:
                run.until_said("saved")
                start = time.monotonic()
                run.until_said("Stored checkpoint")
                seconds, crossed = time.monotonic() - start, over_ssh() + cloud.stored_bytes[True]
                run.process.terminate()
                run.ends(1)
        return {"seconds": seconds, "controllers_kilobytes": crossed / 1000}

    links = {"no cap": lambda: with_link(100_000), "20 Mbit/s": lambda: with_link(20)}
    contest("From a save of 1 GB until it is stored", links, 3)


def lost_nodes(steps=1500, seconds_apart=600):
    with (
        world() as (cloud, folder),
        started(folder, cloud.target("aws", spot=True), STEPPING.format(steps=steps)) as run,
    ):
        run.until_said("[provision] started")
        began = lost_at = time.monotonic()
        while run.process.poll() is None:
            time.sleep(0.2)
            if time.monotonic() - lost_at > seconds_apart and (up := cloud.instances("running")):
                cloud.end(up[0])
                lost_at = time.monotonic()
        seconds, losses = time.monotonic() - began, run.ends().json["recoveries"]
    print(f"{steps} s of steps took {seconds:.0f} s, with {losses} losses: {steps / seconds:.2f}")


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (upload, slow_controller, lost_nodes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    with tempfile.TemporaryDirectory() as scratch:
        keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing")
        os.environ.update(keys, AWS_DEFAULT_REGION="us-east-1", AWS_CONFIG_FILE=os.devnull)
        os.environ.update(AWS_EC2_METADATA_DISABLED="true", PREFECT_HOME=scratch)
        os.environ["PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION"] = "true"
        for name in parser.parse_args().only:
            benchmarks[name]()
