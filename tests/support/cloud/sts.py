"""AWS's temporary keys, and the check of a request against their policy."""

import json
import re
import time
import uuid
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from botocore.auth import S3SigV4Auth, S3SigV4QueryAuth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from support.cloud.ledger import Refusal


class Sts:
    # A role or an SSO session gets no token.
    is_iam_user = True
    longest_seconds = 129_600

    def __init__(self):
        self.tokens = {}
        # The ids of the user's own keys that have expired.
        self.expired_keys = set()

    def keys_for(self, statements, ends, token_field="SessionToken"):
        """`statements` returns what they allow at the time."""
        key, (secret, token) = f"ASIA{uuid.uuid4().hex}", (f"granted/{uuid.uuid4()}" for _ in "12")
        self.tokens[key] = Credentials(key, secret, token), statements, ends
        return {"AccessKeyId": key, "SecretAccessKey": secret, token_field: token}

    def has_expired(self, request):
        return any(
            f"={key}/" in (request.headers["authorization"] or "") for key in self.expired_keys
        )

    def issue(self, given):
        seconds = int(given["DurationSeconds"])
        if not self.is_iam_user:
            raise Refusal(
                403, "AccessDenied", "Cannot call GetFederationToken with session credentials"
            )
        if not 900 <= seconds <= 129_600 or len(given["Policy"]) > 2048:
            raise Refusal(400, "ValidationError")
        ends = time.time() + min(seconds, self.longest_seconds)
        fields = self.keys_for(lambda: json.loads(given["Policy"])["Statement"], ends)
        fields["Expiration"] = datetime.fromtimestamp(ends, UTC).isoformat()
        listed = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        result = f"<Credentials>{listed}</Credentials>"
        return f"<R><GetFederationTokenResult>{result}</GetFederationTokenResult></R>"

    def is_users(self, request):
        if "x-gpuflow" in request.query:
            _require_presigned(request)
        return "testing/" in (request.headers["authorization"] or "") + request.query.get(
            "X-Amz-Credential", request.query.get("AWSAccessKeyId", "") + "/"
        )

    def admit(self, request, action, resource, now):
        pattern = r"Credential=(\w+)/\d+/([\w-]+)/(\w+)/.*Headers=(.*), Signature=(\w+)"
        signed = re.search(pattern, request.headers["authorization"] or "")
        if not signed or signed[1] not in self.tokens:
            raise Refusal(403, "InvalidAccessKeyId")
        key, region, service, names, signature = signed.groups()
        credentials, statements, ends = self.tokens[key]
        # botocore is the judge of our own signing.
        headers = {name: request.headers[name] for name in names.split(";")}
        again = AWSRequest(request.method, f"http://{headers['host']}{request.target}", headers)
        again.context["timestamp"] = headers["x-amz-date"]
        signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(credentials, service, region)
        text = signer.string_to_sign(again, signer.canonical_request(again))
        is_whole = headers["x-amz-security-token"] == credentials.token
        if signer.signature(text, again) != signature or not is_whole:
            raise Refusal(403, "SignatureDoesNotMatch", credentials.token)
        if now > ends:
            raise Refusal(400, "ExpiredToken")
        if not any(_allows(each, action, resource, now) for each in statements()):
            raise Refusal(403, "AccessDenied")


def _require_presigned(request):
    """botocore signs the request as it has come, with the user's keys."""
    target, _, signature = request.target.rpartition("&X-Amz-Signature=")
    again = AWSRequest(request.method, f"http://{request.headers['host']}{target}")
    again.context["timestamp"] = request.query["X-Amz-Date"]
    region = request.query["X-Amz-Credential"].split("/")[2]
    signer = S3SigV4QueryAuth(Credentials("testing", "testing"), "s3", region)
    text = signer.string_to_sign(again, signer.canonical_request(again))
    if signer.signature(text, again) != signature:
        raise Refusal(403, "SignatureDoesNotMatch")


def _allows(statement, action, resource, now):
    ends = statement.get("Condition", {}).get("DateLessThan", {}).get("aws:CurrentTime")
    if ends and now >= datetime.fromisoformat(ends).timestamp():
        return False
    actions, resources = (
        [each] if isinstance(each, str) else each
        for each in (statement["Action"], statement["Resource"])
    )
    return action in actions and any(fnmatchcase(resource, each) for each in resources)


def s3_action(request, key):
    if not key:
        return "s3:ListBucket"
    if request.method == "DELETE":
        return "s3:AbortMultipartUpload" if "uploadId" in request.query else "s3:DeleteObject"
    return "s3:GetObject" if request.method in ("GET", "HEAD") else "s3:PutObject"
