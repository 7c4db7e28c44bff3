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
        self._granting = threading.Lock()

    def error_body(self, refusal):
        return {"code": refusal.code, "message": refusal.message}

    def answer(self, ledger, request):
        route = r"(?:/p/granted(\d+))?/n/space/b/([^/]+)(?:/([opu])/?(.*))?"
        grant, bucket, kind, name = re.fullmatch(route, request.path).groups()
        is_granted = grant and self._allows(self.grants[int(grant)], request, name, ledger.now())
        if bucket != "bucket" or not (is_granted or request.headers["authorization"]):
            raise Refusal(404, "BucketNotFound", "It does not exist, or you are not authorized")
        if kind == "p":
            with self._granting:
                self.grants.append(json.loads(request.body))
                return 200, {"accessUri": f"/p/granted{len(self.grants) - 1}/n/space/b/bucket/o/"}
        if request.headers["opc-multipart"]:
            self.uploads[id := uuid.uuid4().hex] = {}
            return 200, {"accessUri": f"/p/granted{grant}/n/space/b/bucket/u/{name}/id/{id}/"}
        if kind == "u":
            return self._in_upload(request, *re.fullmatch(r"(.*)/id/(\w+)/(\d*)", name).groups())
        if not name:
            return 200, self._listing(request.query)
        if request.method == "PUT":
            if request.headers["if-none-match"] and name in self.objects:
                raise Refusal(412, "IfNoneMatchFailed")
            self.objects[name] = request.body
            return 200, ""
        if name not in self.objects:
            raise Refusal(404, "ObjectNotFound", name)
        content = self.objects.pop(name) if request.method == "DELETE" else self.objects[name]
        first, last = (request.headers["range"] or "-").removeprefix("bytes=").split("-")
        stamps = dict.fromkeys(("etag", "version-id", "storage-tier", "accept-ranges"), "1")
        stamps["last-modified"] = "Thu, 01 Jan 2026 00:00:00 GMT"
        part = content[int(first or 0) : int(last) + 1 if last else None]
        if not request.headers["range"]:
            return 200, part, stamps
        stamps["content-range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        return 206 if part else 416, part, stamps

    def _allows(self, grant, request, name, now):
        may_write = "Write" in grant["accessType"]
        is_deleting = request.method == "DELETE" and "/u/" not in request.path
        return (
            name.startswith(grant["objectName"])
            and now < datetime.fromisoformat(grant["timeExpires"]).timestamp()
            and (request.method == "GET" or (may_write and not is_deleting))
        )

    def _in_upload(self, request, name, id, number):
        if request.method == "PUT":
            self.uploads[id][int(number)] = request.body
            return 200, ""
        parts = self.uploads.pop(id)
        if request.method == "POST":
            self.objects[name] = b"".join(part for _, part in sorted(parts.items()))
        return 200, ""

    def _listing(self, query):
        prefix, names = query.get("prefix", ""), set()
        for name in (name for name in self.objects if name.startswith(prefix)):
            inner, is_deeper, _ = name.removeprefix(prefix).partition("/")
            names.add(f"{prefix}{inner}/" if is_deeper and "delimiter" in query else name)
        rest = sorted(name for name in names if name >= query.get("start", ""))
        files = [name for name in rest[:PAGE] if name[-1] != "/"]
        return {
            "objects": [
                {"name": name, "size": len(self.objects[name]), "etag": "1"} for name in files
            ],
            "prefixes": [name for name in rest[:PAGE] if name[-1] == "/"],
            "nextStartWith": next(iter(rest[PAGE:]), None),
        }
