"""A run with min_nodes on a cloud."""

import threading

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.chaos]

# It ends once it is back on three nodes, having been on two.
COUNTING = """
    cd "$GPUFLOW_CHECKPOINT_DIR"; echo "on $GPUFLOW_NUM_NODES nodes"
    [ "$GPUFLOW_NUM_NODES" = 3 ] || touch /shared/shrunk
    [ "$GPUFLOW_NUM_NODES" = 2 ] || [ ! -e /shared/shrunk ] || exit 0
    while sleep 1; do [ "$GPUFLOW_NODE_RANK" != 0 ] || date +%s >step; done
"""


def test_it_trains_on_while_the_replacement_is_made_and_grows_back_at_a_checkpoint(
    cloud, impatient, document
):
    environment = {"python": "/usr/bin/python3", "setup": "echo built >built"}
    job = document(cloud.target("aws", nodes=3, min_nodes=2), COUNTING, environment=environment)
    run, may_create = impatient.start("run", impatient.job(job), "--json"), threading.Event()
    run.until_said("Stored checkpoint 1")
    cloud.on("creating", lambda _: may_create.wait(200), "Instance")
    cloud.end(cloud.instances()[1])
    run.until(lambda: "Stored checkpoint" in run.stderr.partition("on 2 nodes")[2])
    may_create.set()
    result = run.ends().json
    assert (len(result["nodes"]), result["recoveries"], result["restarts"]) == (3, 1, 2)
    assert "Running environment.setup" not in run.stderr.partition("Grown back")[2]
    assert (len(cloud.instances()), cloud.left) == (4, [])


def test_a_run_that_ends_amid_the_create_of_a_replacement_leaves_nothing(
    cloud, impatient, document
):
    job = document(cloud.target("aws", nodes=3, min_nodes=2), COUNTING)
    run = impatient.start("run", impatient.job(job))
    run.until_said("Stored checkpoint 1")
    cloud.on("creating", lambda _: run.process.terminate(), "Instance")
    cloud.end(cloud.instances()[0])
    run.ends(1)
    assert "Going on with 2 nodes" in run.stderr and cloud.left == []
