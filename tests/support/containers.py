"""A podman of the test's own, and a registry on loopback that demands a login."""

import base64
import hashlib
import json
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

IMAGE = "localhost/debian-python"
# For machines with hybrid cgroups, or on which even root cannot raise its limits.
_SETTINGS = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
volumes = {volumes}
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "{folder}/tmp"
"""
_STORAGE = '[storage]\ndriver = "overlay"\ngraphroot = "{folder}/root"\nrunroot = "{folder}/run"\n'
_REGISTRIES = '[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n'


def settings_in(folder, seen_folders):
    """The variables with which podman keeps to that folder. Its containers see `seen_folders`."""
    values = {"folder": folder, "volumes": json.dumps([f"{f}:{f}:ro" for f in seen_folders])}
    texts = {"CONF": _SETTINGS, "STORAGE_CONF": _STORAGE, "REGISTRIES_CONF": _REGISTRIES}
    for name, text in texts.items():
        (folder / name).write_text(text.format(**values))
    return {f"CONTAINERS_{name}": str(folder / name) for name in texts}


def podman(*arguments):
    done = subprocess.run(["podman", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def registry(archive, login):
    """Yields the name of the image whose one layer is that archive."""
    layer, variables = archive.read_bytes(), ["PATH=/usr/bin:/bin"]

    def described(kind, content):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        blobs[digest] = content
        media_type = f"application/vnd.oci.image.{kind}"
        return {"mediaType": media_type, "digest": digest, "size": len(content)}

    blobs = {}
    only_layer = described("layer.v1.tar", layer)

    def manifest():
        root = {"type": "layers", "diff_ids": [only_layer["digest"]]}
        config = {
            "os": "linux",
            "architecture": "amd64",
            "rootfs": root,
            "config": {"Env": variables},
        }
        parts = {"config": described("config.v1+json", json.dumps(config).encode())}
        return json.dumps({"schemaVersion": 2, "layers": [only_layer], **parts}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_known = self.headers["Authorization"] == f"Basic {base64.b64encode(login).decode()}"
            name = self.path.rpartition("/")[2]
            body = manifest() if "/manifests/" in self.path else blobs.get(name, b"{}")
            body = body if is_known else b'{"errors": [{"code": "UNAUTHORIZED"}]}'
            self.send_response(200 if is_known else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.send_header("Content-Type", "application/vnd.oci.image.manifest.v1+json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/team/trainer:latest"
        server.shutdown()
