"""EC2: what its provider creates, and its query API."""

import base64
import functools
import gzip
import json
import re
import uuid
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

import botocore.session

from support.cloud.ledger import Entry, Refusal
from support.cloud.objects import error_xml
from support.hosts import L4

_MODEL = botocore.session.get_session().get_service_model("ec2")
_DEEP_LEARNING_AMI = "ami-d1"
_PREFIXES = {"Instance": "i", "Subnet": "subnet", "CapacityReservation": "cr"}
_ID_KEYS = {"SecurityGroup": "GroupId", "Eip": "AllocationId"}
_STATES = {"going": "shutting-down", "gone": "terminated"}


class Aws:
    DOMAIN = "amazonaws.com"
    TARGET = {"zones": ["us-east-1a", "us-west-2b"]}  # noqa: RUF012
    MACHINE, CPU_MACHINE = "g6.xlarge", "c6i.large"
    NO_CAPACITY = Refusal(500, "InsufficientInstanceCapacity", "We do not have enough of it")
    DENIED = Refusal(403, "UnauthorizedOperation", "You are not authorized to do this")
    OVER_QUOTA = Refusal(400, "VcpuLimitExceeded", "Your current vCPU limit is 0")
    EXPIRED = Refusal(403, "ExpiredToken", "The security token included in the request is expired")
    account = "123456789012"

    def credentials(self, folder, key_pem):
        return {"AWS_MAX_ATTEMPTS": "1"}

    def existing_subnet(self, ledger):
        region = {"region": "us-east-1"}
        ledger.add(vpc := self.entry_for(ledger, "Vpc", {}, region))
        inputs = {"vpcId": vpc.id, "availabilityZone": "us-east-1a"}
        ledger.add(subnet := self.entry_for(ledger, "Subnet", inputs, region))
        # It has been there for long, so listings have it.
        vpc.since = subnet.since = 0
        return subnet.id

    def ssh_sources(self, ledger):
        (group,) = [each for each in ledger.left if each.kind == "SecurityGroup"]
        return group.inputs["ingress"][0]["cidrBlocks"]

    def entry_for(self, ledger, kind, inputs, settings):
        id = f"{_PREFIXES.get(kind, kind.lower())}-{uuid.uuid4().hex[:17]}"
        id = inputs["name"] if kind == "PlacementGroup" else id
        zone, tags = inputs.get("availabilityZone", ""), inputs.get("tags", {})
        entry = Entry("aws", kind, id, inputs, settings["region"], zone, tags)
        entry.outputs = {"arn": f"arn:aws:ec2:::{id}", "primaryNetworkInterfaceId": f"eni-{id}"}
        if kind == "RouteTableAssociation":
            entry.owner = inputs["subnetId"]
        if kind == "Instance":
            launch = entry.inputs = ledger.get(inputs["launchTemplate"]["id"]).inputs | inputs
            _check_market(ledger, launch)
            # The provider reads it back from the instance.
            entry.outputs["userData"] = base64.b64decode(launch["userData"]).decode()
            first, *others = launch["networkInterfaces"]
            entry.zone = ledger.get(first["subnetId"]).zone
            script = {"boot-script": base64.b64decode(launch["userData"]).decode()}
            script |= ledger.guest_files(
                AWS_EC2_METADATA_SERVICE_ENDPOINT=f"{ledger.url}/imds/{id}"
            )
            entry.machine = {"gpus": [L4] * (launch["instanceType"][0] in "gp"), "faults": script}
            if launch["imageId"] == _DEEP_LEARNING_AMI:
                entry.machine["driver"], script["enabled-dlami-nvme.service"] = "580.95.05", ""
                if launch["blockDeviceMappings"][0]["ebs"]["volumeSize"] < 75:
                    raise Refusal(400, "InvalidBlockDeviceMapping", "Smaller than the snapshot")
            about = instance_type(launch["instanceType"])["NetworkInfo"]
            efa = [each for each in (first, *others) if "efa" in each.get("interfaceType", "")]
            if len(efa) > about.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0):
                raise Refusal(400, "AttachmentLimitExceeded", "EFA interface count exceeds allowed")
            entry.is_public = bool(others) or first["associatePublicIpAddress"] == "true"
            terminates = launch.get("instanceInitiatedShutdownBehavior") == "terminate"
            entry.ends_on_poweroff = terminates or "instanceMarketOptions" in launch
        return entry

    def held_by(self, entry, named):
        loose = ("LaunchTemplate", "CapacityReservation", "InternetGateway")
        held = {each.id for each in named if each.kind not in loose}
        return set() if entry.kind == "LaunchTemplate" else held

    def after_create(self, ledger, entry):
        pass

    def answer(self, ledger, request):
        service, region = request.host.split(".")[:2]
        if service == "ssm":
            image = _DEEP_LEARNING_AMI if b"/deeplearning/" in request.body else "ami-0123"
            return 200, {"Parameter": {"Value": image, **json.loads(request.body)}}
        if service == "servicequotas":
            is_for_gpus = json.loads(request.body)["QuotaCode"] not in ("L-1216C47A", "L-34B43A08")
            return 200, {"Quota": {"Value": ledger.quota if is_for_gpus else 32}}
        given = dict(parse_qsl(request.body.decode())) | request.query
        if given.get("Action") == "GetFederationToken":
            try:
                return 200, ledger.sts.issue(given)
            except Refusal as refusal:
                return refusal.status, f"<ErrorResponse>{error_xml(refusal)}</ErrorResponse>"
        if service == "sts":
            who = "iam:::user/test" if ledger.sts.is_iam_user else "sts:::assumed-role/sso/test"
            account = f"<Account>{self.account}</Account><Arn>arn:aws:{who}</Arn>"
            result = f"<GetCallerIdentityResult>{account}</GetCallerIdentityResult>"
            return 200, f"<GetCallerIdentityResponse>{result}</GetCallerIdentityResponse>"
        action = given.pop("Action")
        if given.get("DryRun"):
            is_denied = action == "RunInstances" and not ledger.may_create
            raise self.DENIED if is_denied else Refusal(412, "DryRunOperation")
        if not ledger.sts.is_users(request):
            arn = f"arn:aws:ec2:::{given['CapacityReservationId']}"
            ledger.sts.admit(request, f"ec2:{action}", arn, ledger.now())
        result = self._act(ledger, region, action, given)
        shape = _MODEL.operation_model(action).output_shape
        return 200, f"<Response>{_xml(shape, result) if shape else ''}</Response>"

    def error_body(self, refusal):
        error = f"<Code>{refusal.code}</Code><Message>{escape(refusal.message)}</Message>"
        return f"<Response><Errors><Error>{error}</Error></Errors></Response>"

    def expired_body(self, request):
        if request.host.startswith("sts"):
            return f"<ErrorResponse>{error_xml(self.EXPIRED)}</ErrorResponse>"
        return self.error_body(self.EXPIRED)

    def _act(self, ledger, region, action, given):
        if action == "DescribeInstanceTypes":
            return {"InstanceTypes": [instance_type(given["InstanceType.1"])]}
        if action == "DescribeInstanceTypeOfferings":
            is_offered = given["Filter.1.Value.1"].startswith(("g6.", "c6i.")) and "us-" in region
            zones = [f"{region}{each}" for each in ("d", "b", "-bos-1a")] * is_offered
            return {"InstanceTypeOfferings": [{"Location": zone} for zone in zones]}
        if action.endswith("SecurityGroupIngress"):
            ranges = ledger.get(given["GroupId"]).inputs["ingress"][0]["cidrBlocks"]
            assert given["IpPermissions.1.ToPort"] == "22"
            change = ranges.append if action.startswith("Authorize") else ranges.remove
            change(given["IpPermissions.1.IpRanges.1.CidrIp"])
            return {}
        if action == "DescribeImages":
            return {"Images": [{"ImageId": given["ImageId.1"], "RootDeviceName": "/dev/sda1"}]}
        if action.startswith("Describe"):
            return self._describe(ledger, region, action.removeprefix("Describe"), given)
        del given["Version"]
        if action == "DetachInternetGateway":
            ledger.get(given["InternetGatewayId"]).holds.clear()
            return {}
        if action == "ModifyInstanceAttribute":
            return self._modify(ledger.get(given["InstanceId"]), given)
        (id,) = given.values()
        if action == "StopInstances" and _is_spot(ledger.get(id)):
            raise Refusal(400, "UnsupportedOperation", "A one-time spot instance cannot be stopped")
        if action in ("StartInstances", "StopInstances"):
            (ledger.start if action == "StartInstances" else ledger.stop)(ledger.get(id))
            return {}
        if action == "DeleteInternetGateway" and ledger.get(id).holds:
            raise Refusal(400, "DependencyViolation", "It is attached")
        ledger.delete(id)
        return {}

    def _modify(self, entry, given):
        if behaviour := given.get("InstanceInitiatedShutdownBehavior.Value"):
            if _is_spot(entry):
                raise Refusal(400, "UnsupportedOperation", "It is not supported for spot instances")
            entry.ends_on_poweroff = behaviour == "terminate"
        else:
            assert given["BlockDeviceMapping.1.DeviceName"] == "/dev/sda1"
            stays = given["BlockDeviceMapping.1.Ebs.DeleteOnTermination"] == "false"
            entry.leaves_disk = "Volume" if stays else None
        return {}

    def _describe(self, ledger, region, plural, given):
        kind = "Eip" if plural == "Addresses" else plural[:-1]
        name = given.get("Filter.1.Name", "id")
        values = [v for key, v in given.items() if re.match(rf"Filter\.1\.Value|{kind}Id\.", key)]
        if name == "id" and not all(map(ledger.get, values)):
            raise Refusal(400, f"Invalid{kind}Id.NotFound", f"{values[0]} was not found")

        def wanted(entry):
            value = entry.tags.get(name[4:]) if name.startswith("tag:") else entry.id
            is_listed = entry.state != "gone" or kind in ("Instance", "CapacityReservation")
            return entry.region == region and is_listed and value in values

        entries, token = ledger.page("aws", kind, given.get("NextToken"), wanted)
        while token and kind in ("Eip", "PlacementGroup"):
            more, token = ledger.page("aws", kind, token, wanted)
            entries += more
        items = list(map(self._shown, entries))
        listed = {"Reservations": [{"Instances": items}]} if kind == "Instance" else {plural: items}
        return listed | {"NextToken": token}

    def _shown(self, entry):
        shown = {
            "GroupName": entry.id,
            _ID_KEYS.get(entry.kind, f"{entry.kind}Id"): entry.id,
            "Tags": [{"Key": key, "Value": value} for key, value in entry.tags.items()],
            "State": "cancelled" if entry.state == "gone" else "available",
            "AvailabilityZone": entry.zone,
            "CapacityReservationArn": entry.outputs.get("arn"),
            "CidrBlock": "198.18.0.0/15",
            "Attachments": [{"VpcId": id} for id in entry.holds],
        }
        if entry.kind == "CapacityReservation":
            shown["ReservationType"] = entry.inputs.get("type", "default")
        if entry.kind == "SecurityGroup":
            shown["IpPermissions"] = [
                {
                    "ToPort": int(rule["toPort"]),
                    "IpRanges": [{"CidrIp": each} for each in rule.get("cidrBlocks", ())],
                }
                for rule in entry.inputs["ingress"]
            ]
        if entry.kind == "Subnet":
            shown["VpcId"] = entry.inputs["vpcId"]
        if entry.host:
            shown["PrivateIpAddress"], shown["PublicIpAddress"] = entry.addresses
        if entry.kind == "Instance":
            shown["State"] = {"Name": _STATES.get(entry.state, entry.state)}
            shown["RootDeviceName"] = "/dev/sda1"
            shown["InstanceLifecycle"] = "spot" if _is_spot(entry) else None
        return shown


