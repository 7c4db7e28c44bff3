"""Runs on a GCP machine, and deletes it through the API. One that is powered off keeps its disk.

Arguments: `now`, `keep` or `check`, then the names of the run's own reservations. It travels in
the boot script, so that it needs nothing but Python 3.6.
"""

import json
import os
import subprocess
import sys
import time
import urllib.request
from typing import Any

METADATA = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
# A reservation that is in use cannot be deleted, so it is set to expire after its machines.
LAG_SECONDS = 300
# The right to delete may take minutes to hold. The machine's timer allows this program eleven.
PAUSES = (5, 20, 40, 60, 60, 60, 60, 60, 60, 0)


def main(mode: str, *reservations: str) -> None:
    # GCP keeps the deadline itself, so there is nothing to prove.
    if mode == "check":
        return
    # A machine that has stopped is no longer deleted at its deadline.
    for pause in () if mode == "keep" else PAUSES:
        try:
            return delete(reservations)
        except OSError as error:
            print(error)
            # The machine has no service account, so waiting cannot help.
            if getattr(error, "code", None) == 404 and METADATA in getattr(error, "url", ""):
                break
        time.sleep(pause)
    subprocess.call(["poweroff"])


def delete(reservations: "tuple[str, ...]") -> None:
    token = json.loads(metadata("instance/service-accounts/default/token"))["access_token"]
    project, zone = metadata("project/project-id"), metadata("instance/zone").rpartition("/")[2]
    api = f"https://compute.googleapis.com/compute/v1/projects/{project}/zones/{zone}"
    soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + LAG_SECONDS))
    for name in reservations:
        try:
            url = f"{api}/reservations/{name}?paths=deleteAtTime"
            call("PATCH", url, token, {"name": name, "deleteAtTime": soon})
        except OSError as error:
            # Another machine may be changing it, and this one has to go in any case.
            print(error)
    call("DELETE", f"{api}/instances/{metadata('instance/name')}", token)


def call(method: str, url: str, token: str, body: Any = None) -> None:
    headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
    data = json.dumps(body).encode() if body else None
    urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method), None, 20)


def metadata(path: str) -> str:
    url, headers = f"http://{METADATA}/computeMetadata/v1/{path}", {"Metadata-Flavor": "Google"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, None, headers), None, 20) as file:
        return str(file.read().decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
