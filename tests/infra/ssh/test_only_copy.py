"""Work on SSH hosts outlives a store that is away, and a host that is lost."""

import time
from pathlib import Path

import pytest

from support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_a_folder_store_that_is_away_as_training_ends_is_waited_for(network, gpuflow, document):
    network.add(2)
    command = """
        echo start | tee -a /shared/starts; until [ -e /shared/go ]; do sleep 0.1; done
        echo 7 >"$GPUFLOW_OUTPUT_DIR/weights"; touch /shared/trained
    """
    run = gpuflow.start("run", gpuflow.job(document(network.target(), command)), "--json")
    run.until_said("] start\n")
    away = (gpuflow.home / "store").rename(gpuflow.home / "away")
    (network.shared / "go").touch()
    wait_for((network.shared / "trained").exists)
    time.sleep(8)
    assert not (gpuflow.home / "store").exists()
    away.rename(gpuflow.home / "store")
    assert Path(run.ends().json["model"], "weights").read_text() == "7\n"
    assert (network.shared / "starts").read_text() == "start\n" * 2


def test_a_save_in_the_working_folder_outlives_its_machine(network, gpuflow, document):
    (host,) = network.add()
    command = """
        if [ ! -e snapshot.pt ]; then echo "epoch 3" >snapshot.pt; sleep 600; fi
        cp snapshot.pt "$GPUFLOW_OUTPUT_DIR"
    """
    run = gpuflow.start("run", gpuflow.job(document(network.target(), command)), "--json")
    run.until_said("Stored the working folder's save 1")
    host.replace()
    assert Path(run.ends().json["model"], "snapshot.pt").read_text() == "epoch 3\n"
