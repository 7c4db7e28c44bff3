"""Google's Secret Manager. Only the members of a secret's policy may read it."""

import json

from support.cloud.gcp import Gcp
from support.cloud.ledger import Entry, Refusal


class SecretManager:
    DOMAIN = "secretmanager.googleapis.com"
    error_body = Gcp.error_body

    def answer(self, ledger, request):
        path, _, verb = request.path.removeprefix("/v1/").partition(":")
        given = json.loads(request.body or "{}")
        if path.endswith("/secrets"):
            ledger.add(Entry("vertex", "Secret", f"{path}/{request.query['secretId']}", given))
            return 200, given
        name = path.removesuffix("/versions/latest")
        if not ledger.exists(name):
            raise Refusal(404, "NOT_FOUND", name)
        held = ledger.get(name).outputs
        if request.method == "DELETE":
            ledger.delete(name)
        elif verb == "access":
            email = request.headers["authorization"].partition("granted/")[2]
            (readers,) = held["policy"]["bindings"]
            if f"serviceAccount:{email}" not in readers["members"]:
                raise Refusal(403, "PERMISSION_DENIED")
            return 200, {"payload": held["payload"]}
        held |= given
        return 200, {}
