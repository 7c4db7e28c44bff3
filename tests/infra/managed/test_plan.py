"""What a job asks of a platform, and what is refused before any is called."""

import json

import pytest

from gpuflow.core import BadInput
from gpuflow.infra.targets.plan import plan_for
from support.cloud.variants import job_on
from support.command import EXAMPLES, offline

VERTEX = {
    "kind": "vertex",
    "project": "a-project",
    "regions": "us-east1",
    "machine": "g2-standard-8",
}
DATABRICKS = {
    "kind": "databricks",
    "cloud": "aws",
    "volume": "/Volumes/a/b/c",
    "machine": "g5.12xlarge",
}
EVERY_SETTING = {
    "nodes": 2,
    "autoscale": {"min_workers": 2, "max_workers": 4},
    "driver_machine": "g5.xlarge",
    "libraries": ["timm", {"maven": "a:b:1"}, {"whl": "/Volumes/a.whl"}, {"jar": "/Volumes/a.jar"}],
    "spark_conf": {"spark.speculation": False},
    "aws_attributes": {
        "instance_profile_arn": "arn:aws:iam::1:instance-profile/a",
        "zone_id": "auto",
    },
    "policy": "ABC",
    "tags": {"team": "vision"},
    "price": 2,
}


def planned(target, **sections):
    return plan_for(job_on(target, **{"store": "gs://bucket/ours"} | sections)).targets[0]


@pytest.mark.parametrize(("kind", "price"), [("vertex", 0.65), ("databricks", 2.1)])
def test_the_examples_plan_with_no_credentials_network_or_sdk(kind, price):
    plan = json.loads(offline("plan", EXAMPLES / f"{kind}.yaml", "--json").stdout)
    assert (plan["max_cost"], plan["resources"]) == (price, [])
    assert "3600" in str(plan["request"]) or "3599" in str(plan["request"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"spot": True, "service_account": "a@b.c", "network": "projects/1/global/networks/n"},
        {"flex_start": True, "groups": [{"nodes": 2}]},
        {"machine": "a4-highgpu-8g", "reservation": "projects/p/zones/z/reservations/r"},
        {"groups": [{"machine": "n1-standard-8", "gpu": "NVIDIA_TESLA_V100", "gpus": 2}]},
        *({"machine": name} for name in ("a2-highgpu-1g", "a2-ultragpu-2g", "a3-highgpu-8g")),
        *({"machine": name} for name in ("a3-megagpu-8g", "a3-ultragpu-8g", "g4-standard-48")),
    ],
)
def test_vertexs_sdk_knows_every_name_and_value(fields):
    from google.cloud.aiplatform_v1 import CreateCustomJobRequest

    message = CreateCustomJobRequest.from_json(json.dumps(planned(VERTEX | fields).request))
    pools = message.custom_job.job_spec.worker_pool_specs
    assert [pool.replica_count for pool in pools[:1]] == [1]
    assert all(pool.machine_spec.accelerator_type and pool.container_spec.args for pool in pools)
    assert message.custom_job.job_spec.scheduling.timeout.total_seconds() > 86000


@pytest.mark.slow
def test_databricks_sdks_keep_every_setting_of_both_kinds_of_cluster():
    from databricks.sdk.service.jobs import SubmitTask
    from pulumi_databricks import ClusterArgs

    from support.cloud.names import unknown_keys

    for_job = planned(DATABRICKS | EVERY_SETTING)
    (task,) = for_job.request["tasks"]
    assert SubmitTask.from_dict(task).as_dict() == task
    assert for_job.hourly_cost == 10
    cluster = planned(DATABRICKS | EVERY_SETTING | {"cluster": "all_purpose"}).resources[-1][
        "inputs"
    ]
    assert list(unknown_keys(cluster, ClusterArgs)) == []
    assert cluster.pop("libraries") == task["libraries"]
    assert task["new_cluster"].keys() == cluster.keys() - {
        "cluster_name",
        "autotermination_minutes",
    }


ON_DEMAND = {"availability": "ON_DEMAND", "first_on_demand": 1}
EBS = {"ebs_volume_type": "GENERAL_PURPOSE_SSD", "ebs_volume_count": 1, "ebs_volume_size": 100}


@pytest.mark.parametrize(
    ("fields", "attributes"),
    [
        ({}, ON_DEMAND),
        ({"spot": True}, ON_DEMAND | {"availability": "SPOT"}),
        ({"aws_attributes": {"availability": "SPOT"}}, ON_DEMAND | {"availability": "SPOT"}),
        ({"machine": "m5d.large"}, ON_DEMAND),
        ({"machine": "m5d.large", "driver_machine": "c6i.large"}, ON_DEMAND | EBS),
        (
            {"machine": "m5.large", "aws_attributes": {"ebs_volume_size": 500}},
            ON_DEMAND | EBS | {"ebs_volume_size": 500},
        ),
        ({"machine": "m5.large", "policy": "ABC"}, None),
        ({"policy": "ABC", "spot": True}, ON_DEMAND | {"availability": "SPOT"}),
        ({"cloud": "gcp", "machine": "g2-standard-8"}, {"first_on_demand": 1}),
        (
            {"cloud": "gcp", "machine": "g2-standard-8", "spot": True},
            {"availability": "PREEMPTIBLE_GCP", "first_on_demand": 1},
        ),
        (
            {"cloud": "azure", "machine": "Standard_NC4as_T4_v3", "spot": True},
            {"availability": "SPOT_AZURE", "first_on_demand": 1},
        ),
    ],
)
@pytest.mark.slow
def test_a_cluster_is_on_demand_and_has_a_disk_unless_the_job_or_a_policy_decides(
    fields, attributes
):
    from databricks.sdk.service.jobs import SubmitTask
    from pulumi_databricks import ClusterArgs

    from support.cloud.names import unknown_keys

    target = DATABRICKS | fields
    (task,) = planned(target).request["tasks"]
    assert task["new_cluster"].get(f"{target['cloud']}_attributes") == attributes
    assert SubmitTask.from_dict(task).as_dict() == task
    cluster = planned(target | {"cluster": "all_purpose"}).resources[-1]["inputs"]
    assert list(unknown_keys(cluster, ClusterArgs)) == []


