"""Real servers on loopback."""

import base64
import functools
import http.server
import json
import socket
import subprocess
import sys
import threading
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support.waiting import wait_for

BIN = Path(sys.executable).parent
# These services take half of the server's time. No test has an automation, and the tests read
# task runs from their events.
FEWER_SERVICES = [
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED=false",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_ENABLED=false",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_up(health_url, process=None):
    def answers():
        assert process is None or process.poll() is None, f"{process.args} has ended"
        with suppress(OSError), urllib.request.urlopen(health_url, timeout=2):
            return True

    wait_for(answers, seconds=180)


@contextmanager
def _serving(argv, health_url):
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        if health_url:
            wait_until_up(health_url, process)
        yield
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


@contextmanager
def prefect_server(*settings, wait=True, port=None):
    port = port or free_port()
    url = f"http://127.0.0.1:{port}/api"
    app = "prefect.server.api.server:create_app"
    # The mode of Prefect's own temporary server: no UI, and no scheduler to take up a core.
    argv = ["env", "PREFECT__SERVER_EPHEMERAL=1", *settings, BIN / "uvicorn", "--factory", app]
    with _serving([*argv, "--port", str(port)], wait and f"{url}/health"):
        yield url


@contextmanager
def mlflow_server(folder):
    url = f"http://127.0.0.1:{(port := free_port())}"
    argv = ["env", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false", BIN / "mlflow", "server"]
    argv += ["--backend-store-uri", f"sqlite:///{folder}/db", "--artifacts-destination", folder]
    with _serving([*argv, "--workers", "1", "--port", str(port)], f"{url}/health"):
        yield url


@contextmanager
def s3_server(host="127.0.0.1"):
    port = free_port()
    url = f"http://{host}:{port}"
    with _serving([BIN / "moto_server", "-H", host, "-p", str(port)], f"{url}/moto-api/"):
        yield url


def new_bucket():
    import s3fs

    s3fs.S3FileSystem.clear_instance_cache()
    name = f"test-{uuid.uuid4().hex[:12]}"
    s3fs.S3FileSystem().mkdir(name)
    return f"s3://{name}"


@contextmanager
def web_server(folder, login=None):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            expected = login and f"Basic {base64.b64encode(login.encode()).decode()}"
            if expected and self.headers["Authorization"] != expected:
                return self.send_error(401)
            return super().send_head()

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def webhook():
    """Yields its address, and the list of the JSON bodies that are posted to it."""
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()
