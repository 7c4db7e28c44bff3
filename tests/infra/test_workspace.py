"""`gpuflow workspace`, with the real Pulumi engine and the stand-in's providers."""

import json
import sys

import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from gpuflow.cli.main import app
from gpuflow.core import BadInput, GpuflowError
from gpuflow.core.job.workspace import Workspace
from gpuflow.infra.lifecycle.reaper import reap
from gpuflow.infra.targets.billing.accounts import remember_place
from gpuflow.infra.targets.plan import plan_for
from support.cloud.ledger import Refusal
from support.cloud.names import unknown_keys
from support.cloud.terraform import Terraform
from support.cloud.variants import job_on
from support.command import EXAMPLES, offline

pytestmark = pytest.mark.slow
CLOUDS = ["aws", pytest.param("gcp", marks=pytest.mark.long)]


def example(cloud):
    return EXAMPLES / f"workspaces/{cloud}.yaml"


def planned(cloud):
    return json.loads(offline("workspace", "plan", example(cloud), "--json").stdout)["resources"]


@pytest.fixture
def workspace(cloud, monkeypatch):
    monkeypatch.setattr("gpuflow.infra.workspace.lifecycle._PAUSE_SECONDS", 0)
    monkeypatch.setattr("gpuflow.cli.workspace._ask_twice_to_stop", lambda: None)
    for name in ("DATABRICKS_CLIENT_ID", "DATABRICKS_CLIENT_SECRET"):
        monkeypatch.setenv(name, "principal")

    def run(*arguments, typed=None):
        argv = ["workspace", *map(str, arguments)]
        return CliRunner().invoke(app, argv, typed, catch_exceptions=False).stdout

    return run


@pytest.mark.long
@pytest.mark.parametrize("kind", ["aws", "gcp"])
def test_it_is_made_once_through_failures_is_spared_and_is_deleted_only_when_meant(
    cloud, workspace, store, kind, tmp_path
):
    file = example(kind)
    too_soon = Refusal(403, "PERMISSION_DENIED", "Failed to access cloud storage")
    cloud.on("creating", too_soon, "ExternalLocation")
    cloud.on("creating", Refusal(403, "PERMISSION_DENIED", "No CREATE CATALOG"), "Catalog")
    with pytest.raises(GpuflowError, match=r"(?s)No CREATE CATALOG.*same command again"):
        workspace("create", file)
    target = YAML().load(workspace("create", file))["target"]
    assert plan_for(job_on(dict(target))).targets[0].request
    assert target["volume"] == "/Volumes/training_ml/gpuflow/work"
    made = list(cloud.entries)
    assert json.loads(workspace("create", file, "--json")) == {"target": target}
    given = "given-external-id" if kind == "aws" else "serviceAccount:given@"
    assert any(given in str(each.inputs) for each in made if each.cloud == kind)

    remember_place(store, {"kind": kind, "region": "us-east-1", "project": "my-project"})
    assert list(reap(store)) == []
    (changed := tmp_path / "changed.yaml").write_text(file.read_text() + "tags: {a: b}\n")
    with pytest.raises(BadInput, match=r"tags: .* cannot be changed"):
        workspace("create", changed)
    for typed in ("", "y\n"):
        with pytest.raises(BadInput, match="nothing was deleted"):
            workspace("delete", file, typed=typed)
    assert cloud.left == cloud.entries == made

    assert "is deleted" in workspace("delete", file, typed="training\n")
    assert ([each.kind for each in cloud.left], store.sizes("workspaces")) == (["Metastore"], {})
    assert "nothing was deleted" in workspace("delete", file, "--yes")


def test_with_no_account_sign_in_nothing_is_created(cloud, workspace, store, monkeypatch):
    monkeypatch.delenv("DATABRICKS_CLIENT_SECRET")
    with pytest.raises(BadInput, match="service principal that is an account admin"):
        workspace("create", example("aws"))
    assert (cloud.entries, store.sizes("workspaces")) == ([], {})


@pytest.mark.parametrize(
    ("cloud", "wrong", "message"),
    [
        ("aws", ("us-east-1", "us-east1"), "not the name of a region of aws"),
        ("aws", ("name: training", "name: My Space"), "lower-case"),
        ("aws", ("region:", "regoin:"), "Did you mean region"),
        ("gcp", ("project: my-project", ""), "project is required on gcp"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, cloud, wrong, message):
    (file := tmp_path / "w.yaml").write_text(example(cloud).read_text().replace(*wrong))
    with pytest.raises(BadInput, match=message):
        Workspace.load(file)


@pytest.mark.long
@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_the_vendors_provider_accepts_the_clouds_side(cloud, tools, tmp_path):
    own = [
        each for each in planned(cloud) if each["name"] == "cloud" or each["type"].startswith(cloud)
    ]
    terraform = Terraform(cloud, tools, tmp_path)
    assert (len(own) > 3, terraform.complaints({"workspace": own})) == (True, {})
    own[1]["inputs"]["invented"] = 1
    assert "invented" in str(terraform.complaints({"workspace": own}))


@pytest.mark.parametrize("cloud", CLOUDS)
def test_pulumis_sdks_know_every_name(cloud):
    import inspect

    from gpuflow.infra.pulumi.worker import class_of

    for resource in planned(cloud):
        made = class_of(resource["type"])
        if inspect.isfunction(made):
            inspect.signature(made).bind(**resource["inputs"])
            continue
        arguments = getattr(sys.modules[made.__module__], f"{made.__name__}Args")
        inspect.signature(arguments).bind(**resource["inputs"])
        assert list(unknown_keys(resource["inputs"], arguments)) == []
