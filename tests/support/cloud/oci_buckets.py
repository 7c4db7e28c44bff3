"""OCI's Object Storage, in memory."""

import json
import re
import threading
import uuid
from datetime import datetime

from support.cloud.ledger import PAGE, Refusal


class OciBuckets:
    DOMAIN = "objectstorage.eu-frankfurt-1.oraclecloud.com"

    def __init__(self):
        self.objects, self.grants, self.uploads = {}, [], {}
        # Each bucket's objects, by its region and name.
        self.buckets = {("eu-frankfurt-1", "bucket"): self.objects}
        # The ids of the keys with which the user has signed.
        self.signers = set()
        self._granting = threading.Lock()

    def error_body(self, refusal):
        return {"code": refusal.code, "message": refusal.message}

    def answer(self, ledger, request):
        region = request.host.split(".")[1]
        self.signers.update(re.findall(r'keyId="(.*?)"', request.headers["authorization"] or ""))
        if request.path == "/n":
            return 200, '"space"', {"content-type": "application/json"}
        if request.path == "/n/space/b":
            return self._make(ledger, region, json.loads(request.body))
        route = r"(?:/p/granted(\d+))?/n/space/b/([^/]+)(?:/([opu])/?(.*))?"
        grant, bucket, kind, name = re.fullmatch(route, request.path).groups()
        is_granted = grant and self._allows(self.grants[int(grant)], request, name, ledger.now())
        objects, top = self.buckets.get((region, bucket)), f"/n/space/b/{bucket}"
        if objects is None or not (is_granted or request.headers["authorization"]):
            raise Refusal(404, "BucketNotFound", "It does not exist, or you are not authorized")
        if kind is None:
            return 200, {"name": bucket}
        if kind == "p":
            return self._for_requests(request, top, name)
        if request.headers["opc-multipart"]:
            self.uploads[id := uuid.uuid4().hex] = {"name": name, "parts": {}}
            return 200, {"accessUri": f"/p/granted{grant}{top}/u/{name}/id/{id}/"}
        if kind == "u" and not name:
            return 200, [{"object": u["name"], "uploadId": id} for id, u in self.uploads.items()]
        if kind == "u" and not grant:
            del self.uploads[request.query["uploadId"]]
            return 204, ""
        if kind == "u":
            return self._in_upload(request, objects, *re.search(r"/id/(\w+)/(\d*)", name).groups())
        if not name:
            return 200, self._listing(objects, request.query)
        if request.method == "PUT":
            if request.headers["if-none-match"] and name in objects:
                raise Refusal(412, "IfNoneMatchFailed")
            objects[name] = request.body
            return 200, ""
        if name not in objects:
            raise Refusal(404, "ObjectNotFound", name)
        content = objects.pop(name) if request.method == "DELETE" else objects[name]
        first, last = (request.headers["range"] or "-").removeprefix("bytes=").split("-")
        stamps = dict.fromkeys(("etag", "version-id", "storage-tier", "accept-ranges"), "1")
        stamps["etag"] = str(hash(content))
        stamps["last-modified"] = "Thu, 01 Jan 2026 00:00:00 GMT"
        part = content[int(first or 0) : int(last) + 1 if last else None]
        if not request.headers["range"]:
            return 200, part, stamps
        stamps["content-range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        return 206 if part else 416, part, stamps

    @property
    def live_grants(self):
        return [each for each in self.grants if "is_deleted" not in each]

    def _make(self, ledger, region, given):
        if not ledger.may_make_buckets or (region, given["name"]) in self.buckets:
            raise Refusal(409, "BucketAlreadyExists", "It exists, or you may not create it")
        assert given["publicAccessType"] == "NoPublicAccess"
        self.buckets[region, given["name"]] = {}
        return 200, given

    def _for_requests(self, request, top, id):
        if request.method == "DELETE":
            self.grants[int(id)]["is_deleted"] = True
            return 204, ""
        if request.method == "GET":
            start = request.query.get("objectNamePrefix", "")
            own = (each for each in self.live_grants if each["top"] == top)
            return 200, [each for each in own if each["objectName"].startswith(start)]
        with self._granting:
            self.grants.append(json.loads(request.body) | {"id": str(len(self.grants)), "top": top})
            return 200, {"accessUri": f"/p/granted{len(self.grants) - 1}{top}/o/"}

    def _allows(self, grant, request, name, now):
        may_write = "Write" in grant["accessType"]
        is_deleting = request.method == "DELETE" and "/u/" not in request.path
        return (
            name.startswith(grant["objectName"])
            and (grant["accessType"].startswith("Any") or name == grant["objectName"])
            and "is_deleted" not in grant
            and now < datetime.fromisoformat(grant["timeExpires"]).timestamp()
            and (request.method == "GET" or (may_write and not is_deleting))
        )

    def _in_upload(self, request, objects, id, number):
        if request.method == "PUT":
            self.uploads[id]["parts"][int(number)] = request.body
            return 200, ""
        name, parts = self.uploads.pop(id).values()
        if request.method == "POST":
            objects[name] = b"".join(part for _, part in sorted(parts.items()))
        return 200, ""

    def _listing(self, objects, query):
        prefix, names, objects = query.get("prefix", ""), set(), objects.copy()
        for name in (name for name in objects if name.startswith(prefix)):
            inner, is_deeper, _ = name.removeprefix(prefix).partition("/")
            names.add(f"{prefix}{inner}/" if is_deeper and "delimiter" in query else name)
        rest = sorted(name for name in names if name >= query.get("start", ""))
        files = [name for name in rest[:PAGE] if name[-1] != "/"]
        return {
            "objects": [
                {"name": name, "size": len(objects[name]), "etag": str(hash(objects[name]))}
                for name in files
            ],
            "prefixes": [name for name in rest[:PAGE] if name[-1] == "/"],
            "nextStartWith": next(iter(rest[PAGE:]), None),
        }
