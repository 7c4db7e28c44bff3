"""OCI: what its provider creates, its REST API, and how a machine signs in to that."""

import base64
import json
import re
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

from support.cloud.ledger import Entry, Refusal
from support.hosts import L4

TENANCY = "ocid1.tenancy.oc1..test"
COMPARTMENT = "ocid1.compartment.oc1..test"
_STATES = {"running": "RUNNING", "stopped": "STOPPED", "going": "TERMINATING", "gone": "TERMINATED"}
_SHOWN = "shape", "availabilityDomain", "preemptibleInstanceConfig"
_NOT_YOURS = Refusal(404, "NotAuthorizedOrNotFound", "Authorization failed or not found")


class Oci:
    DOMAIN = "oraclecloud.com"
    TARGET = {"region": "us-ashburn-1", "compartment": COMPARTMENT, "zones": ["AD-1", "AD-2"]}  # noqa: RUF012
    MACHINE, CPU_MACHINE = "VM.GPU.A10.1", "VM.Standard2.1"
    NO_CAPACITY, DENIED = Refusal(500, "InternalError", "Out of host capacity."), _NOT_YOURS
    OVER_QUOTA = Refusal(400, "LimitExceeded", "The following service limits were exceeded")
    EXPIRED = Refusal(401, "NotAuthenticated", "The required information was not provided")
    # Whether the user has made the dynamic group and its policy.
    machines_may_terminate = True

    def __init__(self):
        self._session_keys = {}

    def credentials(self, folder, key_pem):
        (folder / "oci.pem").write_text(key_pem)
        settings = {
            "user": "ocid1.user.oc1..test",
            "tenancy": TENANCY,
            "fingerprint": ":".join(["ab"] * 16),
            "key_file": folder / "oci.pem",
            "region": "eu-frankfurt-1",
        }
        (folder / "oci").write_text(
            "[DEFAULT]\n" + "".join(f"{k}={v}\n" for k, v in settings.items())
        )
        self._config, self._token = folder / "oci", None
        self._key_pem, self._certificate = key_pem, _certificate_for(key_pem)
        return {
            "OCI_CONFIG_FILE": str(folder / "oci"),
            "OCI_SDK_DEFAULT_CIRCUITBREAKER_ENABLED": "false",
        }

    def existing_subnet(self, ledger):
        ledger.add(vcn := self.entry_for(ledger, "Vcn", {}, self.TARGET))
        ledger.add(subnet := self.entry_for(ledger, "Subnet", {"vcnId": vcn.id}, self.TARGET))
        return subnet.id

    def ssh_sources(self, ledger):
        return [each.inputs["source"] for each in ledger.left if "tcpOptions" in each.inputs]

    def entry_for(self, ledger, kind, inputs, settings):
        id = f"ocid1.{kind.lower()}.oc1..{uuid.uuid4().hex}"
        zone, tags = inputs.get("availabilityDomain", "")[-4:], inputs.get("freeformTags", {})
        entry = Entry("oci", kind, id, inputs, settings["region"], zone, tags)
        entry.owner = inputs.get("networkSecurityGroupId", "")
        if kind == "Instance":
            files = ledger.guest_files(OCI_METADATA_BASE_URL=f"{ledger.url}/metadata/{id}")
            files["boot-script"] = base64.b64decode(inputs["metadata"]["user_data"]).decode()
            if "agentConfig" in inputs:
                files["rdma-seconds"] = 8
            gpus = 8 if inputs["shape"].startswith("BM") else int("GPU" in inputs["shape"])
            entry.machine = {"gpus": [L4] * gpus, "faults": files}
            entry.is_public = inputs["createVnicDetails"]["assignPublicIp"] in (True, "true")
        return entry

    def held_by(self, entry, named):
        return set() if entry.kind == "InstanceConfiguration" else {each.id for each in named}

    def after_create(self, ledger, entry):
        if entry.kind == "ClusterNetwork":
            self._fill_pool(ledger, entry)
            threading.Thread(target=self._keep_pool, args=(ledger, entry), daemon=True).start()

    def answer(self, ledger, request):
        service, region = request.host.split(".")[:2]
        if service == "auth":
            return 200, {"token": self._federate(request)}
        if "ST$" in request.headers["authorization"] and not self._is_session(request):
            self._admit_machine(request)
        if service == "limits":
            assert "/services/compute/limits/gpu" in request.path
            return 200, {"available": ledger.quota, "used": 0}
        if not ledger.may_create and request.path.endswith("/instances"):
            raise _NOT_YOURS
        collection, _, id = request.path.removeprefix("/20160918/").partition("/")
        if id.endswith("/actions/updateSecurityRules"):
            for rule in json.loads(request.body)["securityRules"]:
                assert rule["tcpOptions"]["destinationPortRange"] == {"min": 22, "max": 22}
                ledger.get(rule["id"]).inputs["source"] = rule["source"]
            return 200, {}
        if id.endswith("/securityRules"):
            rules = (each for each in ledger.left if each.owner == id.partition("/")[0])
            return 200, [{"id": each.id, **each.inputs} for each in rules]
        if action := request.query.get("action"):
            return self._act(ledger, ledger.get(id), action)
        if (request.method, collection) == ("PUT", "bootVolumes"):
            ledger.get(id.removeprefix("disk-")).outputs["disk"] = json.loads(request.body)
            return 200, {}
        if request.method == "DELETE":
            if not ledger.exists(id):
                raise _NOT_YOURS
            if request.headers["if-match"]:
                raise Refusal(412, "NoEtagMatch")
            if request.query.get("preserveBootVolume", "").lower() == "true":
                # With no tags it would stay too, and nobody would find it.
                assert ledger.get(id).outputs["disk"]["freeformTags"] == ledger.get(id).tags
                ledger.get(id).leaves_disk = "BootVolume"
            ledger.delete(id)
            return 204, ""
        if (fixed := self._look_up(ledger, collection, id, request.query)) is not None:
            return 200, fixed

        def wanted(entry):
            where = entry.region, entry.inputs.get("compartmentId")
            name = entry.inputs.get("displayName")
            is_listed = entry.state != "gone" or entry.kind != "InstanceConfiguration"
            is_named = request.query.get("displayName", name) == name
            return is_listed and is_named and where == (region, request.query["compartmentId"])

        kind = collection[0].upper() + collection[1:-1]
        entries, token = ledger.page("oci", kind, request.query.get("page"), wanted)
        items = [
            {"id": e.id, "freeformTags": e.tags, "lifecycleState": _STATES[e.state]}
            | {key: e.inputs[key] for key in _SHOWN if key in e.inputs}
            for e in entries
        ]
        for item in items if kind == "ComputeCluster" else ():
            item["lifecycleState"] = "ACTIVE" if ledger.exists(item["id"]) else "DELETED"
        listed = {"items": items} if kind == "ComputeCluster" else items
        return 200, listed, {"opc-next-page": token} if token else {}

    def start_session(self, seconds=3600):
        """Add the profile `session`, as `oci session authenticate` does. Return its token."""
        claims = json.dumps({"exp": int(time.time()) + seconds}).encode()
        self._token = f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}."
        (token := self._config.with_name("token")).write_text(self._token)
        with self._config.open("a") as file:
            file.write(f"[session]\nsecurity_token_file={token}\n")
        return self._token

    def _is_session(self, request):
        return self._token and f'"ST${self._token}"' in request.headers["authorization"]

    def _act(self, ledger, entry, action):
        if "preemptibleInstanceConfig" in entry.inputs:
            raise Refusal(409, "IncorrectState", "A preemptible instance cannot be stopped")
        if action == "START":
            ledger.start(entry)
        else:
            # The machine may be the one that waits for this answer.
            entry.state = "stopped"
            threading.Timer(1, entry.host.stop).start()
        return 200, {}

    def error_body(self, refusal):
        return {"code": refusal.code, "message": refusal.message}

    def expired_body(self, request):
        return self.error_body(self.EXPIRED)

    def metadata(self, ledger, request):
        id, path = re.fullmatch(r"/metadata/([^/]+)/(.*)", request.path).groups()
        if request.headers["authorization"] != "Bearer Oracle":
            return 401, ""
        region = {"regionIdentifier": "us-ashburn-1", "realmDomainComponent": self.DOMAIN}
        certificate = self._certificate.public_bytes(serialization.Encoding.PEM).decode()
        return 200, {
            "instance/": {
                "id": id,
                "compartmentId": COMPARTMENT,
                "regionInfo": region,
                "shape": ledger.get(id) and ledger.get(id).inputs.get("shape"),
            },
            "instance/region": "us-ashburn-1",
            "identity/key.pem": self._key_pem,
            "identity/cert.pem": certificate,
            "identity/intermediate.pem": certificate,
        }[path]

    def _look_up(self, ledger, collection, id, query):
        match collection:
            case "availabilityDomains":
                return [{"name": f"Abcd:US-ASHBURN-AD-{number}"} for number in (1, 2)]
            case "shapes":
                return [{"shape": name} for name in (self.MACHINE, self.CPU_MACHINE, "BM.GPU4.8")]
            case "images":
                return [{"id": "ocid1.image.oc1..newest"}]
            case "instances" if id:
                return {"lifecycleState": _STATES[ledger.get(id).state]}
            case "bootVolumeAttachments":
                return [{"bootVolumeId": f"disk-{query['instanceId']}"}]
            case "vnicAttachments":
                return [{"lifecycleState": "ATTACHED", "vnicId": query["instanceId"]}]
            case "vnics":
                private, public = ledger.get(id).addresses
                return {"isPrimary": True, "privateIp": private, "publicIp": public}
            case "subnets" if id:
                return {"vcnId": ledger.get(id).inputs["vcnId"], "cidrBlock": "198.18.0.0/15"}

    def _federate(self, request):
        fingerprint = self._certificate.fingerprint(hashes.SHA1()).hex(":").upper()
        body = json.loads(request.body)
        certificate = x509.load_der_x509_certificate(base64.b64decode(body["certificate"]))
        signed = {"date", "(request-target)", "content-length", "content-type", "x-content-sha256"}
        _verify(request, {f"{TENANCY}/fed-x509/{fingerprint}": certificate.public_key()}, signed)
        claims = {"exp": 2**32, "iat": 0, "jti": uuid.uuid4().hex}
        parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, ""))
        token = ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)
        key = serialization.load_der_public_key(base64.b64decode(body["publicKey"]))
        self._session_keys[f"ST${token}"] = key
        return token

    def _admit_machine(self, request):
        of_body = {"content-length", "content-type", "x-content-sha256"} if request.body else set()
        _verify(request, self._session_keys, {"date", "(request-target)", "host"} | of_body)
        if not self.machines_may_terminate:
            raise _NOT_YOURS

    def _fill_pool(self, ledger, cluster):
        (pool,) = cluster.inputs["instancePools"]
        launch = ledger.get(pool["instanceConfigurationId"]).inputs["instanceDetails"][
            "launchDetails"
        ]
        members = [entry for entry in ledger.left if entry.owner == cluster.id]
        for _ in range(int(pool["size"]) - len(members)):
            member = self.entry_for(ledger, "Instance", launch, {"region": cluster.region})
            member.owner = cluster.id
            ledger.add(member)

    def _keep_pool(self, ledger, cluster):
        while not ledger.closed.wait(1) and cluster.state == "running":
            self._fill_pool(ledger, cluster)


def _verify(request, keys, required):
    fields = dict(re.findall(r'(\w+)="([^"]*)"', request.headers["authorization"]))
    known = {"(request-target)": f"{request.method.lower()} {request.target}"}
    names = fields["headers"].split()
    text = "\n".join(f"{name}: {known.get(name) or request.headers[name]}" for name in names)
    try:
        signature, key = base64.b64decode(fields["signature"]), keys[fields["keyId"]]
        key.verify(signature, text.encode(), padding.PKCS1v15(), hashes.SHA256())
    except (KeyError, InvalidSignature):
        names = []
    if set(names) != required:
        raise Refusal(401, "NotAuthenticated")


def _certificate_for(key_pem):
    key = serialization.load_pem_private_key(key_pem.encode(), None)
    name = x509.Name(
        [x509.NameAttribute(x509.OID_ORGANIZATIONAL_UNIT_NAME, f"opc-tenant:{TENANCY}")]
    )
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(1))
    return builder.sign(key, hashes.SHA256())
