"""What a shell has to do on any target."""

from contextlib import suppress

import httpx
import pexpect

from support.servers import free_port


def resize_interrupt_and_exit(shell):
    shell.setwinsize(40, 120)
    shell.sendline('until [ "$(stty size)" = "40 120" ]; do sleep 0.1; done; echo re"sized"')
    shell.expect_exact("resized")
    shell.sendline("""python3 -c 'import time; print("as" "leep"); time.sleep(600)'""")
    shell.expect_exact("asleep")
    shell.sendintr()
    shell.expect_exact("KeyboardInterrupt")
    shell.sendline("exit 7")
    shell.expect(pexpect.EOF)
    assert (shell.wait(), shell.getecho()) == (7, True)


def check_forwarding(gpuflow, run_id, *options):
    """A server on the second node's loopback is reached from here, with no terminal."""
    own, theirs = free_port(), free_port()
    content = bytes(range(256)) * 2000
    make = "import sys; sys.stdout.buffer.write(bytes(range(256)) * 2000)"
    serve = f"python3 -c '{make}' >all; timeout 60 python3 -m http.server -b 127.0.0.1 {theirs}"
    line = f'[ "$GPUFLOW_NODE_RANK" = 0 ] || {{ {serve} & echo $! >server; wait || true; }}'
    server = gpuflow.start("exec", run_id, *options, "--", line)
    shell = gpuflow.start("shell", run_id, "1", "--forward", f"{own}:{theirs}", *options)

    def fetched():
        with suppress(httpx.HTTPError):
            return httpx.get(f"http://127.0.0.1:{own}/all", trust_env=False, timeout=30).content

    assert shell.until(fetched) == content == fetched()
    shell.process.terminate()
    shell.process.wait()
    stop = '[ "$GPUFLOW_NODE_RANK" = 0 ] || kill "$(cat server)"'
    gpuflow("exec", run_id, *options, "--", stop)
    server.process.wait(30)
