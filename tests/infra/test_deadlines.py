"""Prefect's timeouts cannot interrupt a blocked thread, so our own deadlines end the children."""

from contextlib import suppress

import psutil
import pytest

from gpuflow.core import GpuflowError
from gpuflow.core.errors import NoCapacity
from gpuflow.core.run.record import run_ids
from gpuflow.infra.remote.node import MARKER
from support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_a_command_that_blocks_on_a_host_is_ended_there(network, on_hosts, tmp_path):
    (host,) = network.add()
    (tmp_path / "stuck.sh").write_text("#!/bin/sh\nexec sleep 888\n")
    recipe = {"script": str(tmp_path / "stuck.sh"), "timeout": 1, "sudo": False}
    # The nodes are kept, so it is not teardown that ends it.
    with pytest.raises(GpuflowError, match=r"stuck\.sh"):
        on_hosts(overrides={"limits.retries": 0}, keep="1m", recipes=[recipe])
    wait_for(lambda: not host.processes())


@pytest.mark.long
def test_a_pulumi_that_blocks_is_ended_with_its_plugins(cloud, run_on, store):
    blocked = []

    def block(_):
        (run_id,) = run_ids(store)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if run_id in process.environ().get(MARKER, ""):
                    blocked.append((process, process.name()))
        cloud.closed.wait()

    cloud.on("creating", block, "Vpc")
    with pytest.raises(NoCapacity, match="has not made the machines"):
        run_on(cloud.target("aws", zones=["us-east-1a"], create_timeout="30s"))
    assert "pulumi" in {name for _, name in blocked}
    assert not psutil.wait_procs([process for process, _ in blocked], timeout=0)[1]
