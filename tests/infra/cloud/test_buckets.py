"""The rules of the clouds' buckets that a store has to live with."""

import time
import urllib.error
import uuid

import pytest

from gpuflow.core import BadInput, GpuflowError
from gpuflow.core.errors import SignInLapsed, TryAgain
from gpuflow.core.store import open_store, require_writable, store_of
from gpuflow.data.source import Source
from gpuflow.infra.targets.access import usual_scope
from support.cloud.variants import job_on
from support.cloud.world import STORES

pytestmark = pytest.mark.slow
SCOPE, LATER = usual_scope("a"), time.time() + 3600


def bind(run_id):
    from gpuflow.core.store.gcs import bound_grant

    return bound_grant("bucket/ours", usual_scope(run_id), LATER, "named@p")


def test_a_fine_grained_gcs_bucket_is_no_passing_fault(cloud):
    cloud.buckets["bucket"].settings = {}
    with pytest.raises(GpuflowError, match="--uniform-bucket-level-access") as refusal:
        bind("a")
    assert not isinstance(refusal.value, TryAgain)


def test_a_named_account_has_no_binding_left_of_a_run_that_is_over(cloud):
    store = open_store(STORES["gcp"])
    bind("1-live")
    for run_id in map(str, range(21)):
        bind(run_id)
        store.revoke(f"runs/{run_id}/")
    kept = cloud.apis["iam"].policies["bucket"]["bindings"]
    assert ["runs/1-live/" in each["condition"]["expression"] for each in kept] == [True, True]


def test_an_oci_grant_lasts_as_long_as_asked_and_is_taken_back_with_its_uploads(cloud):
    store, buckets = open_store(STORES["oci"]), cloud.apis["oci buckets"]
    assert store.grant(SCOPE, LATER + 10**6).expires_at == LATER + 10**6
    store.grant(usual_scope("ab"), LATER)
    buckets.uploads = {name: {"name": f"ours/runs/{name}/model/x"} for name in ("a", "ab")}
    store.revoke("runs/a/")
    assert {each["name"].split("/")[1] for each in buckets.live_grants} == {"ab"}
    assert list(buckets.uploads) == ["ab"]


def test_an_oci_store_follows_its_targets_session_and_region_in_later_commands_too(cloud):
    token, buckets = cloud.apis["oci"].start_session(), cloud.apis["oci buckets"]
    buckets.buckets["us-ashburn-1", "far"] = {}
    job = job_on(cloud.target("oci", profile="session"), store="oci://far@space/ours")
    store_of(job).write("key", b"content")
    assert open_store(job.store).read("key") == b"content"
    assert buckets.signers == {f"ST${token}"}


def test_soft_delete_is_named_with_the_command_that_ends_it(cloud):
    store = open_store(STORES["gcp"])
    assert store.hidden_costs() is None
    cloud.buckets["bucket"].settings["softDeletePolicy"] = {"retentionDurationSeconds": "604800"}
    assert "for 7 more days" in store.hidden_costs()


@pytest.mark.parametrize(
    ("status", "message", "kind", "remedy"),
    [
        (401, "Invalid Credentials", SignInLapsed, "gcloud auth application-default login"),
        (401, "Anonymous caller does not have access", SignInLapsed, "gcloud auth"),
        (403, "a@b does not have storage.objects.get access", GpuflowError, "refused access"),
        (503, "Backend Error", TryAgain, "failed"),
    ],
)
def test_a_gcs_refusal_is_told_from_an_outage_and_the_store_signs_in_anew(
    cloud, monkeypatch, status, message, kind, remedy
):
    from gcsfs.core import GCSFileSystem
    from gcsfs.retry import validate_response

    def refuse(path):
        validate_response(status, f'{{"error": {{"message": "{message}"}}}}', path)

    store = open_store(STORES["gcp"])
    assert type(store._fs) is GCSFileSystem
    monkeypatch.setattr(store._fs, "cat_file", refuse)
    with pytest.raises(GpuflowError, match=remedy) as raised:
        store.read("absent")
    assert (type(raised.value), store.read("absent")) == (kind, None)


def test_a_policy_that_is_too_long_is_not_blamed_on_sso(cloud):
    with pytest.raises(GpuflowError, match="shorter bucket and folder"):
        open_store(f"s3://s3-bucket/{'x' * 200}").grant(SCOPE, LATER)


def test_a_gcp_machine_goes_on_trying_to_delete_itself_unless_it_has_no_account(monkeypatch):
    from gpuflow.infra.targets.machines.gcp import delete

    def waits_after(url, status):
        def refuse(_):
            raise urllib.error.HTTPError(url, status, "", {}, None)

        pauses = []
        monkeypatch.setattr(delete, "delete", refuse)
        monkeypatch.setattr(delete, "time", type("Time", (), {"sleep": pauses.append}))
        monkeypatch.setattr(delete, "subprocess", type("Programs", (), {"call": len}))
        delete.main("now")
        return sum(pauses)

    assert waits_after("https://compute.googleapis.com/", 403) > 7 * 60
    assert waits_after(f"http://{delete.METADATA}/token", 404) == 0


def test_any_s3_endpoint_holds_a_store_and_data_with_the_keys_of_its_profile(
    s3_endpoint, tmp_path, monkeypatch
):
    import boto3
    import requests

    name = f"test-{uuid.uuid4().hex[:12]}"
    boto3.client("s3", endpoint_url=s3_endpoint).create_bucket(Bucket=name)
    keys = "aws_access_key_id=of-minio\naws_secret_access_key=a"
    (tmp_path / "config").write_text(f"[profile minio]\nendpoint_url={s3_endpoint}/\n{keys}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    require_writable(store := open_store(f"s3+{s3_endpoint}/{name}/our store"))
    for key in ("shards/a", "shards/deeper/b"):
        store.write(key, key.encode())
    url = store.signed_url("shards/a")
    assert ("Credential=of-minio" in url, requests.get(url).content) == (True, b"shards/a")
    source = Source(store.url("shards"))
    assert [file.path for file in source.files([store.url("shards/deeper")])] == ["a"]
    with source.open("deeper/b") as file:
        assert file.read() == b"shards/deeper/b"
    with pytest.raises(BadInput, match="HOST/BUCKET/FOLDER"):
        open_store(f"s3+{s3_endpoint}")
