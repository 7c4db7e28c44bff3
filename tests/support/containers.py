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
def registry(archive, login, host="127.0.0.1"):
    """Yields its address. `public` and `private` are one image, whose one layer is that archive."""
    blobs, media = {}, "application/vnd.oci.image"

    def described(kind, content):
        blobs[digest := f"sha256:{hashlib.sha256(content).hexdigest()}"] = content
        return {"mediaType": f"{media}.{kind}", "digest": digest, "size": len(content)}

    layer = described("layer.v1.tar", archive.read_bytes())
    config = {
        "os": "linux",
        "architecture": "amd64",
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        "config": {"Env": ["PATH=/usr/bin:/bin"], "Entrypoint": ["sleep", "infinity"]},
    }
    parts = {"config": described("config.v1+json", json.dumps(config).encode()), "layers": [layer]}
    manifest = described("manifest.v1+json", json.dumps({"schemaVersion": 2, **parts}).encode())

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            image, name = self.path.split("/")[2], self.path.rpartition("/")[2]
            name = manifest["digest"] if name == "latest" else name
            is_known = self.headers["Authorization"] == f"Basic {base64.b64encode(login).decode()}"
            status = {
                "public": 200,
                "private": 200 if is_known else 401,
                "": 200 if is_known else 401,
            }
            body = blobs.get(name, b"{}") if status.get(image) == 200 else b"{}"
            self.send_response(status.get(image, 404))
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.send_header("Content-Type", manifest["mediaType"])
            self.send_header("Content-Length", str(len(body)))
            if name in blobs:
                self.send_header("Docker-Content-Digest", name)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"{host}:{server.server_port}"
        server.shutdown()
