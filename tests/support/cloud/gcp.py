"""Compute Engine: what its provider creates, and its REST API."""

import json
import re
import time
from datetime import datetime

from support.cloud.ledger import Entry, Refusal
from support.hosts import L4

NO_CAPACITY = Refusal(503, "ZONE_RESOURCE_POOL_EXHAUSTED", "The zone is out of machines")
DENIED = Refusal(403, "forbidden", "Required 'compute.instances.create' permission for 'p'")
_LINK = "https://www.googleapis.com/compute/v1/"
_STATUS = {"running": "RUNNING", "stopped": "TERMINATED", "going": "STOPPING"}


class Gcp:
    DOMAIN = "googleapis.com"
    TARGET = {"project": "test-project", "zones": ["us-east1-b", "us-west1-a"]}  # noqa: RUF012
    MACHINE, CPU_MACHINE = "g2-standard-8", "e2-standard-2"
    NO_CAPACITY, DENIED = NO_CAPACITY, DENIED
    OVER_QUOTA = Refusal(403, "QUOTA_EXCEEDED", "Quota 'GPUS_ALL_REGIONS' exceeded. Limit: 0.0")
    EXPIRED = Refusal(401, "invalid_grant", "Token has been expired or revoked.")

    def credentials(self, folder, key_pem):
        account = {
            "type": "service_account",
            "project_id": "test-project",
            "client_email": "test@test-project.iam.gserviceaccount.com",
            "private_key": key_pem,
            "token_uri": "https://oauth2.googleapis.com/token",
        }
        (folder / "gcp.json").write_text(json.dumps(account))
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(folder / "gcp.json")}

    def existing_subnet(self, ledger):
        network = self.entry_for(ledger, "Network", {"name": "theirs"}, self.TARGET)
        inputs = {"name": "theirs", "region": "us-east1", "network": network.id}
        ledger.add(network)
        ledger.add(self.entry_for(ledger, "Subnetwork", inputs, self.TARGET))
        return "theirs"

    def ssh_sources(self, ledger):
        (rule,) = [each for each in ledger.left if each.id.endswith("-ssh")]
        return rule.inputs["sourceRanges"]

    def entry_for(self, ledger, kind, inputs, settings):
        zone, region = inputs.get("zone", ""), inputs.get("region", "")
        scope = f"zones/{zone}" if zone else f"regions/{region}" if region else "global"
        id = f"projects/{settings['project']}/{scope}/{kind.lower()}s/{inputs['name']}"
        tags = inputs.get("labels") or json.loads(inputs.get("description", "{}"))
        entry = Entry("gcp", kind, id, inputs, region, zone, tags)
        if kind == "Instance":
            script = {"boot-script": inputs["metadataStartupScript"], "boot-script-repeats": ""}
            script |= ledger.guest_files(GCE_METADATA_HOST=f"{ledger.url[7:]}/gce/{id}")
            entry.machine = {
                "gpus": [L4] * inputs["machineType"].startswith("g2"),
                "faults": script,
            }
            entry.is_public = bool(inputs["networkInterfaces"][0].get("accessConfigs"))
            if "-with-nvidia-" in inputs["bootDisk"]["initializeParams"]["image"]:
                entry.machine["driver"] = "580.95.05"
            _check_model(inputs)
            scheduling = inputs["scheduling"]
            if ends := scheduling.get("terminationTime"):
                entry.expires_at = datetime.fromisoformat(ends).timestamp()
            elif longest := scheduling.get("maxRunDuration"):
                entry.expires_at = time.time() + longest["seconds"]
            self._consume_reservation(ledger, entry)
        return entry

    def held_by(self, entry, named):
        return {each.id for each in named if each.kind != "ServiceAccount"}

    def after_create(self, ledger, entry):
        pass

    def answer(self, ledger, request):
        if request.host.startswith("oauth2"):
            return 200, {"access_token": "token", "expires_in": 3600}
        if request.host.startswith("sts"):
            return ledger.apis["iam"].narrow(request)
        if request.host.startswith("iamcredentials"):
            token = "e30.eyJleHAiOjQwMDAwMDAwMDB9.AA"
            return 200, {"token": token, "accessToken": token, "expireTime": "2099-01-01T00:00:00Z"}
        if request.host.startswith("cloudresourcemanager"):
            asked = json.loads(request.body)["permissions"]
            held = [
                p
                for p in asked
                if ledger.may_create or not p.endswith(("es.create", "Jobs.create"))
            ]
            return 200, {"permissions": held}
        if request.path.endswith("/services/iam.googleapis.com:enable"):
            return ledger.apis["iam"].enable()
        if request.host.startswith("serviceusage"):
            own = {"effectiveLimit": str(ledger.quota)} if ledger.quota else {}
            buckets = [own, {"dimensions": {"region": "asia-east1"}, "effectiveLimit": "8"}]
            return 200, {"consumerQuotaLimits": [{"quotaBuckets": buckets}]}
        if not request.host.startswith("compute"):
            raise Refusal(404, "notFound")
        path = request.path.removeprefix("/compute/v1/")
        if place := re.fullmatch(r"projects/[^/]+(?:/regions/([^/]+))?", path):
            limits = {"NVIDIA_L4_GPUS": 8, "PREEMPTIBLE_NVIDIA_L4_GPUS": 0}
            limits = limits if place[1] else {"GPUS_ALL_REGIONS": ledger.quota}
            quotas = [{"metric": name, "limit": limit} for name, limit in limits.items()]
            return 200, {"name": place[1] or "", "quotas": quotas}
        if offered := re.search(r"/aggregated/(machineTypes|acceleratorTypes)$", path):
            name = re.fullmatch(r'name = "(.*)"', request.query["filter"])[1]
            zones = ("us-central1-c", "us-central1-a", "europe-west4-a")
            has = {f"zones/{zone}": {offered[1]: [{"name": name}]} for zone in zones}
            return 200, {"items": has | {"zones/us-central1-f": {}}}
        if request.method == "PATCH" and "/firewalls/" in path:
            ledger.get(path).inputs |= json.loads(request.body)
            return 200, {"name": "operation", "status": "RUNNING"}
        if path.endswith("/setIamPolicy"):
            ledger.get(path.rpartition("/")[0]).outputs["policy"] = json.loads(request.body)[
                "policy"
            ]
            return 200, {}
        if action := re.fullmatch(r"(.*)/(setScheduling|start|stop)", path):
            self._act(ledger, ledger.get(action[1]), action[2], request)
            return 200, {"name": "operation", "status": "DONE"}
        self._admit_machine(ledger, request, path)
        if request.method == "PATCH":
            ends = json.loads(request.body)[request.query["paths"]]
            ledger.get(path).expires_at = datetime.fromisoformat(ends).timestamp()
            return 200, {"name": "operation", "status": "RUNNING"}
        if request.method == "DELETE":
            ledger.delete(path)
            return 200, {"name": "operation", "status": "RUNNING"}
        if not (listing := re.fullmatch(r"projects/([^/]+)/(aggregated|global)/(\w+)s", path)):
            if not ledger.exists(path):
                raise Refusal(404, "notFound", path)
            return 200, self._shown(ledger.get(path))
        pattern = re.fullmatch(r"name eq '(.*)'", request.query["filter"])[1]

        def wanted(entry):
            is_here = entry.id.startswith(f"projects/{listing[1]}/") and entry.state != "gone"
            return is_here and re.fullmatch(pattern, entry.inputs["name"])

        entries, token = ledger.page(
            "gcp", listing[3].title(), request.query.get("pageToken"), wanted
        )
        items = list(map(self._shown, entries))
        if listing[2] == "aggregated":
            items = {"zones/empty": {}, "zones/some": {f"{listing[3]}s": items}}
        return 200, {"items": items, "nextPageToken": token or ""}

    def _act(self, ledger, entry, action, request):
        if action == "stop":
            return ledger.stop(entry)
        if action == "setScheduling":
            if entry.state != "stopped":
                raise Refusal(400, "invalid", "The instance has to be stopped")
            entry.inputs["scheduling"] = json.loads(request.body)
            return None
        ends = datetime.fromisoformat(entry.inputs["scheduling"]["terminationTime"]).timestamp()
        if ends < ledger.now():
            raise Refusal(400, "invalid", "The termination time is in the past")
        return ledger.start(entry, ends)

    def metadata(self, ledger, request):
        id, _, path = request.path.removeprefix("/gce/").partition("/computeMetadata/v1/")
        entry = ledger.get(id)
        known = {"project/project-id": id.split("/")[1], "instance/name": entry.inputs.get("name")}
        known["instance/zone"] = f"projects/1/zones/{entry.zone}"
        of_job = entry.inputs.get("jobSpec", {}).get("serviceAccount")
        if email := entry.inputs.get("serviceAccount", {}).get("email", of_job):
            token = {"access_token": f"granted/{email}"}
            known["instance/service-accounts/default/token"] = token
        is_known = path in known and request.headers["metadata-flavor"] == "Google"
        return (200, known[path]) if is_known else (404, "")

    def _admit_machine(self, ledger, request, path):
        if email := (request.headers["authorization"] or "").partition("granted/")[2]:
            policy = ledger.get(path).outputs.get("policy", {"bindings": []})
            if not any(f"serviceAccount:{email}" in each["members"] for each in policy["bindings"]):
                raise Refusal(403, "forbidden")

    def error_body(self, refusal):
        errors = [{"reason": refusal.code, "message": refusal.message}]
        return {"error": {"code": refusal.status, "message": refusal.message, "errors": errors}}

    def expired_body(self, request):
        if request.host.startswith("oauth2"):
            return {"error": self.EXPIRED.code, "error_description": self.EXPIRED.message}
        return self.error_body(self.EXPIRED)

    def _shown(self, entry):
        shown = {
            key: entry.inputs[key]
            for key in (
                "name",
                "description",
                "labels",
                "deploymentType",
                "scheduling",
                "sourceRanges",
            )
            if key in entry.inputs
        }
        shown |= {"selfLink": entry.id, "network": entry.inputs.get("network")}
        shown |= {"zone": f"{_LINK}zones/{entry.zone}", "region": f"{_LINK}regions/{entry.region}"}
        if entry.kind == "Subnetwork":
            shown["ipCidrRange"] = "198.18.0.0/15"
        if entry.host:
            private, public = entry.addresses
            interface = {"networkIP": private, "accessConfigs": [{"natIP": public}] * bool(public)}
            shown |= {"status": _STATUS[entry.state], "networkInterfaces": [interface]}
        return shown

    def _consume_reservation(self, ledger, entry):
        if "specificReservation" in (affinity := entry.inputs.get("reservationAffinity", {})):
            (name,) = affinity["specificReservation"]["values"]
            reservation = ledger.get(f"{entry.id.partition('/instances/')[0]}/reservations/{name}")
            reserved = reservation and reservation.inputs["specificReservation"]
            machine = reserved and reserved["instanceProperties"]["machineType"]
            if machine != entry.inputs["machineType"]:
                raise Refusal(400, "invalid", f"No reservation {name} matches")
            is_bound = entry.inputs["scheduling"]["provisioningModel"] == "RESERVATION_BOUND"
            if is_bound != ("deploymentType" in reservation.inputs):
                raise Refusal(400, "invalid", "The provisioning model does not fit the reservation")
            entry.holds.add(reservation.id)


def _check_model(inputs):
    machine, scheduling = inputs["machineType"], inputs["scheduling"]
    model = scheduling["provisioningModel"]
    problems = {
        "It is not sold on demand": model == "STANDARD" and machine.startswith(("a4", "a3-ultra")),
        "It needs gVNIC": machine.startswith(("a3", "a4"))
        and inputs["networkInterfaces"][0].get("nicType") != "GVNIC",
        "Flex-start takes a maxRunDuration and no restart": model == "FLEX_START"
        and ("maxRunDuration" not in scheduling or scheduling["automaticRestart"]),
    }
    for problem in filter(problems.get, problems):
        raise Refusal(400, "invalid", problem)
