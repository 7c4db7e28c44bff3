"""Checks a project's quotas of GPUs for custom training."""

from __future__ import annotations

import math
from collections import Counter

from gpuflow.core.job.managed import VertexTarget
from gpuflow.core.store.gcs import google_call
from gpuflow.infra.targets.billing.catalog import short_name
from gpuflow.infra.targets.billing.google import quota_page
from gpuflow.infra.targets.billing.vendor import Quota
from gpuflow.infra.targets.schedulers.vertex.request import accelerator

_SERVICE = "aiplatform.googleapis.com"
# Quotas name these without their memory.
_QUOTA_NAMES = {"h100-80gb": "h100", "h100-mega-80gb": "h100-mega", "h200-141gb": "h200"}


def training_quotas(target: VertexTarget, region: str) -> list[Quota]:
    needed, kind = Counter[str](), ("preemptible_" if target.spot or target.flex_start else "")
    for group in target.node_groups():
        if (gpus := accelerator(group)) and not group.reservation:
            model = _QUOTA_NAMES.get(short_name(gpus[0]), short_name(gpus[0])).replace("-", "_")
            needed[f"custom_model_training_{kind}nvidia_{model}_gpus"] += group.nodes * gpus[1]
    page = quota_page(target.project)
    return [
        Quota(f"{metric} in {region}", count, _limit(target.project, metric, region), page)
        for metric, count in needed.items()
    ]


def _limit(project: str, metric: str, region: str) -> float | None:
    service = f"https://serviceusage.googleapis.com/v1beta1/projects/{project}/services/{_SERVICE}"
    about = google_call("GET", f"{service}/consumerQuotaMetrics/{_SERVICE}%2F{metric}")
    # The bucket with no region holds for all others. A limit of 0 is left out, and -1 is none.
    limits = {
        bucket.get("dimensions", {}).get("region"): int(bucket.get("effectiveLimit", 0))
        for each in about.get("consumerQuotaLimits", ())
        for bucket in each.get("quotaBuckets", ())
    }
    limit = limits.get(region, limits.get(None))
    return math.inf if limit == -1 else limit
