"""Stands in for the Hugging Face Hub, on an address that test hosts can reach too."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_PlantedTokenOfTheTests"
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree|auth-check)/?([^/]+)?)?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub:
    def __init__(self):
        self.url, self.downloads, self.is_down = "", [], False
        self._commits, self._gated, self._parameters = {}, set(), {}

    def publish(self, name, folder, gated=False, parameters=None):
        """Make the folder's files the newest commit of a repository, and return that."""
        paths = sorted(filter(Path.is_file, folder.rglob("*")))
        files = {str(each.relative_to(folder)): each.read_bytes() for each in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self._commits[name, commit] = self._commits[name, "main"] = commit, files
        self._gated |= {name} if gated else set()
        self._parameters[name] = parameters or len(files.get("model.safetensors", b"")) // 4
        return commit

    def answer(self, method, path, headers):
        found = _API.fullmatch(path) or _FILE.fullmatch(path)
        if self.is_down:
            return 503, {}, b""
        if not found or (name := found[1], "main") not in self._commits:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        revision = (found[3] or "main") if found.re is _API else found[2]
        if (name, revision) not in self._commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self._commits[name, revision]
        if found.re is _API and found[2] != "auth-check":
            return 200, {}, json.dumps(self._about(name, commit, files, found[2])).encode()
        if name in self._gated and headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if found.re is _API:
            return 200, {}, b"{}"
        if found[3] not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if method == "GET":
            self.downloads.append(found[3])
        content = files[found[3]]
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_blob_id(content)}"'}, content

    def _about(self, name, commit, files, part):
        if part == "tree":
            return [
                {"type": "file", "path": path, "size": len(content), "oid": _blob_id(content)}
                for path, content in files.items()
            ]
        total = self._parameters[name]
        return {
            **{"id": name, "sha": commit, "gated": name in self._gated and "manual"},
            "siblings": [{"rfilename": each} for each in files],
            "safetensors": {"parameters": {"F32": total}, "total": total},
        }


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@contextmanager
def hub_server(address="127.0.0.1"):
    hub = Hub()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            status, headers, content = hub.answer(self.command, path, self.headers)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer((address, 0), Handler) as server:
        hub.url = f"http://{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
