"""`gpuflow shell`, on a real terminal."""

import pytest

from support.runs import made_up_run
from support.terminal import check_forwarding, resize_interrupt_and_exit
from support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", [pytest.param("local", marks=pytest.mark.long), "ssh"])
def test_a_shell_has_the_jobs_folder_and_variables_a_size_ctrl_c_and_an_exit_code(
    gpuflow, document, request, tmp_path, kind
):
    target = {"nodes": 2}
    if kind == "ssh":
        (network := request.getfixturevalue("network")).add(2)
        target = network.target()
    (tmp_path / "work/notes").write_text("sent along")
    environment = {"python": "/usr/bin/python3", "env": {"OWN": "it's $HOME"}}
    job = gpuflow.job(document(target, environment=environment))
    result = gpuflow("run", job, "--warm", "10m", "--json").json
    assert "A shell needs a terminal" in gpuflow("shell", result["run_id"], code=2).stderr
    assert "and no 2" in gpuflow("shell", result["cluster"], "2", code=2).stderr

    with gpuflow.on_terminal("shell", result["run_id"], "1", size=(31, 97)) as shell:
        shell.expect(r"[$#] ")
        shell.sendline('echo "$(stty size), $(cat notes), $GPUFLOW_NODE_RANK, $OWN"')
        shell.expect_exact("31 97, sent along, 1, it's $HOME")
        resize_interrupt_and_exit(shell)

    check_forwarding(gpuflow, result["run_id"])
    gpuflow("down", result["cluster"])
    assert "has no nodes" in gpuflow("shell", result["run_id"], code=2).stderr
    wait_for(lambda: not gpuflow.processes())


@pytest.mark.parametrize("kind", ["vertex", "databricks"])
def test_a_platform_says_that_it_has_no_shell(gpuflow, store, kind):
    run = made_up_run(store)
    run.record.target = kind
    run.save()
    run.lease.release()
    assert f"{kind} gives no shell" in gpuflow("shell", run.id, code=2).stderr
