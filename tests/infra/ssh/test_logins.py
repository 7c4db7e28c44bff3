"""Accounts as people have set them up."""

import os
import shutil
from pathlib import Path

import pytest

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
