"""Implements the `ssh` target, on hosts that the user owns."""

import asyncio
from collections.abc import Iterator

from gpuflow.core.job.schema import Job
from gpuflow.core.job.targets import SshTarget
from gpuflow.core.run.cluster import ClusterRecord
from gpuflow.core.store import Store
from gpuflow.infra.targets.base import Backend, Owner, Target
from gpuflow.infra.targets.checks import CheckResult


class SshBackend(Backend):
    def open(self, cluster: ClusterRecord, store: Store, owner: Owner) -> Target:
        from gpuflow.infra.targets.machines.ssh.target import SshHosts

        return SshHosts(cluster, store, owner)

    def check_access(self, job: Job, config: SshTarget, is_thorough: bool) -> Iterator[CheckResult]:
        # A run has nothing to lose by finding this out in provision.
        if is_thorough:
            from gpuflow.infra.targets.machines.ssh.target import reach_all

            problems = asyncio.run(reach_all(config))
            # Spares may be away.
            has_enough = len(config.named_hosts()) - len(problems) >= (
                config.min_nodes or config.node_count
            )
            for name in config.named_hosts():
                if name in problems:
                    yield CheckResult(
                        name, "warning" if has_enough else "failed", str(problems[name])
                    )
                else:
                    yield CheckResult(name, "ok", "it answers, and lets you in")
