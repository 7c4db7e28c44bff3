"""What a shell has to do on any target."""

import pexpect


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
