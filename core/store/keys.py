"""Every key in a store. They are part of its format, so none may change."""

from __future__ import annotations

import re

from gpuflow.training.formats.files import digest_of
from gpuflow.training.formats.model import DESCRIPTION

STORE_ID = "store.json"
CLUSTERS, MODELS, PLACES, RUNS = "clusters", "models", "places", "runs"
PRETRAINED, SHARDS, TOOLS = "pretrained", "shards", "tools"
WARM_PREFIX = "cluster-"

# In a run's folder.
RECORD, LEASE, LOG, REPORT = "record.json", "lease", "log", "report.html"
CODE, DATASET, REQUIREMENTS = "code.zip", "data.json", "requirements.zip"
ATTEMPTS, CHECKPOINTS, MODEL, PULUMI_STATE = "jobs", "checkpoints", "model", "pulumi.json"
# For the gate: the held-out samples' answers, a table's profile, and the champion's scores from
# evaluate.script.
ANSWERS, PROFILE, CHAMPION_METRICS = "answers.json", "columns.json", "champion.json"
# Only in a platform's copy of the run's folder.
CHAMPION = "champion"


def of_run(run_id: str, *names: str) -> str:
    return "/".join([RUNS, run_id, *names])


def record(run_id: str) -> str:
    return of_run(run_id, RECORD)


def is_warm_cluster(name: str) -> bool:
    """Whether that is the id of a cluster that runs take in turn. A run's id has a date in it."""
    return re.fullmatch(f"{WARM_PREFIX}[0-9a-f]+", name) is not None


def of_owner(owner: str, name: str) -> str:
    """For what either a run or a warm cluster has."""
    return f"{CLUSTERS if is_warm_cluster(owner) else RUNS}/{owner}/{name}"


def lease(owner: str) -> str:
    return of_owner(owner, LEASE)


def attempt(run_id: str, number: int) -> str:
    return of_run(run_id, ATTEMPTS, str(number))


def model_description(run_id: str) -> str:
    """It is written last, and so marks the model as complete."""
    return of_run(run_id, MODEL, DESCRIPTION)


def recipe_name(location: str) -> str:
    """In a run's folder."""
    return f"recipes/{digest_of(location)}"


def cluster(cluster_id: str) -> str:
    return f"{CLUSTERS}/{cluster_id}.json"


def place(name: str) -> str:
    return f"{PLACES}/{name}"


def run_without_model(name: str, fingerprint: str) -> str:
    """Holds the id of such a run, which has no version to be found by."""
    return of_model(name, "empty", fingerprint)


def of_model(job_name: str, *names: str) -> str:
    return "/".join([MODELS, job_name, *names])


def shard(name: str) -> str:
    """Shards are named by their checksums, and shared by all runs."""
    return f"{SHARDS}/{name}"


def shard_index(name: str) -> str:
    """Says which source files are in which shards."""
    return f"cuts/{name}"


def pretrained(name: str) -> str:
    return f"{PRETRAINED}/{name}"


def code_bundle(sha256: str) -> str:
    return f"shipments/{sha256}"


def of_workspace(name: str, file: str) -> str:
    return f"workspaces/{name}/{file}"


def sweep_record(sweep_id: str) -> str:
    return f"sweeps/{sweep_id}/{RECORD}"


def sweep_report(sweep_id: str) -> str:
    return f"sweeps/{sweep_id}/{REPORT}"


def probe(name: str) -> str:
    return f"probes/{name}"


def tool(name: str) -> str:
    return f"{TOOLS}/{name}"
