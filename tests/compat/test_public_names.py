"""The released names: each exists, and docs/commands.md lists it. Never remove one."""

import inspect
import re

import pytest
import typer

from gpuflow.cli.main import app
from support.command import ROOT

DOCS = (ROOT / "docs/commands.md").read_text()
COMMANDS = {
    "run": "--set --rehearse --keep --warm --skip-unchanged --detach --json",
    "sweep": "--grid --metric --better --parallel --set --json",
    "compare": "--json --store",
    "clusters": "--json --store",
    "shell": "--store --forward",
    "download": "--store --checkpoint --only",
    "offers": "--gpu --gpus --json",
    "attach": "--json --store",
    "plan": "--set --json",
    "check": "--set --json",
    "init": "--output",
    "runs": "--json --store",
    "show": "--json --store",
    "logs": "-f --store",
    "exec": "--timeout --store",
    "resume": "--set --json --store",
    "down": "--forget --store",
    "reap": "--store",
    "serve": "--set --port --reap-every",
    "deploy": "--pool --set --image --job-variable --reap-every",
    "models": "--json --store",
    "promote": "--pin --why --store",
    "predict": "--skip-unreadable --probabilities --threshold --keep --max-tokens --set --json "
    "--store",
    "export": "--format --store",
}
RESULT = """
    run_id name target rehearsal status error started_at finished_at job_id links zone nodes cost
    device backend torn_down recoveries data_version metrics per_class confusion model version
    verdict same_as report mlflow_run_id samples_per_second training_share stages
    cluster warm_until sweep curves best_epoch restarts validation base_metrics tokens_per_second
"""
INNER = {
    "NodeSummary": "name address gpus cloud_id public_address",
    "ClassScores": "name precision recall f1 samples",
    "Verdict": "passed checks champion champion_metrics same_data warnings held doubts",
    "Check": "passed text",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_its_flags(name):
    command, flags = typer.main.get_command(app).commands[name], set(COMMANDS[name].split())
    assert flags <= {flag for parameter in command.params for flag in parameter.opts}
    (usage,) = re.findall(rf"\| `gpuflow {name}\b(.*?)` \|", DOCS)
    assert flags - {"--store"} <= set(re.findall(r"-[\w-]+", usage))


def test_every_command_is_pinned():
    assert typer.main.get_command(app).commands.keys() == {*COMMANDS, "workspace"}
    workspace = typer.main.get_command(app).commands["workspace"].commands
    flags = {name: {p.opts[0] for p in each.params[1:]} for name, each in workspace.items()}
    assert flags == {"plan": {"--json"}, "create": {"--json"}, "delete": {"--yes"}}


def test_a_result_has_its_keys():
    from gpuflow.core import RunResult

    schema = RunResult.model_json_schema()
    for found, names in [(schema, RESULT), *((schema["$defs"][k], v) for k, v in INNER.items())]:
        assert found["properties"].keys() == set(names.split())
        assert [name for name in names.split() if f"`{name}`" not in DOCS] == []
    statuses = {"running", "completed", "skipped", "rejected", "failed", "cancelled"}
    assert set(schema["properties"]["status"]["enum"]) == statuses


def test_errors_have_their_exit_codes():
    from gpuflow.core import BadInput, GpuflowError
    from gpuflow.core.errors import MayBeRunning, Rejected

    errors = GpuflowError, BadInput, Rejected, MayBeRunning
    assert [each.exit_code for each in errors] == [1, 2, 3, 4]
    assert all(issubclass(each, GpuflowError) and each.result is None for each in errors)


def test_functions_keep_their_arguments_in_order():
    from gpuflow.core import Job
    from gpuflow.flows import train, training
    from gpuflow.flows.reaper import reap

    def begins_with(function, first, **defaults):
        parameters = inspect.signature(function).parameters
        names = [*first, *defaults]
        given = {name: parameters[name].default for name in defaults}
        return (list(parameters)[: len(names)], given) == (names, defaults)

    later = {"keep": None, "skip_unchanged": None, "shipment": None, "detach": False, "warm": None}
    assert begins_with(train.fn, ["job"], overrides=None, rehearse=False, **later)
    assert begins_with(reap.fn, [], store=None, store_id=None)
    assert begins_with(Job.load, ["path"], overrides=None)
    assert (train.name, reap.name, training.train) == ("distributed-training", "reaper", train)
