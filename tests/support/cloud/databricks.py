"""A Databricks workspace: its REST API, and the cluster that its Pulumi provider creates.

A task on a cluster with workers gets a real Spark, with an executor for each of them.
"""

import base64
import json
import sys
import uuid
from importlib.util import find_spec
from pathlib import Path

from support.cloud.jobs import Job
from support.cloud.ledger import Entry, Refusal

HOST = "https://test.cloud.databricks.com"
_LIFE = {"waiting": "PENDING", "running": "RUNNING", "cancelling": "TERMINATING"}
_RESULTS = {"succeeded": "SUCCESS", "failed": "FAILED", "cancelled": "CANCELED"}
_ABSENT = Refusal(404, "NOT_FOUND", "It does not exist")
# Spark's workers write beside its jars, which the hosts may only read.
_WITH_SPARK = """
mkdir /tmp/spark && ln -s "$1"/* /tmp/spark && shift
SPARK_HOME=/tmp/spark SPARK_LOCAL_IP=127.0.0.1 PYSPARK_PYTHON=$1 exec "$@"
"""


class Databricks:
    DOMAIN = "databricks.com"
    NO_CAPACITY = "Cluster was terminated. Reason: AWS_INSUFFICIENT_INSTANCE_CAPACITY_FAILURE"
    # As with ~/.databrickscfg, which the provider reads only if it is given no host or a profile.
    needs_profile = False

    def target(self, nodes=1, **fields):
        usual = {"cloud": "aws", "volume": "/Volumes/main/ml/work", "machine": "m5.large"}
        size = {"nodes": nodes, "single_node": nodes == 1}
        return {"kind": "databricks", "price": 1, **usual, **size, **fields}

    def entry_for(self, ledger, kind, inputs, settings):
        assert settings["host"] == HOST
        if self.needs_profile and not settings.get("profile"):
            raise Refusal(401, "default auth", "cannot configure default credentials")
        return _entry_of(kind, inputs)

    def held_by(self, entry, named):
        return set()

    def after_create(self, ledger, entry):
        pass

    def error_body(self, refusal):
        return {"error_code": refusal.code, "message": refusal.message}

    def answer(self, ledger, request):
        if request.path.startswith("/.well-known"):
            raise _ABSENT
        if request.headers["authorization"] != "Bearer token":
            raise Refusal(401, "UNAUTHENTICATED", "Invalid access token")
        path = request.path.split("/", 3)[3]
        if path.startswith("fs/"):
            ledger.happen("browsing", path)
            if request.method == "PUT" and not ledger.may_create:
                raise Refusal(403, "PERMISSION_DENIED", "User does not have WRITE VOLUME")
            return _files(ledger.network.shared, request, *path.split("/", 2)[1:])
        given = request.query | json.loads(request.body or "{}")
        if path.startswith("clusters/"):
            return 200, self._clusters(ledger, path.partition("/")[2], given)
        if path.startswith("jobs/"):
            return 200, self._runs(ledger, path.rpartition("/")[2], given)
        if path.startswith("secrets/"):
            return 200, _secrets(ledger, path.partition("/")[2], given)
        return 200, {"userName": "someone@example.com"}

    def _runs(self, ledger, action, given):
        if action == "submit":
            return {"run_id": int(self._submit(ledger, given).id)}
        if action == "list":

            def wanted(entry):
                return entry.state != "gone" or given.get("active_only") != "true"

            entries, token = ledger.page("databricks", "Job", given.get("page_token"), wanted)
            return {"runs": list(map(self._shown, entries)), "next_page_token": token}
        if action == "get-output":
            return {"error": ledger.get(str(int(given["run_id"]) - 1000)).outputs["job"].reason}
        entry = ledger.get(str(given["run_id"]))
        ledger.happen(*(("deleting", entry) if action == "cancel" else ("asking", "databricks")))
        if action == "cancel":
            entry.outputs["job"].cancel()
        return self._shown(entry)

    def _submit(self, ledger, request):
        ledger.happen("submitting", "workspace")
        token, (task,) = request["idempotency_token"], request["tasks"]
        if same := [e for e in ledger.entries if e.inputs.get("idempotency_token") == token]:
            return same[0]
        if settings := task.get("new_cluster"):
            _require_disk(settings)
        job = Job(ledger, "databricks", str(len(ledger.entries) + 1), request, {})
        if settings:
            inputs = {"customTags": settings["custom_tags"], "numWorkers": settings["num_workers"]}
            ledger.add(cluster := _entry_of("Cluster", inputs))
            cluster.outputs["of"] = job
        elif not ledger.exists(task["existing_cluster_id"]):
            raise Refusal(400, "INVALID_PARAMETER_VALUE", "There is no such cluster")
        else:
            cluster = ledger.get(task["existing_cluster_id"])
        job.entry.outputs["cluster"] = cluster.id
        if any(each.kind == "SecretScope" for each in ledger.left):
            # Off the platform, `dbutils` is the SDK's own, and calls the REST API.
            job.sign_in = {"DATABRICKS_HOST": HOST, "DATABRICKS_TOKEN": "token"}
            job.sign_in["REQUESTS_CA_BUNDLE"] = "/standin/authority.pem"
        job.run(1, lambda _: [_command(task, int(cluster.inputs["numWorkers"]))])
        ledger.happen("created", job.entry)
        return job.entry

    def _shown(self, entry):
        job = entry.outputs["job"]
        life, result = job.state or (_LIFE.get(job.phase, "TERMINATED"), _RESULTS.get(job.phase))
        state = {"life_cycle_state": life, "result_state": result}
        cluster = {"cluster_id": entry.outputs.get("cluster")}
        task = {"task_key": "train", "run_id": int(entry.id) + 1000, "cluster_instance": cluster}
        return {
            "run_id": int(entry.id),
            "run_name": entry.inputs["run_name"],
            "run_page_url": f"{HOST}/run/{entry.id}",
            "state": state,
            "tasks": [task | {"state": state}],
        }

    def _clusters(self, ledger, action, given):
        def shown(entry):
            job = entry.outputs.get("of")
            if job and job.entry.state == "gone":
                # It outlasts its run until it has been seen to.
                entry.state = "gone" if entry.state == "going" else entry.state
                entry.state = "going" if entry.state == "running" else entry.state
            return {
                "cluster_id": entry.id,
                "cluster_source": "JOB" if job else "API",
                "custom_tags": entry.tags,
                "num_workers": int(entry.inputs["numWorkers"]),
                "state": {"running": "RUNNING", "going": "TERMINATING"}.get(
                    entry.state, "TERMINATED"
                ),
            }

        if action == "list":

            def wanted(entry):
                return entry.state != "gone" or "of" in entry.outputs

            entries, token = ledger.page("databricks", "Cluster", given.get("page_token"), wanted)
            return {"clusters": list(map(shown, entries)), "next_page_token": token}
        if (entry := ledger.get(given["cluster_id"])) is None:
            raise _ABSENT
        if action == "permanent-delete":
            if "of" in entry.outputs:
                raise Refusal(400, "INVALID_PARAMETER_VALUE", "It is a job's cluster")
            ledger.delete(entry.id)
        return shown(entry)


