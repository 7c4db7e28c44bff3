"""A node's fetch beside s5cmd and rclone, and what crosses the controller. Needs root.

The bucket is MinIO's, which checks every signature. `make bench` installs all three programs.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from contest import ROOT, contest, print_ratios
from PIL import Image

sys.path.insert(0, str(ROOT / "tests"))

from gpuflow.core.store import open_store
from support.command import Command
from support.hosts import Network
from support.nodes import Node, pinned_run
from support.servers import free_port, prefect_server, wait_until_up

PROGRAMS = ROOT / ".tools/copiers/bin"
KEYS = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark"}
LARGE_FILES, LARGE_BYTES, IMAGES = 10, 500_000_000, 100_000
# The copiers take this many of the images, and of the large files.
TIMED = {"images/0": 10_000, "large/0": 5}


@contextmanager
def minio(folder, address):
    url = f"http://{address}:{free_port()}"
    login = {"MINIO_ROOT_USER": "benchmark", "MINIO_ROOT_PASSWORD": "benchmark"}
    env = os.environ | login | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    env |= {"MINIO_SCANNER_SPEED": "slowest", "MINIO_DRIVE_SYNC": "off", "MINIO_API_ODIRECT": "off"}
    argv = [PROGRAMS / "minio", "server", "--quiet", "--address", url[7:], folder]
    with subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until_up(f"{url}/minio/health/ready", server)
            yield url
        finally:
            server.kill()


def s5cmd(url, *arguments):
    argv = [PROGRAMS / "s5cmd", "--log", "error", "--endpoint-url", url, *arguments]
    subprocess.run(argv, check=True)


def fill(url, scratch, numbers):
    """Put JPEGs of 55 kB in ten classes. Their files differ in a comment at the end."""
    pictures = []
    for seed in range(10):
        pixels = np.random.default_rng(seed).integers(0, 256, (256, 256, 3), np.uint8)
        Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG", quality=88)
        pictures.append(content.getvalue())
        (scratch / "new" / str(seed)).mkdir(parents=True)
    for number in numbers:
        kind = number % 10
        (scratch / f"new/{kind}/{number}.jpg").write_bytes(pictures[kind] + b"%d" % number)
    s5cmd(url, "cp", f"{scratch}/new/*", "s3://data/images/")
    shutil.rmtree(scratch / "new")


def copiers(url, prefix, scratch):
    target, store = scratch / "copy", open_store(str(scratch / "store"))

    def timed(copy):
        def contender():
            os.sync()
            start = time.monotonic()
            folder = copy() or target
            seconds, files = time.monotonic() - start, list(folder.iterdir())
            assert len(files) == TIMED[prefix]
            size = sum(each.stat().st_size for each in files)
            shutil.rmtree(target)
            return {"megabytes_per_second": size / 1e6 / seconds}

        return contender

    remote = f":s3,provider=Minio,env_auth=true,endpoint='{url}':data/{prefix}"
    rclone = [PROGRAMS / "rclone", "copy", "-q", "--config=", "--transfers=32", "--ignore-checksum"]
    return {
        "s5cmd": timed(lambda: s5cmd(url, "cp", f"s3://data/{prefix}/*", target)),
        "rclone": timed(lambda: subprocess.check_call([*rclone, remote, target])),
        # With the controller's listing and signing, as the others list too.
        "gpuflow": timed(
            lambda: Node(pinned_run(store, a=f"s3+{url}/data/{prefix}"), target).fetch()
        ),
    }


def controllers_bytes(network):
    """Return its traffic with the hosts, and all on loopback: the bucket's, and Prefect's too."""
    rules = "".join(host.in_network("nft", "list ruleset") for host in network.hosts)
    over_ssh = sum(map(int, re.findall(r"bytes (\d+)", rules)))
    return over_ssh + psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def whole_run(title, gpuflow, network, document, size):
    before, start, peak = controllers_bytes(network), time.monotonic(), 0
    run = gpuflow.start("run", gpuflow.job(document), "--json")
    while run.process.poll() is None:
        with suppress(OSError, TypeError):
            status = Path(f"/proc/{run.process.pid}/status").read_text()
            peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1000
        time.sleep(0.2)
    crossed, result = controllers_bytes(network) - before, run.ends().json
    stages, folder = result["stages"], gpuflow.home / "store/runs" / result["run_id"]
    # What training makes comes to the store, here the controller's disk, whatever the inputs.
    made = [*folder.glob("checkpoints/**/*.pt"), *folder.glob("model/*.safetensors")]
    results = sum(file.stat().st_size for file in made)
    crossed -= results
    print(
        f"{title}: {size / 1e9:.1f} GB in {time.monotonic() - start:.0f} s, of which prepare "
        f"{stages['prepare']:.0f} and shard {stages['shard']:.0f}. The controller has moved "
        f"{crossed / 1e6:.1f} MB ({crossed / size:.2%}) besides {results / 1e6:.1f} MB of "
        f"checkpoint and model, in {peak:.0f} MB of memory."
    )
    print(*re.findall(r".*(?:fetched|new to the nodes).*\n", run.stderr), sep="", flush=True)


def whole_runs(url, network, scratch):
    for host in network.add(2):
        host.count_ssh()
    common = {"target": network.target(), "environment": {"python": sys.executable}}
    (scratch / "code").mkdir()
    inputs = {"inputs": {"large": {"source": f"s3+{url}/data/large", "each_node": "share"}}}
    inputs["train"] = {"command": "du -sb $GPUFLOW_INPUT_LARGE", "workdir": scratch / "code"}
    images = {"data": {"source": f"s3+{url}/data/images"}, "train": {"max_steps": 5}}
    images["gate"] = {"baseline": False, "compare": False}
    size = IMAGES * len(open_store(f"s3+{url}/data/images").read("0/0.jpg"))
    with (
        prefect_server() as api,
        Command(scratch / "home", scratch, PREFECT_API_URL=api) as gpuflow,
    ):
        whole_run("Inputs", gpuflow, network, common | inputs, LARGE_FILES * LARGE_BYTES)
        whole_run("Images", gpuflow, network, common | images, size)
        fill(url, scratch, range(IMAGES, IMAGES + IMAGES // 100))
        whole_run("With 1% more", gpuflow, network, common | images, size)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, Network() as network:
        scratch = Path(name)
        os.environ |= KEYS | {"AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
        os.environ |= {"PREFECT_HOME": f"{name}/prefect", "GPUFLOW_HOME": f"{name}/own"}
        with minio(scratch / "minio", network.address) as url:
            s5cmd(url, "mb", "s3://data")
            (scratch / "large").write_bytes(os.urandom(LARGE_BYTES // 100) * 100)
            for number in range(LARGE_FILES):
                s5cmd(url, "cp", scratch / "large", f"s3://data/large/{number % 2}/{number}")
            fill(url, scratch, range(IMAGES))
            for prefix in TIMED:
                medians = contest(prefix, copiers(url, prefix, scratch), 3)
                pairs = (("gpuflow", other) for other in ("s5cmd", "rclone"))
                print_ratios(medians, "megabytes_per_second", *pairs)
            whole_runs(url, network, scratch)