@functools.cache
def instance_type(name):
    """From moto's copy of what EC2 answers."""
    known = Path(find_spec("moto").origin).parent / "ec2/resources/instance_types.json"
    packed = known.with_suffix(".json.gz")
    types = json.loads(
        gzip.decompress(packed.read_bytes()) if packed.exists() else known.read_bytes()
    )
    if name not in types:
        raise Refusal(400, "InvalidInstanceType", name)
    return {key: types[name][key] for key in ("VCpuInfo", "NetworkInfo")}


def _is_spot(entry):
    return entry.inputs.get("instanceMarketOptions", {}).get("marketType") == "spot"


def _check_market(ledger, launch):
    wanted = launch.get("capacityReservationSpecification", {}).get("capacityReservationTarget")
    is_block = bool(wanted) and "type" in ledger.get(wanted["capacityReservationId"]).inputs
    if is_block != (launch.get("instanceMarketOptions", {}).get("marketType") == "capacity-block"):
        problem = "The market type (purchasing) option is not valid"
        raise Refusal(400, "InvalidParameterValue", problem)


def _xml(shape, value):
    """By botocore's model of the API. What the shape does not have is left out."""
    if shape.type_name == "list":
        return "".join(f"<item>{_xml(shape.member, each)}</item>" for each in value)
    if shape.type_name != "structure":
        return escape(str(value))
    members = ((m, value.get(name)) for name, m in shape.members.items())
    tagged = ((m.serialization["name"], _xml(m, each)) for m, each in members if each is not None)
    return "".join(f"<{tag}>{text}</{tag}>" for tag, text in tagged)