def test_each_spark_task_is_given_one_gpu():
    def settings(**fields):
        return planned(DATABRICKS | fields).request["tasks"][0]["new_cluster"].get("spark_conf")

    assert settings() == {"spark.task.resource.gpu.amount": "1"}
    assert settings(machine="m5.large") is None


def test_a_p4_is_left_to_an_own_image():
    assert planned(VERTEX | {"machine": "n1-standard-4", "gpu": "p4", "image": "mine"}).request


@pytest.mark.parametrize(
    ("target", "sections", "message"),
    [
        (
            DATABRICKS | {"machine": "Standard_DS3_v2", "aws_attributes": {"zone_id": "auto"}},
            {},
            "cannot have aws_attributes. Use azure_attributes",
        ),
        (DATABRICKS | {"cloud": "gcp"}, {}, "is a node type on aws. Choose one of gcp"),
        (
            DATABRICKS | {"machine": "m5.large", "runtime": "17.3.x-gpu-ml-scala2.13"},
            {},
            "m5.large, which is a CPU node. Choose another machine, or a runtime such as .*-cpu",
        ),
        (DATABRICKS | {"runtime": "15.4.x-gpu-ml-scala2.12"}, {}, "older than 2.6. Choose an ML"),
        (
            DATABRICKS | {"nodes": 3, "autoscale": {"min_workers": 2, "max_workers": 8}},
            {},
            "all 12 processes must start at once, and autoscale.min_workers holds 8. Raise it to 3",
        ),
        (DATABRICKS | {"volume": "/dbfs/tmp"}, {}, "should be /Volumes/CATALOG/SCHEMA/VOLUME"),
        (DATABRICKS | {"cluster": "0101-abc"}, {}, "is used as it is. Remove machine"),
        (DATABRICKS | {"cluster": "0101-abc", "machine": None}, {}, "set gpus"),
        (DATABRICKS, {"limits": {"max_cost": 5}}, "the price is not known. Set price"),
        (DATABRICKS, {"train": {"notebook": "/fit"}}, "Remove data.source"),
        (VERTEX, {"store": "s3://bucket"}, "cannot reach the store s3://bucket. Set store to a gs"),
        (
            DATABRICKS | {"spark_conf": {"spark.task.resource.gpu.amount": 4}},
            {},
            "spark.task.resource.gpu.amount is 4, and .* Set it to 1",
        ),
        (DATABRICKS | {"cluster": "0101-abc", "machine": None, "spot": True}, {}, "Remove spot"),
        (DATABRICKS | {"single_node": True, "spot": True}, {}, "driver is always on demand"),
        (VERTEX | {"machine": "n1-standard-4", "gpu": "p4"}, {}, "no kernels for the P4"),
        (VERTEX, {"store": None}, "cannot reach the store on this machine"),
        (VERTEX | {"nodes": 2}, {}, r"exactly one replica. Set nodes to 1, and add groups"),
        (VERTEX | {"spot": True, "flex_start": True}, {}, "exclude each other"),
        (VERTEX | {"machine": "n1-standard-4", "gpu": "t4", "flex_start": True}, {}, "with L4"),
        (VERTEX | {"gpu": "t4"}, {}, "cannot take 1 x t4"),
        (VERTEX | {"groups": [{"machine": "n1-standard-4"}]}, {}, "some groups have GPUs"),
        (VERTEX, {"data": {"on_nodes": "/gcs/b"}}, "needs data.source"),
        (VERTEX, {"train": {"notebook": "/fit"}}, "need a databricks target"),
    ],
)
def test_an_impossible_job_is_refused_with_the_remedy(target, sections, message):
    with pytest.raises(BadInput, match=message):
        planned(target, **sections)


IMAGE = {"image": "registry.example.com/team/trainer:3"}
LOGIN = {"env": {"GPUFLOW_REGISTRY_USER": "a"}, "secrets": {"GPUFLOW_REGISTRY_PASSWORD": "env:P"}}


def test_the_jobs_image_is_the_platforms():
    pools = planned(VERTEX | {"groups": [{}]}, environment=IMAGE).request["custom_job"]["job_spec"]
    images = [pool["container_spec"]["image_uri"] for pool in pools["worker_pool_specs"]]
    assert images == [IMAGE["image"]] * 2
    (task,) = planned(DATABRICKS, environment=IMAGE).request["tasks"]
    assert task["new_cluster"]["docker_image"] == {"url": IMAGE["image"]}
    assert "-ml-" not in task["new_cluster"]["spark_version"]


@pytest.mark.parametrize(
    ("target", "environment", "cause"),
    [
        (VERTEX | {"image": "another"}, IMAGE, "different images"),
        (VERTEX, IMAGE | LOGIN, "Artifact Registry"),
        (VERTEX, {"secrets": {"TOKEN": "env:P"}}, "Set service_account"),
        (DATABRICKS | {"runtime": "17.3.x-gpu-ml-scala2.13"}, IMAGE, "takes no image"),
        (DATABRICKS, IMAGE | {"env": LOGIN["env"]}, "GPUFLOW_REGISTRY_PASSWORD"),
    ],
)
def test_an_image_that_a_platform_cannot_use_is_refused(target, environment, cause):
    with pytest.raises(BadInput, match=cause):
        planned(target, environment=environment)
