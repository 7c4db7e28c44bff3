"""Cloud Storage's JSON API over a folder, which the test hosts see at /gcs."""

import json
import os
import re
import uuid
from contextlib import suppress

_ABSENT = 404, {"error": {"code": 404, "message": "No such object"}}


def answer_for_buckets(root, request):
    bucket, name = re.search(r"/b/([^/]+)(?:/o/?(.*))?", request.path).groups()
    query, folder = request.query, root / bucket
    if not folder.is_dir():
        return _ABSENT
    if name is None:
        return 200, {"name": bucket}
    if request.path.startswith("/upload/"):
        return _upload(folder, request)
    if not name:
        return 200, _listing(folder, query.get("prefix", ""), query.get("delimiter"))
    source, _, destination = name.partition(f"/rewriteTo/b/{bucket}/o/")
    try:
        content = (folder / source).read_bytes()
        if destination:
            return 200, {"done": True, "resource": _write(folder, destination, content)}
        if request.method == "DELETE":
            (folder / name).unlink()
            return 204, ""
        if query.get("alt") != "media":
            return 200, _described(folder, name)
    except OSError:
        return _ABSENT
    first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers["range"] or "bytes=-").groups()
    return 200, content[int(first or 0) : int(last) + 1 if last else None]


def _upload(folder, request):
    if request.query["uploadType"] == "resumable":
        return _upload_in_chunks(folder, request)
    boundary = b"--" + re.search(r'boundary="?([^"]+)', request.headers["content-type"])[1].encode()
    _, about, rest = request.body.split(boundary, 2)
    name = json.loads(about.partition(b"\n\n")[2])["name"]
    content = rest.partition(b"\n\n")[2].rpartition(b"\n" + boundary)[0]
    try:
        return 200, _write(folder, name, content, request.query.get("ifGenerationMatch") == "0")
    except FileExistsError:
        return 412, {"error": {"code": 412, "message": "Precondition Failed"}}


def _upload_in_chunks(folder, request):
    if "upload_id" not in request.query:
        # Only gcsfs uploads this way, and STORAGE_EMULATOR_HOST gives it a plain HTTP address.
        session = f"http://{request.headers['host']}{request.target}&upload_id={uuid.uuid4().hex}"
        return 200, "", {"Location": session}
    so_far = folder.parent / request.query["upload_id"]
    with so_far.open("ab") as file:
        file.write(request.body)
    size = so_far.stat().st_size
    if request.headers["content-range"].rpartition("/")[2] != str(size):
        return 308, "", {"Range": f"bytes=0-{size - 1}"}
    described = _write(folder, request.query["name"], so_far.read_bytes())
    so_far.unlink()
    return 200, described


def _write(folder, name, content, is_exclusive=False):
    scratch = folder.parent / uuid.uuid4().hex
    scratch.write_bytes(content)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    described = _described(folder.parent, scratch.name) | {"name": name, "bucket": folder.name}
    try:
        (os.link if is_exclusive else os.replace)(scratch, folder / name)
    finally:
        scratch.unlink(missing_ok=True)
    return described


def _listing(folder, prefix, delimiter):
    items, prefixes = [], set()
    for parent, _, files in os.walk(folder / prefix.rpartition("/")[0]):
        for name in (os.path.relpath(f"{parent}/{file}", folder) for file in files):
            inner, is_deeper, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and delimiter and is_deeper:
                prefixes.add(f"{prefix}{inner}/")
            elif name.startswith(prefix):
                with suppress(FileNotFoundError):
                    items.append(_described(folder, name))
    return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}


def _described(folder, name):
    status = (folder / name).stat()
    stamps = {"generation": str(status.st_mtime_ns), "updated": "2026-01-01T00:00:00.000Z"}
    return {"bucket": folder.name, "name": name, "size": str(status.st_size), **stamps}
