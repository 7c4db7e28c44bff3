"""Manages the IAM role of a run's machines, which has only the policies that the run gives it."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from botocore.exceptions import ClientError

from gpuflow.core.job.clouds import OWN_TAG_PREFIX
from gpuflow.core.store.s3 import policy_of
from gpuflow.infra.targets.billing.vendor import CloudResource

KIND = "role"
# An administrator can allow all that is needed on this path alone.
_PATH = "/gpuflow/"
_FOR_EC2 = {"Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}


def create(iam: Any, tags: Mapping[str, str]) -> str:
    """Create a role, and an instance profile of the same name. Return that name."""
    name = OWN_TAG_PREFIX + secrets.token_hex(8)
    # A listing shows a role's description, and not its tags.
    about = {"Path": _PATH, "Description": json.dumps(dict(tags))}
    iam.create_role(RoleName=name, AssumeRolePolicyDocument=policy_of([_FOR_EC2]), **about)
    iam.create_instance_profile(InstanceProfileName=name, Path=_PATH)
    iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)
    return name


def is_ours(name: str) -> bool:
    return re.fullmatch(f"{OWN_TAG_PREFIX}[0-9a-f]{{16}}", name) is not None


def allow(iam: Any, role: str, title: str, statements: list[dict[str, Any]], until: float) -> None:
    """Give the role these statements until a time, in place of any with the same title."""
    ends = {"aws:CurrentTime": f"{datetime.fromtimestamp(until, UTC):%Y-%m-%dT%H:%M:%SZ}"}
    timed = [
        each | {"Condition": each.get("Condition", {}) | {"DateLessThan": ends}}
        for each in statements
    ]
    iam.put_role_policy(RoleName=role, PolicyName=title, PolicyDocument=policy_of(timed))


def listed(iam: Any) -> Iterator[CloudResource]:
    """Yield our roles, or none if listing is denied. They are free, and their policies expire."""
    try:
        pages = iam.get_paginator("list_roles").paginate(PathPrefix=_PATH)
        roles = [role for page in pages for role in page["Roles"]]
    except ClientError as error:
        if error.response["Error"]["Code"] != "AccessDenied":
            raise
        return
    for role in roles:
        with suppress(ValueError, TypeError, KeyError):
            yield CloudResource(KIND, role["RoleName"], dict(json.loads(role["Description"])))


def delete(iam: Any, name: str) -> None:
    """Delete the role with all its parts, of which a create that has failed leaves only some."""
    absent = iam.exceptions.NoSuchEntityException
    with suppress(absent):
        if iam.list_instance_profiles_for_role(RoleName=name)["InstanceProfiles"]:
            iam.remove_role_from_instance_profile(InstanceProfileName=name, RoleName=name)
    with suppress(absent):
        iam.delete_instance_profile(InstanceProfileName=name)
    with suppress(absent):
        for title in iam.list_role_policies(RoleName=name)["PolicyNames"]:
            iam.delete_role_policy(RoleName=name, PolicyName=title)
        iam.delete_role(RoleName=name)