def _entry_of(kind, inputs):
    tags = inputs.get("customTags", {})
    return Entry("databricks", kind, uuid.uuid4().hex[:8], inputs, tags=tags)


def _secrets(ledger, action, given):
    scope = given["scope"]
    if action == "scopes/create":
        ledger.add(Entry("databricks", "SecretScope", scope, {}))
    elif not ledger.exists(scope):
        raise _ABSENT
    elif action == "scopes/delete":
        ledger.delete(scope)
    elif action == "put":
        ledger.get(scope).outputs[given["key"]] = given["string_value"]
    else:
        return {
            "value": base64.b64encode(ledger.get(scope).outputs[given["key"]].encode()).decode()
        }
    return {}


def _require_disk(cluster):
    machine, attributes = cluster["node_type_id"], cluster.get("aws_attributes", {})
    if machine.startswith("m5.") and not attributes.get("ebs_volume_count"):
        problem = f"At least one EBS volume must be attached for clusters with node type {machine}."
        raise Refusal(400, "INVALID_PARAMETER_VALUE", problem)


def _command(task, workers):
    if "spark_python_task" not in task:
        # A stand-in for the user's notebook or JAR.
        notebook, jar = task.get("notebook_task"), task.get("spark_jar_task")
        folder = (
            notebook["base_parameters"]["GPUFLOW_OUTPUT_DIR"] if notebook else jar["parameters"][-1]
        )
        line = 'mkdir -p "$0" && echo \'{"score": 1}\' >"$0/metrics.json"'
        return {}, ["sh", "-c", line, folder]
    python = task["spark_python_task"]
    argv = [sys.executable, python["python_file"], *python["parameters"]]
    if not workers:
        return {}, argv
    settings = "--conf spark.ui.enabled=false --driver-java-options -XX:TieredStopAtLevel=1"
    settings += " --conf spark.executor.extraJavaOptions=-XX:TieredStopAtLevel=1"
    spark = {
        "PYSPARK_SUBMIT_ARGS": f"--master local-cluster[{workers},1,1024] {settings} pyspark-shell"
    }
    return spark, [
        "sh",
        "-c",
        _WITH_SPARK,
        "sh",
        str(Path(find_spec("pyspark").origin).parent),
        *argv,
    ]


def _files(root, request, kind, name=""):
    path, method = root / name, request.method
    if kind == "endpoints":
        return 200, {}
    if kind == "files" and method == "PUT":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(request.body)
        return 204, ""
    try:
        if kind == "files" and method == "DELETE":
            path.unlink()
        elif kind == "files":
            return 200, path.read_bytes(), {"last-modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        elif method == "DELETE":
            path.rmdir()
        elif kind == "directories":
            return 200, {
                "contents": [_entry(root, each) for each in path.iterdir() if each.exists()]
            }
        else:
            raise _ABSENT
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise _ABSENT from None
    return 204, ""


def _entry(root, path):
    status = path.stat()
    described = {"is_directory": path.is_dir(), "file_size": status.st_size}
    return {
        "path": f"/{path.relative_to(root)}",
        "last_modified": status.st_mtime_ns // 10**6,
        **described,
    }
