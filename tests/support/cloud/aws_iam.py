"""AWS's roles and instance profiles, and the metadata service that hands out a role's keys."""

import json
import time
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from support.cloud.ledger import Entry, Refusal
from support.cloud.objects import error_xml

_ABSENT = Refusal(404, "NoSuchEntity")


class AwsIam:
    DOMAIN = "iam.amazonaws.com"
    EXPIRED = Refusal(403, "ExpiredToken", "The security token included in the request is expired")
    # The permission set PowerUserAccess may not.
    may_make_roles = True
    # How long a new policy takes to hold.
    lag_seconds = 0

    def error_body(self, refusal):
        return f"<ErrorResponse>{error_xml(refusal)}</ErrorResponse>"

    def expired_body(self, request):
        return self.error_body(self.EXPIRED)

    def answer(self, ledger, request):
        if not self.may_make_roles:
            raise Refusal(403, "AccessDenied", "You are not authorized to perform: iam:CreateRole")
        given = dict(parse_qsl(request.body.decode()))
        action = given["Action"]
        return (
            200,
            f"<R><{action}Result>{self._act(ledger, action, given) or ''}</{action}Result></R>",
        )

    def _act(self, ledger, action, given):
        name = given.get("RoleName") or given.get("InstanceProfileName")
        role, profile = (_live(ledger, f"{kind}/{name}") for kind in ("role", "profile"))
        if action == "ListRoles":
            roles = (each.inputs for each in ledger.left if each.id.startswith("role/"))
            return _members("Roles", (_fields(each, "RoleName", "Description") for each in roles))
        if action in ("CreateRole", "CreateInstanceProfile"):
            kind, id = ("Role", "role") if action == "CreateRole" else ("Profile", "profile")
            return ledger.entries.append(Entry("aws", kind, f"{id}/{name}", given))
        if not (profile if action == "DeleteInstanceProfile" else role):
            raise _ABSENT
        match action:
            case "AddRoleToInstanceProfile":
                profile.holds.add(role.id)
            case "ListInstanceProfilesForRole":
                has = (
                    [_fields(profile.inputs, "InstanceProfileName")]
                    if profile and profile.holds
                    else []
                )
                return _members("InstanceProfiles", has)
            case "RemoveRoleFromInstanceProfile":
                profile.holds.clear()
            case "PutRolePolicy":
                statements = json.loads(given["PolicyDocument"])["Statement"]
                role.outputs[given["PolicyName"]] = statements, time.time() + self.lag_seconds
            case "ListRolePolicies":
                return _members("PolicyNames", role.outputs)
            case "DeleteRolePolicy":
                del role.outputs[given["PolicyName"]]
            case "DeleteRole" | "DeleteInstanceProfile":
                doomed = role if action == "DeleteRole" else profile
                if doomed.outputs or doomed.holds:
                    raise Refusal(409, "DeleteConflict")
                ledger.delete(doomed.id)

    def metadata(self, ledger, request):
        id, _, path = request.path.removeprefix("/imds/").partition("/latest/")
        if path == "api/token":
            return (200, "session") if request.method == "PUT" else (405, "")
        if request.headers["x-aws-ec2-metadata-token"] != "session":
            return 401, ""
        name = ledger.get(id).inputs.get("iamInstanceProfile", {}).get("name")
        if not (role := _live(ledger, f"role/{name}")):
            return 404, ""
        if path == "meta-data/iam/security-credentials/":
            return 200, name

        def statements():
            return [s for own, since in role.outputs.values() if time.time() > since for s in own]

        return 200, ledger.sts.keys_for(statements, float("inf"), "Token")


def _live(ledger, id):
    return ledger.get(id) if ledger.exists(id) else None


def _fields(values, *names):
    return "".join(f"<{name}>{escape(values[name])}</{name}>" for name in names)


def _members(tag, items):
    return f"<{tag}>{''.join(f'<member>{each}</member>' for each in items)}</{tag}>"
