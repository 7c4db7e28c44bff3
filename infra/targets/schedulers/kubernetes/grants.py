"""Gives pods access to a bucket. They have no relay through the controller to fall back on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from gpuflow.core.errors import GpuflowError, TryAgain
from gpuflow.core.store import Store
from gpuflow.training.formats.grant import Grant, Scope


def grant_for(store: Store, settings: Mapping[str, Any], scope: Scope, until: float) -> Grant:
    if settings["store_secret"]:
        from gpuflow.core.store.s3 import address_of

        url, region = address_of(store.location)
        # The pods add the keys.
        return Grant("s3", math.inf, {"": url}, {"region": region})
    try:
        return store.grant(scope, until)
    except TryAgain:
        raise
    except GpuflowError as error:
        remedy = " Or name a Secret that has keys for the bucket in target.store_secret."
        raise GpuflowError(
            f"The pods cannot be given access to the store: {error}"
            + remedy * store.location.startswith("s3")
        ) from None
