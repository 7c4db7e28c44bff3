"""Google's service accounts and narrowed tokens, and what they may do in the bucket."""

import json
import re
import time
import uuid
from collections import Counter, defaultdict
from datetime import datetime
from urllib.parse import parse_qsl, unquote

from support.cloud.ledger import Entry, Refusal


class GoogleIam:
    DOMAIN = "iam.googleapis.com"
    may_make_accounts = True
    # In a new project the API is off.
    is_enabled = may_enable = True
    token_seconds = 3600
    # How often a new account is unknown, and how long a new binding takes to hold.
    unknown_times = lag_seconds = 0

    def __init__(self):
        self.narrowed, self._since = {}, {}
        self.policies = defaultdict(lambda: {"etag": "0", "bindings": []})

    def error_body(self, refusal):
        return {"error": {"code": refusal.status, "status": refusal.code}}

    def enable(self):
        if not self.may_enable:
            raise Refusal(403, "PERMISSION_DENIED")
        self.is_enabled = True
        return 200, {"name": "operations/1"}

    def answer(self, ledger, request):
        if not self.is_enabled:
            raise Refusal(403, "SERVICE_DISABLED")
        if not self.may_make_accounts:
            raise Refusal(403, "PERMISSION_DENIED")
        email, _, verb = request.path.partition("/serviceAccounts")[2].strip("/").partition(":")
        if verb:
            self.unknown_times -= 1
            return 200, json.loads(request.body) if self.unknown_times < 0 else {}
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

    def answer_for_policy(self, request, bucket, is_uniform):
        if request.method == "PUT":
            given = json.loads(request.body)
            if given["etag"] != self.policies[bucket]["etag"] or given["version"] != 3:
                raise Refusal(412, "conditionNotMet")
            if not is_uniform and any("condition" in each for each in given["bindings"]):
                raise Refusal(412, "conditionNotMet", "Enable uniform bucket-level access")
            pairs = Counter((b["role"], who) for b in given["bindings"] for who in b["members"])
            if max(pairs.values(), default=0) > 20:
                raise Refusal(400, "invalid", "Too many bindings for one role and principal")
            for _, member in pairs:
                self._since.setdefault(member, time.time())
            self.policies[bucket] = given | {"etag": uuid.uuid4().hex}
        return 200, self.policies[bucket]

    def admit(self, request, bucket, key, now):
        token = (request.headers["authorization"] or "").removeprefix("Bearer ")
        member = f"serviceAccount:{token.removeprefix('granted/')}"
        bound = [
            (each["role"], each["condition"]["expression"])
            for each in self.policies[bucket]["bindings"]
            if member in each["members"] and time.time() > self._since[member] + self.lag_seconds
        ]
        rules, ends = self.narrowed.get(token, (bound, float("inf")))
        if now > ends:
            raise Refusal(401, "AuthenticationRequired")
        name, is_read = f"projects/_/buckets/{bucket}/objects/{key}", request.method == "GET"
        for role, expression in rules:
            starts = map(json.loads, re.findall(r'startsWith\((".*?")\)', expression))
            moments = re.findall(r'request\.time < timestamp\("(.*?)"\)', expression)
            is_in_time = all(now < datetime.fromisoformat(each).timestamp() for each in moments)
            only = map(json.loads, re.findall(r'resource\.name == (".*")', expression))
            is_covered = name.startswith(tuple(starts)) or name in only
            if is_covered and is_in_time and (is_read or "objectUser" in role):
                return
        raise Refusal(403, "AccessDenied")
