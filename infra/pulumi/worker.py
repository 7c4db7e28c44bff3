"""Runs one Pulumi operation, in a process of its own, which a deadline can end.

The request arrives on standard input. When that closes, the controller is gone, and so must
Pulumi be: left alone, it could go on creating machines after a reaper had found none.
"""

from __future__ import annotations

import inspect
import os
import pickle
import sys
import threading
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import pulumi
from pulumi import automation

from gpuflow.infra.pulumi.resources import Ref, Resource, filled_in
from gpuflow.infra.pulumi.stack import PROJECT, Request
from gpuflow.infra.remote.node import MARKER
from gpuflow.infra.remote.processes import end_marked


def main() -> None:
    request: Request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_controller, daemon=True).start()
    try:
        _carry_out(request)
    except automation.CommandError as error:
        sys.exit(str(error))


def declare(resources: list[Resource]) -> None:
    made: dict[str, Any] = {}

    def output_of(ref: Ref) -> Any:
        output = attrgetter(ref.attribute)(made[ref.resource])
        return pulumi.Output.concat(ref.prefix, output) if ref.prefix else output

    for resource in resources:
        make, inputs = (
            class_of(resource.type),
            filled_in(resource.inputs, output_of, pulumi.Output.secret),
        )
        if resource.type.startswith("pulumi:"):
            made[resource.name] = make(resource.name, **inputs)
            continue
        provider = made[resource.provider or resources[0].name]
        if resource.is_function:
            made[resource.name] = make(opts=pulumi.InvokeOptions(provider=provider), **inputs)
            continue
        options = pulumi.ResourceOptions(
            provider=provider,
            depends_on=[made[name] for name in resource.after],
            ignore_changes=None if resource.follows_changes else _input_names(resource.type),
            additional_secret_outputs=list(resource.secret_outputs),
            retain_on_delete=resource.is_kept or None,
        )
        made[resource.name] = make(resource.name, opts=options, **inputs)


def class_of(token: str) -> Any:
    package, module, name = token.split(":")
    if package == "pulumi":
        return import_module(f"pulumi_{name}").Provider
    inner = module.partition("/")[0].lower()
    return getattr(import_module(f"pulumi_{package}.{inner}".removesuffix(".index")), name)


def _input_names(token: str) -> list[str]:
    """List all of a resource's inputs, as a provider may see changes in those left unset too."""
    return list(inspect.signature(class_of(f"{token}Args")).parameters)


def _carry_out(request: Request) -> None:
    command = automation.PulumiCommand(root=request.cli_root)
    options = automation.LocalWorkspaceOptions(pulumi_command=command)
    if (resources := request.resources) is None:
        # With a program attached, a destroy needs CLI 3.181.
        stack = automation.select_stack(request.stack, work_dir=".", opts=options)
        stack.destroy(refresh=True, color="never", show_secrets=False)
        return
    options.work_dir = "."
    choose = automation.select_stack if request.exists else automation.create_stack
    stack = choose(request.stack, PROJECT, lambda: declare(resources), opts=options)
    # The refresh notices machines that have gone, which are then created again.
    stack.up(refresh=request.exists, color="never", show_secrets=False)


def _end_with_controller() -> None:
    while os.read(0, 1):
        pass
    end_marked(Path(os.environ[MARKER]), grace_seconds=0)
    os._exit(1)


if __name__ == "__main__":
    main()
