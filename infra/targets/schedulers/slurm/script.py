"""Builds the script that is given to sbatch."""

from __future__ import annotations

import math
import shlex

from gpuflow.core.job.queued import SlurmTarget
from gpuflow.core.job.schema import Job
from gpuflow.core.store import keys
from gpuflow.infra.targets.schedulers.driver import job_name
from gpuflow.training.formats.launch import ARCHIVE
from gpuflow.training.formats.ticket import KEY_VARIABLE, PREEMPTED, REQUEUE, STOP

LOG = "slurm.log"
# The batch script's signals: the time limit is near, and the job is to end.
_NEAR_LIMIT, CANCELLING = "USR1", "USR2"
# How long before its time limit a job saves. Slurm looks at the time only every half minute.
_SHORTEST_LEAD, _USUAL_LEAD, _LONGEST_LEAD = 60, 120, 600
_FIND_MODULE = """\
# OpenHPC's profile defines `module` only outside a job.
if ! type module >/dev/null 2>&1; then
    nodes=$SLURM_NODELIST
    unset SLURM_NODELIST
    . /etc/profile
    export SLURM_NODELIST=$nodes
fi"""
_BODY = f"""
start=${{SLURM_RESTART_COUNT:-0}}
# With PreemptParameters=send_user_signal, a preemption comes as the time limit's signal.
stop() {{
    scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]' &&
        touch "$folder/{PREEMPTED}$start"
    touch "$folder/{STOP}$start"
}}
trap stop {_NEAR_LIMIT}
trap 'is_cancelled=yes; touch "$folder/{STOP}$start"' {CANCELLING}

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')
MASTER_PORT=$("$python" "$folder/{ARCHIVE}" port) || exit
export MASTER_ADDR=${{MASTER_ADDR:-$first}} MASTER_PORT

# The count is given, or a node with two threads on a core may get two tasks.
one_each=(--ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1)
# In the background, so that the signals are heeded. One task's end leaves the others time to save.
srun "${{one_each[@]}}" --cpu-bind=none --kill-on-bad-exit=0 --wait=120 --export=ALL \\
    ${{SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}} \\
    "$python" "$folder/{ARCHIVE}" slurm "$folder" "$scratch" &
while wait $!; code=$?; kill -0 $! 2>/dev/null; do :; done
# A task that was killed has left its files on its node.
[ "$code" -lt 128 ] || srun "${{one_each[@]}}" "$python" "$folder/{ARCHIVE}" tidy "$scratch"

if [ -e "$folder/{REQUEUE}$start" ] && [ -z "$is_cancelled" ] &&
    [ "$(squeue --noheader --format=%T --jobs="$SLURM_JOB_ID")" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
"""


def batch_script(
    config: SlurmTarget, name: str, folder: str, python: str, key: str, seconds: float
) -> str:
    """Return the sbatch script. `folder` is the attempt's, and `seconds` the run's time left."""
    # A longer one would only wait longer in the queue. With none, the partition's default holds.
    limit = config.time_seconds and max(120, min(config.time_seconds, seconds))
    lead = min(max(limit / 10, _SHORTEST_LEAD), _LONGEST_LEAD) if limit else _USUAL_LEAD
    gres = ":".join(filter(None, ("gpu", config.gpu, str(config.gpus))))
    options = {
        "job-name": name,
        "nodes": config.nodes,
        "ntasks-per-node": 1,
        "gres": config.gpus and gres,
        "cpus-per-task": config.cpus,
        "mem": config.memory,
        "partition": config.partition,
        "account": config.account,
        "qos": config.qos,
        "time": limit and math.ceil(limit / 60),
        "signal": f"B:{_NEAR_LIMIT}@{lead:.0f}",
        "chdir": "/",
        "output": f"{folder.replace('%', '%%')}/{LOG}",
        "open-mode": "append",
    }
    own = [f"--{key}={value}" for key, value in options.items() if value]
    variables = {"folder": folder, "python": python, "scratch": config.scratch or ""}
    lines = [
        "#!/bin/bash -l",
        *(f"#SBATCH {_quoted(each)}" for each in (*own, "--requeue", *config.options)),
        "",
        *([_FIND_MODULE] if config.modules else []),
        *(f"module load {module} || exit" for module in config.modules),
        *(f"{key}={_assigned(value)}" for key, value in variables.items()),
        *([f"export {KEY_VARIABLE}={key}"] if key else []),
    ]
    return "\n".join(lines) + _BODY


def planned(job: Job, config: SlurmTarget, seconds: float) -> str:
    """Return the script for `gpuflow plan`, with placeholders for paths and secrets."""
    folder, key = (
        f"/<shared folder>/{keys.attempt('run', 1)}",
        ("<key>" if job.environment.secrets else ""),
    )
    python = job.environment.python or "<python>"
    return batch_script(config, job_name("run", 1), folder, python, key, seconds)


def _quoted(option: str) -> str:
    name, _, value = option.partition("=")
    return option if shlex.quote(option) == option else f'{name}="{value}"'


def _assigned(value: str) -> str:
    return f"~/{shlex.quote(value[2:])}" if value.startswith("~/") else shlex.quote(value)
