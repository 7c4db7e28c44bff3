"""Gets the cluster."""

from gpuflow.core.progress import note
from gpuflow.infra.lifecycle.context import RunContext
from gpuflow.infra.lifecycle.provision import provision_cluster
from gpuflow.tasks.stage import stage


@stage("provision")
def provision(context: RunContext) -> None:
    # After a failure `resume` tries again, and `attach` reports it. A recovery has been following.
    is_reported = context.run.record.detached or context.has_had_nodes
    states = ["succeeded", "failed"] if is_reported else ["succeeded"]
    if not context.has_had_nodes:
        states.append("running")
    if context.join_if(*states):
        note("Training has carried on meanwhile, and is left to run")
    else:
        context.wait(provision_cluster(context, context.secrets))
