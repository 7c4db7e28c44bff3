"""Accounts as people have set them up."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest

from gpuflow.infra.remote.connect import Route
from gpuflow.infra.remote.node import Role
from gpuflow.infra.remote.ssh import SshNode

pytestmark = pytest.mark.slow

EXTERNAL = "Subsystem sftp /usr/lib/openssh/sftp-server\n"


def test_a_run_works_whatever_the_login_shell_is_and_prints(network, on_hosts, tmp_path):
    if not (tcsh := shutil.which("tcsh")):
        pytest.skip("needs tcsh")
    (greeting,) = network.add(shell="/bin/bash", sshd=EXTERNAL)
    greeting.run("""echo 'printf "Welcome\\nroot=/ "; echo careful >&2; cd /' >.bashrc""")
    network.add(shell=tcsh)
    network.add(sshd="")
    (tmp_path / "data").write_bytes(content := os.urandom(3_000_000))
    command = 'cat "$GPUFLOW_DATA_DIR"/* >"$GPUFLOW_OUTPUT_DIR/it\'s 100%! $GPUFLOW_NODE_RANK"'
    result = on_hosts(command, {"data.source": str(tmp_path / "data")})
    copies = sorted(Path(result.model).glob("it's 100%! *"))
    assert [each.read_bytes() == content for each in copies] == [True] * 3
    assert [list(host.ours.glob("runs/*")) for host in network.hosts] == [[]] * 3


def test_a_file_that_keeps_being_replaced_is_fetched_whole(network, tmp_path):
    (host,) = network.add()
    route = Route(f"user@{host.address}", str(network.key), str(network.known_hosts), os.devnull)
    node, contents = SshNode("host", Role(), route, "~/.gpuflow", "run", ""), ("short", "x" * 900)
    replace = 'for text; do printf "$text" >/tmp/new; mv /tmp/new /tmp/beat; done'

    async def fetch_all():
        await node.reach()
        await node.run(["sh", "-c", replace, "sh", *contents])
        writing = asyncio.create_task(node.run(["sh", "-c", replace, "sh", *contents * 100]))
        while not writing.done():
            await node.get("/tmp/beat", tmp_path / "copy")
            assert (tmp_path / "copy").read_text() in contents
        assert not writing.result().code
        node.close()

    asyncio.run(fetch_all())
