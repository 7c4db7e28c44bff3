"""Runs on an OCI machine, and terminates it through the API: one that is shut down bills on.

Arguments: `now`, `keep` or `check`, then the name of its cluster network if it has one. It travels
in the boot script, so that it needs nothing but openssl and Python 3.6, which every image has.
"""

import base64
import hashlib
import json
import os
import re
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from email.utils import formatdate
from typing import Any

METADATA = os.environ.get("OCI_METADATA_BASE_URL", "http://169.254.169.254/opc/v2")
# Any other shape bills on while it is stopped, so only its boot volume is kept.
PAUSES_BILLING = re.compile(r"VM\.(Standard|GPU\.A10\.)")
REFUSED = """OCI does not let it {}. Put the compartment's instances in a dynamic group, with
  Allow dynamic-group NAME to manage instance-family in compartment COMPARTMENT
  Allow dynamic-group NAME to use virtual-network-family in compartment COMPARTMENT
  Allow dynamic-group NAME to use volume-family in compartment COMPARTMENT
and for a cluster network also `manage compute-management-family`."""


def main(mode: str, cluster: str = "") -> None:
    instance = json.loads(metadata("instance/"))
    region = instance["regionInfo"]
    domain = f"{region['regionIdentifier']}.{region['realmDomainComponent']}"
    api, signer = f"https://iaas.{domain}/20160918", sign_in(domain)
    own = f"{api}/instances/{instance['id']}"
    if mode == "keep" and PAUSES_BILLING.match(instance["shape"]):
        subprocess.call(["sync"])
        # A preemptible machine refuses, and is terminated.
        call("POST", f"{own}?action=STOP", signer, "{}")
        if (call("GET", own, signer)[1] or {}).get("lifecycleState") in ("STOPPING", "STOPPED"):
            return
    urls = [f"{own}?preserveBootVolume={'true' if mode == 'keep' else 'false'}"]
    if cluster:
        # Its pool would launch the instance again.
        query = f"compartmentId={instance['compartmentId']}&displayName={cluster}"
        status, listed = call("GET", f"{api}/clusterNetworks?{query}", signer)
        if status != 200 or not listed:
            sys.exit(REFUSED.format(f"find its cluster network (HTTP {status})"))
        urls = [f"{api}/clusterNetworks/{each['id']}" for each in listed]
    for url in urls:
        # With a stale tag a request that is allowed fails with 412, and one that is not with 404.
        status, _ = call("DELETE", url, signer, etag="stale" if mode == "check" else "")
        if status not in ((412,) if mode == "check" else (200, 202, 204)):
            sys.exit(REFUSED.format(f"terminate itself (HTTP {status})"))


def sign_in(domain: str) -> "tuple[str, bytes]":
    """Trade the machine's certificate for a token. Return a key's id, and the key."""
    certificate, key = metadata("identity/cert.pem"), openssl("genrsa", "2048")
    subject = openssl("x509", "-noout", "-subject", given=certificate).decode()
    tenancy = re.findall(r"opc-(?:tenant|identity):([\w.-]+)", subject)[0]
    digest = hashlib.sha1(ssl.PEM_cert_to_DER_cert(certificate.decode())).hexdigest().upper()
    fingerprint = ":".join(re.findall("..", digest))
    body = {
        "certificate": bare(certificate),
        "intermediateCertificates": [bare(metadata("identity/intermediate.pem"))],
        "publicKey": bare(openssl("rsa", "-pubout", given=key)),
    }
    signer = f"{tenancy}/fed-x509/{fingerprint}", metadata("identity/key.pem")
    status, answer = call("POST", f"https://auth.{domain}/v1/x509", signer, json.dumps(body))
    if status != 200:
        sys.exit(f"OCI does not let it sign in (HTTP {status}).")
    return f"ST${answer['token']}", key


def call(
    method: str, url: str, signer: "tuple[str, bytes]", body: str = "", etag: str = ""
) -> "tuple[int, Any]":
    request = urllib.request.Request(url, body.encode() or None, method=method)
    signed = {
        "date": formatdate(usegmt=True),
        "(request-target)": f"{method.lower()} {request.selector}",
    }
    if body:
        signed["content-length"], signed["content-type"] = str(len(body)), "application/json"
        signed["x-content-sha256"] = encoded(hashlib.sha256(body.encode()).digest())
    # As in OCI's SDK, only the request that signs in leaves it out.
    if not url.endswith("/x509"):
        signed["host"] = request.host
    with tempfile.NamedTemporaryFile() as key:
        key.write(signer[1])
        key.flush()
        text = "\n".join(f"{name}: {value}" for name, value in signed.items())
        signature = encoded(openssl("dgst", "-sha256", "-sign", key.name, given=text.encode()))
    headers = {name: value for name, value in signed.items() if not name.startswith("(")}
    headers["authorization"] = (
        f'Signature version="1",keyId="{signer[0]}",algorithm="rsa-sha256",'
        f'headers="{" ".join(signed)}",signature="{signature}"'
    )
    for name, value in {**headers, **({"if-match": etag} if etag else {})}.items():
        request.add_header(name, value)
    return send(request)


def send(request: urllib.request.Request) -> "tuple[int, Any]":
    for pause in (2, 5, 10, 20, 0):
        try:
            with urllib.request.urlopen(request, timeout=20) as response:
                return response.status, json.loads(response.read() or "null")
        except OSError as error:
            status = error.code if isinstance(error, urllib.error.HTTPError) else 500
            if status < 500 and status != 429:
                return status, None
            problem = error
        time.sleep(pause)
    sys.exit(f"It cannot reach OCI's API ({problem}). Its subnet needs a route there.")


def metadata(path: str) -> bytes:
    headers = {"Authorization": "Bearer Oracle"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(f"{METADATA}/{path}", None, headers), None, 20) as file:
        return bytes(file.read())


def openssl(*arguments: str, given: bytes = b"") -> bytes:
    return subprocess.check_output(["openssl", *arguments], input=given, stderr=subprocess.DEVNULL)


def bare(pem: bytes) -> str:
    return re.sub(r"-----[A-Z ]+-----|\s", "", pem.decode())


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


if __name__ == "__main__":
    main(*sys.argv[1:])
