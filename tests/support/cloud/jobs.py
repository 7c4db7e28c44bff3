"""A managed platform's job, whose commands really run, each on a test host of its own."""

import shlex
import subprocess
import threading
import time
from contextlib import suppress

from support.cloud.ledger import Entry


class Job:
    """Its phase is waiting, running, cancelling, succeeded, failed or cancelled."""

    def __init__(self, ledger, cloud, id, request, tags, region=""):
        self.entry = Entry(cloud, "Job", id, request, region, tags=tags, outputs={"job": self})
        self.phase, self.reason, self.hosts = "waiting", "", []
        # The platform's own word for its state, in place of the one for its phase.
        self.state = None
        # How often a failure starts it again.
        self.retries = 0
        # Variables with which its hosts reach the stand-ins, if they have to.
        self.sign_in = None
        self._ledger, self._restarting = ledger, False
        ledger.entries.append(self.entry)

    def run(self, replicas, commands):
        """`commands` takes the hosts, and gives each its variables and arguments."""
        threading.Thread(target=self._live, args=(replicas, commands), daemon=True).start()

    def restart(self):
        """As after a preemption: all replicas start again, on new machines."""
        self._restarting = True

    def cancel(self):
        if self.entry.state != "gone":
            self.phase, self.state = "cancelling", None

    def end(self, phase, reason="", state=None):
        for host in self.hosts:
            host.stop()
        self.phase, self.reason, self.state, self.entry.state = phase, reason, state, "gone"

    def hold(self):
        """For a hook: stay in the queue until cancelled."""
        while self.phase != "cancelling" and not self._ledger.closed.wait(0.05):
            pass

    def _live(self, replicas, commands):
        self._ledger.happen("starting", self.entry)
        while self.entry.state != "gone":
            if self.phase == "cancelling" or self._ledger.closed.is_set():
                time.sleep(0.3)
                return self.end("cancelled")
            files = {"faults": self._ledger.guest_files(**self.sign_in)} if self.sign_in else {}
            self.hosts = self._ledger.network.add(replicas, **self._ledger.host_options | files)
            self._follow(
                [self._start(*each) for each in zip(self.hosts, commands(self.hosts), strict=True)]
            )

    def _start(self, host, command):
        variables, argv = command
        line = shlex.join(["sudo", "env", *(f"{k}={v}" for k, v in variables.items()), *argv])
        with (host.state / "job-output").open("w") as output:
            return subprocess.Popen(
                [*host.ssh, line], stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    def _follow(self, processes):
        self.phase = "running" if self.phase == "waiting" else self.phase
        while (
            self.phase == "running" and not self._restarting and not self._ledger.closed.wait(0.05)
        ):
            codes = [process.poll() for process in processes]
            if any(codes) and self.retries:
                self.retries, self._restarting = self.retries - 1, True
            elif any(codes):
                host = self.hosts[[bool(code) for code in codes].index(True)]
                said = (host.state / "job-output").read_text()[-1500:]
                self.end("failed", f"A replica exited with a non-zero status: {said}")
            elif codes[0] == 0:
                self.end("succeeded")
        self._restarting = False
        for host, process in zip(self.hosts, processes, strict=True):
            host.stop()
            with suppress(OSError):
                process.kill()
            process.wait()
