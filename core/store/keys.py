"""Names every key in a store. The keys are part of its format, so none may change."""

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
INPUTS = "inputs"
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
    """Return whether this id is a warm cluster's. A run's id differs by having a date in it."""
    return re.fullmatch(f"{WARM_PREFIX}[0-9a-f]+", name) is not None


def of_owner(owner: str, name: str) -> str:
    """Return the key of a file that belongs to a run or to a warm cluster."""
    return f"{CLUSTERS if is_warm_cluster(owner) else RUNS}/{owner}/{name}"


def lease(owner: str) -> str:
    return of_owner(owner, LEASE)


def attempt(run_id: str, number: int) -> str:
    return of_run(run_id, ATTEMPTS, str(number))


def model_description(run_id: str) -> str:
    """Return the key of the description. It is written last, and marks the model as complete."""
    return of_run(run_id, MODEL, DESCRIPTION)


def recipe_name(location: str) -> str:
    """Return a recipe's key, relative to a run's folder."""
    return f"recipes/{digest_of(location)}"


def pins(environment: str) -> str:
    """Return the key of an environment's package versions, relative to a run's folder."""
    return f"pins/{environment}.txt"


def cluster(cluster_id: str) -> str:
    return f"{CLUSTERS}/{cluster_id}.json"


def place(name: str) -> str:
    return f"{PLACES}/{name}"


def run_without_model(name: str, fingerprint: str) -> str:
    """Return the key that names a run with this fingerprint which has made no version."""
    return of_model(name, "empty", fingerprint)


def of_model(job_name: str, *names: str) -> str:
    return "/".join([MODELS, job_name, *names])


def shard(name: str) -> str:
    """Return a shard's key. Shards are named by their checksums, and shared by all runs."""
    return f"{SHARDS}/{name}"


def shard_index(name: str) -> str:
    """Return the key of an index that says which source files are in which shards."""
    return f"cuts/{name}"


def pretrained(name: str) -> str:
    return f"{PRETRAINED}/{name}"


def without_weights(model: str) -> str:
    """Return the key of a stored hf: model's configuration and tokenizer, given its own key."""
    return f"{model}.small"


def compiled(run_id: str, machine: list[str | None]) -> str:
    """Return the key of what the run's job has compiled on rented machines of one description."""
    job = run_id.rsplit("-", 3)[0]
    return f"compiled/{job}/{digest_of(machine)}.tar.gz"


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
