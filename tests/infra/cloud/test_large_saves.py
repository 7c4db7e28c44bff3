import sys
import threading
import time

import pytest

from gpuflow.core.progress import listening
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.store import open_store
from gpuflow.training.formats.checkpoints import bytes_in
from support.cloud.world import STORES
from support.faults import FaultyJob

pytestmark = pytest.mark.slow

GB = 10**9
SAVING = """
    cd "$GPUFLOW_CHECKPOINT_DIR"
    { yes frozen || true; } | head -c 200M >frozen.bin
    for step in 1 2; do
        { yes $step || true; } | head -c 800M >weights.bin
        until [ -e /shared/stored-$step ]; do sleep 0.2; done
    done
    echo weights >"$GPUFLOW_OUTPUT_DIR/model.pt"
"""


@pytest.mark.long
def test_gigabytes_pass_the_controller_by_and_lie_at_most_twice_on_the_node(cloud, run_on):
    (host,) = cloud.network.add()
    over_ssh, peak, is_over = host.meter_ssh(20), [0], threading.Event()

    def watch_disk():
        while not is_over.wait(0.2):
            files = {}
            for path in host.ours.rglob("*"):
                try:
                    status = path.stat()
                    files[status.st_ino] = status.st_size
                except FileNotFoundError:
                    files = {}
            peak.append(sum(files.values()))

    def go_on(update):
        if (text := getattr(update, "text", "")).endswith("(1.05 GB)"):
            saves.append(text)
            (cloud.network.shared / f"stored-{len(saves)}").touch()

    saves = []
    threading.Thread(target=watch_disk, daemon=True).start()
    with listening(go_on):
        run_on(cloud.network.target(), SAVING, store=STORES["aws"])
    is_over.set()
    assert 1.8 * GB < cloud.stored_bytes[False] < 1.9 * GB
    assert over_ssh() + cloud.stored_bytes[True] < 0.01 * GB
    assert 2 * GB < max(peak) < 2.15 * GB
    assert bytes_in(cloud.buckets["s3-bucket"].folder) < 1.9 * GB


@pytest.mark.chaos
def test_a_spot_notice_has_the_trainer_save_out_of_turn(cloud, impatient):
    sections = {
        "target": cloud.target("aws", spot=True, nodes=1),
        "store": STORES["aws"],
        "train": {"epochs": 10**5, "lr": 0.001, "checkpoint": {"every": "1h"}},
        "environment": {"python": sys.executable, "env": {"FAULTS": "/shared"}},
    }
    run = impatient.start("run", FaultyJob(impatient, **sections).path)
    run.until_said("samples/s")
    time.sleep(3)
    assert "Stored" not in run.stderr
    (cloud.instances()[0].host.state / "spot-notice").write_text('{"action": "terminate"}')
    run.until_said("Stored the checkpoint")
    assert "The cloud is about to take main-0" in run.stderr
    store = open_store(STORES["aws"])
    assert Checkpoints(store, store.children("runs")[0]).newest_complete().checkpoint.step > 0
    run.process.terminate()
    run.ends(1)
