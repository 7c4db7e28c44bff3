"""Google's service accounts and narrowed tokens, and what they may do in the bucket."""

import json
import re
import time
import uuid
from datetime import datetime
from urllib.parse import parse_qsl, unquote

from support.cloud.ledger import Entry, Refusal


class GoogleIam:
    DOMAIN = "iam.googleapis.com"
    may_make_accounts = True
    token_seconds = 3600

    def __init__(self):
        self.narrowed, self.bucket_policy = {}, {"etag": "0", "bindings": []}

    def error_body(self, refusal):
        return {"error": {"code": refusal.status, "status": refusal.code}}

    def answer(self, ledger, request):
        if not self.may_make_accounts:
            raise Refusal(403, "PERMISSION_DENIED")
        email, _, verb = request.path.partition("/serviceAccounts")[2].strip("/").partition(":")
        if verb:
            return 200, json.loads(request.body)
        if email:
            ledger.delete(email)
            return 200, {}
        if request.method == "GET":
            start, is_there = request.query.get("pageToken"), lambda each: each.state != "gone"
            entries, token = ledger.page("gcp", "ServiceAccount", start, is_there)
            return 200, {"accounts": [each.inputs for each in entries], "nextPageToken": token}
        given = json.loads(request.body)
        about = given["serviceAccount"] | {"email": f"{given['accountId']}@p.gserviceaccount.com"}
        assert len(about["description"]) <= 256
        assert re.fullmatch(r"[a-z][-a-z0-9]{5,29}", given["accountId"])
        tags = json.loads(about["description"])
        ledger.entries.append(
            Entry("gcp", "ServiceAccount", about["email"], about, tags=tags, since=0)
        )
        return 200, about

    def narrow(self, request):
        options = json.loads(unquote(dict(parse_qsl(request.body.decode()))["options"]))
        rules = [
            (rule["availablePermissions"][0], rule["availabilityCondition"]["expression"])
            for rule in options["accessBoundary"]["accessBoundaryRules"]
        ]
        token = f"granted/{uuid.uuid4()}"
        self.narrowed[token] = rules, time.time() + self.token_seconds
        return 200, {"access_token": token, "expires_in": self.token_seconds}

    def answer_for_policy(self, request):
        if request.method == "PUT":
            given = json.loads(request.body)
            if given["etag"] != self.bucket_policy["etag"] or given["version"] != 3:
                raise Refusal(412, "conditionNotMet")
            self.bucket_policy = given | {"etag": uuid.uuid4().hex}
        return 200, self.bucket_policy

    def admit(self, request, key, now):
        token = (request.headers["authorization"] or "").removeprefix("Bearer ")
        bound = [
            (each["role"], each["condition"]["expression"])
            for each in self.bucket_policy["bindings"]
            if f"serviceAccount:{token.removeprefix('granted/')}" in each["members"]
        ]
        rules, ends = self.narrowed.get(token, (bound, float("inf")))
        if now > ends:
            raise Refusal(401, "AuthenticationRequired")
        name, is_read = f"projects/_/buckets/bucket/objects/{key}", request.method == "GET"
        for role, expression in rules:
            starts = map(json.loads, re.findall(r'startsWith\((".*?")\)', expression))
            moments = re.findall(r'request\.time < timestamp\("(.*?)"\)', expression)
            is_in_time = all(now < datetime.fromisoformat(each).timestamp() for each in moments)
            if name.startswith(tuple(starts)) and is_in_time and (is_read or "objectUser" in role):
                return
        raise Refusal(403, "AccessDenied")
