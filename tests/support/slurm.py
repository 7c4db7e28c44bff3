"""A real Slurm on three test hosts: a login node, and two compute nodes. Its user has no sudo."""

import os
import shlex
import shutil
import subprocess
import uuid

from support import hosts
from support.waiting import wait_for

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged")
SLURMS_PORTS = "6817-6999"
# With no cgroups, which are this machine's. `urgent` preempts `main`.
SETTINGS = """
ClusterName=test
SlurmctldHost=host0({0})
SlurmUser=root
AuthInfo=cred_expire=5{socket}
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldLogFile=/shared/slurm/controller.log
SlurmdLogFile=/shared/slurm/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2000
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=2
JobAcctGatherParams=OverMemoryKill,UsePss
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=10
MinJobAge=3600
MailProg=/bin/true
SrunPortRange=6820-6999
GresTypes=gpu
NodeName=host1 NodeAddr={1} CPUs=2 RealMemory=8000 Gres=gpu:l4:2
NodeName=host2 NodeAddr={2} CPUs=2 RealMemory=8000 Gres=gpu:l4:2
PartitionName=main Nodes=ALL Default=YES MaxTime=60 GraceTime=60 PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
START = """
set -e
PATH=$PATH:/usr/sbin
mkdir -p /run/munge /run/slurm/state /run/slurm/spool {parent}
ln -s /shared {shared}
cp /shared/slurm/*.conf /etc/slurm/
munged --force --key-file=/shared/slurm/key --log-file=/run/munge/log --seed-file=/run/munge/seed
"""
FOR_THIS_MACHINE = """
munged --force --key-file=/shared/slurm/key --socket=/shared/slurm/munge --pid-file=/run/other \\
    --log-file=/run/munge/other --seed-file=/run/munge/other-seed
slurmctld
"""


def why_unavailable():
    missing = [name for name in PROGRAMS if not shutil.which(name)]
    return hosts.why_unavailable() or (missing and f"Slurm needs {', '.join(missing)}")


class Slurm:
    """All hosts, and this machine, see `network.shared` under that path too."""

    def __init__(self, network):
        self.network, self.shared = network, network.shared
        self.login, *self.nodes = everyone = network.add(
            3, sudo=False, gpus=[hosts.L4] * 2, driver="580.1"
        )
        (own := self.shared / "slurm").mkdir()
        (own / "key").write_bytes(os.urandom(128))
        (own / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (own / "gres.conf").write_text(
            "Name=gpu Type=l4 File=/dev/zero\nName=gpu Type=l4 File=/dev/random\n"
        )
        addresses = [host.address for host in everyone]
        (own / "slurm.conf").write_text(SETTINGS.format(*addresses, socket=""))
        (own / "client").write_text(SETTINGS.format(*addresses, socket=f",socket={own}/munge"))
        # With this, this machine is a login node too.
        self.environment = {"SLURM_CONF": str(own / "client")}
        start = START.format(parent=self.shared.parent, shared=self.shared)
        for host in everyone:
            self.as_root(start + (FOR_THIS_MACHINE if host is self.login else "slurmd"), host)
        wait_for(lambda: self.as_root("sinfo -h -p main -o '%D %T'").strip() == "2 idle")

    def target(self, **fields):
        access = self.network.target()
        own = {"kind": "slurm", "login": access.pop("hosts")[0], "folder": "/shared/user's"}
        return access | own | fields

    def as_login_node(self, **fields):
        """A job's sections, for a gpuflow that has `environment`."""
        folder = self.shared / uuid.uuid4().hex
        return {
            "target": {"kind": "slurm", "folder": str(folder), **fields},
            "store": str(folder / "store"),
        }

    def submitted(self):
        return {id for id, name, _ in self.jobs("all") if name.startswith("gpuflow")}

    def as_root(self, line, host=None):
        *ssh, _ = self.login.ssh
        argv = [*ssh, f"root@{(host or self.login).address}", f"sh -c {shlex.quote(line)}"]
        done = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def jobs(self, states="pending,running,completing"):
        """Each one's id, name and state."""
        listed = self.as_root(f"squeue -h --states={states} -o '%i %j %T'")
        return [tuple(line.split()) for line in listed.splitlines()]

    def require_empty(self):
        """What one test leaves must not fail the next."""
        if left := self.left():
            self.as_root("scancel --user=user; scancel --user=root")
            wait_for(lambda: not self.jobs())
            self.as_root("rm -rf /shared/*/slurm/runs /shared/*/slurm/stores")
        assert left == []

    def left(self):
        """Of ours: jobs, processes and folders. Shards and environments are meant to stay."""
        jobs = [each for each in self.jobs() if each[1].startswith("gpuflow")]
        processes = [p for host in self.nodes for p in host.processes() if "runner.pyz" in p]
        folders = [
            *self.shared.glob("*/slurm/runs/*"),
            *self.shared.glob("*/slurm/stores/*/runs/*"),
        ]
        scratch = [name for h in self.nodes for name in self.as_root("ls /tmp", h).split()]
        return [
            *jobs,
            *processes,
            *folders,
            *(n for n in scratch if n.startswith("gpuflow-") and "hosts" not in n),
        ]
