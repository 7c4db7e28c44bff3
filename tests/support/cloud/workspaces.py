"""A Databricks account, and the cloud resources that a workspace of it stands on."""

import uuid

from support.cloud.ledger import Entry, Refusal

CLOUD_KINDS = ("Role", "RolePolicy", "Bucket", "BucketPolicy", "BucketIAMMember")
_IN_ACCOUNT = (
    "MwsCredentials",
    "MwsStorageConfigurations",
    "MwsWorkspaces",
    "Metastore",
    "MetastoreAssignment",
)
_INSIDE = ("StorageCredential", "ExternalLocation", "Catalog", "Schema", "Volume")
KINDS = (*CLOUD_KINDS, *_IN_ACCOUNT, *_INSIDE)
URL = "https://test.cloud.databricks.com"
# What has to be there first.
_NEEDS = {
    "MwsCredentials": {"RolePolicy"},
    "MwsStorageConfigurations": {"BucketPolicy"},
    "StorageCredential": {"MetastoreAssignment"},
    "ExternalLocation": {"StorageCredential", "Bucket"},
    "Catalog": {"ExternalLocation"},
    "Schema": {"Catalog"},
    "Volume": {"Schema"},
}


def entry_for(ledger, cloud, kind, inputs, settings):
    have = [each.kind for each in ledger.left]
    if kind not in CLOUD_KINDS:
        assert (settings["host"] == URL) == (kind in _INSIDE) != ("accountId" in settings)
    if missing := _NEEDS.get(kind, set()) - set(have):
        raise Refusal(400, "INVALID_STATE", f"{kind} needs {missing}")
    if kind == "ExternalLocation" and 2 not in map(have.count, ("RolePolicy", "BucketIAMMember")):
        raise Refusal(403, "PERMISSION_DENIED", "The bucket is not open to the credential")
    if kind in have and kind in (*_IN_ACCOUNT, *_INSIDE):
        raise Refusal(409, "RESOURCE_ALREADY_EXISTS", kind)
    id, tags = uuid.uuid4().hex, inputs.get("tags") or inputs.get("labels") or {}
    entry = Entry(cloud, kind, id, inputs, tags=tags)
    entry.outputs = {"arn": f"arn:{id}", "credentialsId": id, "storageConfigurationId": id}
    if kind == "MwsWorkspaces":
        entry.outputs |= {"workspaceUrl": URL, "workspaceId": "7"}
    if "awsIamRole" in inputs:
        entry.outputs["awsIamRole"] = inputs["awsIamRole"] | {"externalId": "given-external-id"}
    if "databricksGcpServiceAccount" in inputs:
        entry.outputs["databricksGcpServiceAccount"] = {"email": "given@databricks.example"}
    return entry


class DatabricksAccount:
    def __init__(self, domain):
        self.DOMAIN = domain

    def error_body(self, refusal):
        return {"error_code": refusal.code, "message": refusal.message}

    def answer(self, ledger, request):
        if request.path.endswith("/databricks-config"):
            return 200, {"oidc_endpoint": f"https://{self.DOMAIN}/oidc/accounts/{{account_id}}"}
        if "oauth-authorization-server" in request.path:
            return 200, dict.fromkeys(
                ("token_endpoint", "authorization_endpoint"), f"https://{self.DOMAIN}/token"
            )
        if request.path.endswith("/token"):
            return 200, {"access_token": "admin", "token_type": "Bearer", "expires_in": 3600}
        if not request.path.endswith("/metastores"):
            raise Refusal(404, "NOT_FOUND")
        found = (each for each in ledger.left if each.kind == "Metastore")
        return 200, {
            "metastores": [{"metastore_id": e.id, "region": e.inputs["region"]} for e in found]
        }
