"""Builds the Pulumi program for a workspace, its storage, and a Unity Catalog volume."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpuflow.core.job.clouds import OWN_TAG_PREFIX
from gpuflow.core.job.workspace import Workspace
from gpuflow.infra.pulumi.resources import Ref, Resource
from gpuflow.training.formats.files import digest_of

ACCOUNT_HOSTS = {
    "aws": "https://accounts.cloud.databricks.com",
    "gcp": "https://accounts.gcp.databricks.com",
}
SCHEMA, VOLUME = "gpuflow", "work"


def catalog_of(workspace: Workspace) -> str:
    """Return our catalog's name. Databricks takes the workspace's bare name for its own."""
    return f"{workspace.name.replace('-', '_')}_ml"


def sign_in_of(workspace: Workspace) -> dict[str, str]:
    """Return a kind of sign-in that works for both the account and a new workspace."""
    if workspace.service_account:
        return {"auth_type": "google-id", "google_service_account": workspace.service_account}
    return {"auth_type": "oauth-m2m"}


class Program:
    def __init__(self, workspace: Workspace, known: Mapping[str, str]) -> None:
        """Build the resources. `known` has the `aws account`, and any regional `metastore`."""
        self._workspace, self._known = workspace, known
        # Buckets' names are shared by all of a cloud's customers.
        self._prefix = f"{workspace.name}-{digest_of(workspace.account_id)[:8]}"
        self._tags = workspace.tags | {f"{OWN_TAG_PREFIX}workspace": workspace.name}
        is_aws = workspace.cloud == "aws"
        where = {"region": workspace.region} if is_aws else {"project": workspace.project}
        account = {"host": ACCOUNT_HOSTS[workspace.cloud], "account_id": workspace.account_id}
        self.resources = [
            Resource(f"pulumi:providers:{workspace.cloud}", "cloud", where),
            Resource("pulumi:providers:databricks", "account", account | sign_in_of(workspace)),
        ]
        self._in_account(
            "MwsWorkspaces",
            "workspace",
            account_id=workspace.account_id,
            workspace_name=workspace.name,
            **(self._aws_base() if is_aws else self._gcp_base()),
        )
        self._assign_metastore()
        own = {"host": Ref("workspace", "workspace_url"), **sign_in_of(workspace)}
        self.resources.append(Resource("pulumi:providers:databricks", "inside", own))
        self._volume(*(self._aws_storage() if is_aws else self._gcp_storage()))

    def _in_cloud(self, kind: str, name: str, /, *after: str, **inputs: Any) -> None:
        module, _, kind = kind.partition(".")
        token = f"{self._workspace.cloud}:{module}/{_camel(kind)}:{kind}"
        self.resources.append(Resource(token, name, inputs, after))

    def _in_account(self, kind: str, name: str, /, *after: str, **inputs: Any) -> None:
        token = f"databricks:index/{_camel(kind)}:{kind}"
        # Other workspaces of the region come to share a metastore.
        is_kept = kind == "Metastore"
        self.resources.append(
            Resource(token, name, inputs, after, provider="account", is_kept=is_kept)
        )

    def _inside(self, kind: str, name: str, /, *after: str, **inputs: Any) -> None:
        token = f"databricks:index/{_camel(kind)}:{kind}"
        self.resources.append(Resource(token, name, inputs, after, provider="inside"))

    def _policy(self, kind: str, **inputs: Any) -> Ref:
        """Have Databricks' provider write an IAM policy, so that it stays current."""
        token, name = f"databricks:index:get_aws_{kind}_output", kind.replace("_", "-")
        self.resources.append(Resource(token, name, inputs, provider="account"))
        return Ref(name, "json")

    def _role(self, name: str, trust: Ref, policy: Ref) -> None:
        full_name = f"{self._prefix}-{name}"
        self._in_cloud(
            "iam.Role", f"{name}-role", name=full_name, assume_role_policy=trust, tags=self._tags
        )
        self._in_cloud(
            "iam.RolePolicy",
            f"{name}-rights",
            name=full_name,
            role=Ref(f"{name}-role"),
            policy=policy,
        )

    def _bucket(self, name: str) -> str:
        """Add an S3 bucket and return its name. AWS makes it private and encrypted by default."""
        bucket = f"{self._prefix}-{name}"
        self._in_cloud(
            "s3.Bucket", f"{name}-bucket", bucket=bucket, force_destroy=True, tags=self._tags
        )
        return bucket

    def _aws_base(self) -> dict[str, Any]:
        account = self._workspace.account_id
        trust = self._policy("assume_role_policy", external_id=account)
        self._role("compute", trust, self._policy("cross_account_policy"))
        self._in_account(
            "MwsCredentials",
            "credentials",
            "compute-rights",
            credentials_name=self._prefix,
            role_arn=Ref("compute-role", "arn"),
        )
        bucket = self._bucket("root")
        policy = self._policy("bucket_policy", bucket=bucket, databricks_e2_account_id=account)
        self._in_cloud("s3.BucketPolicy", "root-access", bucket=Ref("root-bucket"), policy=policy)
        self._in_account(
            "MwsStorageConfigurations",
            "storage",
            "root-access",
            account_id=account,
            storage_configuration_name=self._prefix,
            bucket_name=bucket,
        )
        return {
            "aws_region": self._workspace.region,
            "credentials_id": Ref("credentials", "credentials_id"),
            "storage_configuration_id": Ref("storage", "storage_configuration_id"),
        }

    def _gcp_base(self) -> dict[str, Any]:
        project = {"gcp": {"project_id": self._workspace.project}}
        return {"location": self._workspace.region, "cloud_resource_container": project}

    def _assign_metastore(self) -> None:
        metastore: Ref | str = self._known.get("metastore") or Ref("metastore")
        if isinstance(metastore, Ref):
            region = self._workspace.region
            # First, as Databricks may otherwise make one with the workspace, and a region has one.
            workspace = self.resources.pop()
            self._in_account("Metastore", "metastore", name=f"metastore-{region}", region=region)
            self.resources.append(replace(workspace, after=("metastore",)))
        workspace_id = Ref("workspace", "workspace_id")
        self._in_account(
            "MetastoreAssignment", "assignment", metastore_id=metastore, workspace_id=workspace_id
        )

    def _credential(self, **inputs: Any) -> None:
        self._inside(
            "StorageCredential",
            "access",
            "assignment",
            name=self._prefix,
            force_destroy=True,
            **inputs,
        )

    def _aws_storage(self) -> tuple[str, list[str]]:
        """Add the data bucket. Return its URL, and the resources that let Databricks use it."""
        bucket, role = self._bucket("data"), f"{self._prefix}-data"
        about = {"aws_account_id": self._known["aws account"], "role_name": role}
        # The role comes second, since it has to name the external id that this is given.
        arn = f"arn:aws:iam::{about['aws_account_id']}:role/{role}"
        self._credential(aws_iam_role={"role_arn": arn}, skip_validation=True)
        external_id = Ref("access", "aws_iam_role.external_id")
        trust = self._policy("unity_catalog_assume_role_policy", external_id=external_id, **about)
        self._role("data", trust, self._policy("unity_catalog_policy", bucket_name=bucket, **about))
        return f"s3://{bucket}", ["data-bucket", "data-rights"]

    def _gcp_storage(self) -> tuple[str, list[str]]:
        bucket = f"{self._prefix}-data"
        self._in_cloud(
            "storage.Bucket",
            "data-bucket",
            name=bucket,
            location=self._workspace.region,
            uniform_bucket_level_access=True,
            public_access_prevention="enforced",
            force_destroy=True,
            labels=self._tags,
        )
        self._credential(databricks_gcp_service_account={})
        member = Ref("access", "databricks_gcp_service_account.email", prefix="serviceAccount:")
        roles = {"data-writer": "objectAdmin", "data-reader": "legacyBucketReader"}
        for name, role in roles.items():
            granted = {"role": f"roles/storage.{role}", "member": member}
            self._in_cloud(
                "storage.BucketIAMMember", name, bucket=Ref("data-bucket", "name"), **granted
            )
        return f"gs://{bucket}", list(roles)

    def _volume(self, url: str, access: list[str]) -> None:
        credential, root = Ref("access", "name"), f"{url}/catalog"
        self._inside(
            "ExternalLocation",
            "location",
            *access,
            name=self._prefix,
            url=url,
            credential_name=credential,
            force_destroy=True,
        )
        name, catalog = catalog_of(self._workspace), Ref("catalog", "name")
        self._inside(
            "Catalog", "catalog", "location", name=name, storage_root=root, force_destroy=True
        )
        self._inside("Schema", "schema", name=SCHEMA, catalog_name=catalog, force_destroy=True)
        where = {"catalog_name": catalog, "schema_name": Ref("schema", "name")}
        self._inside("Volume", "volume", name=VOLUME, volume_type="MANAGED", **where)


def _camel(kind: str) -> str:
    return kind[0].lower() + kind[1:]
