"""Vertex AI's REST API for custom jobs."""

import json
import re
import sys
from pathlib import Path

from support.cloud.gcp import Gcp
from support.cloud.jobs import Job
from support.cloud.ledger import Refusal

_STATES = {"waiting": "PENDING"}


class Vertex:
    DOMAIN = "aiplatform.googleapis.com"
    NO_CAPACITY = "Resources are insufficient in region: us-east1. Please try a different region."
    error_body = Gcp.error_body

    def target(self, nodes=1, **fields):
        groups = [{"name": "worker", "nodes": nodes - 1}] if nodes > 1 else []
        usual = {"project": "test-project", "regions": ["us-east1", "us-west1"], "groups": groups}
        return {"kind": "vertex", "machine": "n1-standard-4", **usual, **fields}

    def held_by(self, entry, named):
        return set()

    def after_create(self, ledger, entry):
        pass

    def answer(self, ledger, request):
        path = request.path.removeprefix("/v1/")
        region = re.search(r"locations/([^/]+)", path)[1]
        assert request.host == f"{region}-{self.DOMAIN}"
        if path.endswith("customJobs") and request.method == "POST":
            return 200, self._submit(ledger, path, region, json.loads(request.body))
        if path.endswith("customJobs"):
            tags = dict(re.findall(r'labels\.([\w-]+)="([^"]*)"', request.query["filter"]))

            def wanted(entry):
                return entry.region == region and tags.items() <= entry.tags.items()

            entries, token = ledger.page("vertex", "Job", request.query.get("pageToken"), wanted)
            return 200, {
                "customJobs": list(map(self._shown, entries)),
                "nextPageToken": token or "",
            }
        if (entry := ledger.get(path.removesuffix(":cancel"))) is None:
            raise Refusal(404, "NOT_FOUND", path)
        if path.endswith(":cancel"):
            ledger.happen("deleting", entry)
            entry.outputs["job"].cancel()
            return 200, {}
        ledger.happen("asking", "vertex")
        return 200, self._shown(entry)

    def _submit(self, ledger, path, region, request):
        ledger.happen("submitting", region)
        pools = request["jobSpec"]["workerPoolSpecs"]
        if int(pools[0]["replicaCount"]) != 1:
            raise Refusal(400, "INVALID_ARGUMENT", "The first pool has one replica")
        job = Job(
            ledger, "vertex", f"{path}/{len(ledger.entries)}", request, request["labels"], region
        )
        job.retries = 3 * request["jobSpec"]["scheduling"].get("restartJobOnWorkerRestart", False)
        if request["jobSpec"].get("serviceAccount"):
            job.sign_in = {"GCE_METADATA_HOST": f"{ledger.url[7:]}/gce/{job.entry.id}"}
        seats = [(p, i) for p, pool in enumerate(pools) for i in range(int(pool["replicaCount"]))]
        job.run(len(seats), lambda hosts: _commands(pools, dict(zip(seats, hosts, strict=True))))
        ledger.happen("created", job.entry)
        return self._shown(job.entry)

    def _shown(self, entry):
        job = entry.outputs["job"]
        state = job.state or _STATES.get(job.phase, job.phase.upper())
        shown = {"name": entry.id, "labels": entry.tags, "state": f"JOB_STATE_{state}"}
        return shown | {"error": {"message": job.reason}}


def _commands(pools, hosts):
    cluster = {}
    for (pool, _), host in hosts.items():
        cluster.setdefault(f"workerpool{pool}", []).append(f"{host.address}:2222")
    for rank, (pool, index) in enumerate(hosts):
        container = pools[pool]["containerSpec"]
        # Only the default image has torch.
        has_torch = container["imageUri"].startswith("pytorch/")
        task = {"type": f"workerpool{pool}", "index": index}
        variables = {
            "PATH": f"{Path(sys.executable).parent}:" * has_torch + "/usr/bin:/bin",
            "CLUSTER_SPEC": json.dumps({"cluster": cluster, "environment": "cloud", "task": task}),
        }
        if len(hosts) > 1:
            variables |= {"MASTER_ADDR": hosts[0, 0].address, "MASTER_PORT": 2222}
            variables |= {"WORLD_SIZE": len(hosts), "RANK": rank}
        yield variables, [*container["command"], *container["args"]]
