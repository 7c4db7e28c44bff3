"""Runs `gpuflow` with the waits that real clouds need cut short.

With STOP_AT, it sends itself STOP_SIGNAL at the first line that matches. SIGUSR1 raises.
WAITS, in JSON, changes further waits.
"""

import json
import os
import pkgutil
import re
import signal
import sys

WAITS = {
    "gpuflow.core.run.budget.SHORTEST_RENTAL_SECONDS": 1,
    "gpuflow.infra.targets.billing.sweep.POLL_SECONDS": 0.2,
    "gpuflow.infra.targets.billing.sweep.SETTLE_SECONDS": 2,
    "gpuflow.infra.targets.billing.sweep._PATIENCE_SECONDS": 1,
    "gpuflow.infra.targets.machines.cloud.target._PREEMPTION_LAG_SECONDS": 0.5,
    "gpuflow.infra.targets.machines.cloud.target._REBOOT_SECONDS": 0,
    "gpuflow.infra.targets.machines.cloud.target.ENDS_AFTER_SECONDS": 8,
    "gpuflow.infra.targets.machines.gcp.identity._POLL_SECONDS": 0.1,
    "gpuflow.infra.targets.machines.target._NEXT_BEAT_SECONDS": 6,
    "gpuflow.infra.targets.schedulers.managed.driver.PlatformDriver.poll_seconds": 0.3,
    "gpuflow.infra.targets.schedulers.managed.driver._REASON_SECONDS": 2,
    "gpuflow.infra.lifecycle.context._WATCH_SECONDS": 2,
    "gpuflow.infra.remote.ssh._REBOOT_POLL_SECONDS": 0.2,
}
WAYS = {
    "exception": signal.SIGUSR1,
    "SIGINT": signal.SIGINT,
    "SIGTERM": signal.SIGTERM,
    "SIGKILL": signal.SIGKILL,
}


def stop_if_due(line):
    if os.environ.get("STOP_AT") and re.search(os.environ["STOP_AT"], line):
        del os.environ["STOP_AT"]
        print(f"Stopping at: {line}", flush=True, file=sys.stderr)
        os.kill(os.getpid(), int(os.environ["STOP_SIGNAL"]))


def fail(*_):
    raise RuntimeError("A planted bug")


if __name__ == "__main__":
    from gpuflow.cli.main import main
    from gpuflow.core.progress import listening
    from gpuflow.core.run.log import LineWriter

    for path, seconds in (WAITS | json.loads(os.environ.get("WAITS", "{}"))).items():
        owner, _, name = path.rpartition(".")
        setattr(pkgutil.resolve_name(owner), name, seconds)
    signal.signal(signal.SIGUSR1, fail)
    with listening(LineWriter(stop_if_due, 0)):
        main()
