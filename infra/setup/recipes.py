"""Runs the user's own set-up scripts on a node."""

from __future__ import annotations

import posixpath

from gpuflow.core.errors import GpuflowError
from gpuflow.core.job.fields import Recipe
from gpuflow.core.progress import Output, announce, note
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.infra.remote.commands import put_stored, run_as_root, unmarked
from gpuflow.infra.remote.node import Node

_SHOWN_LINES = 200
# In a folder of its own, as what it writes as root could not be removed from the run's. Into a
# file, as a service that it starts would hold a pipe open.
_LAUNCH = """
folder=$(mktemp -d) && cd "$folder" || exit
trap 'cat "$folder/.output"; rm -rf "$folder"' EXIT
interpreter=$(sed -n '1s/^#!//p' "$1")
timeout --kill-after=30 "$2" ${interpreter:-bash} "$1" </dev/null >.output 2>&1 &
trap 'kill $!' TERM
wait $!
"""
_TIMED_OUT = 124


def recipes_for(node: Node, when: str) -> list[Recipe]:
    return [recipe for recipe in node.role.recipes if recipe.when == when]


async def run_recipes(run: Run, node: Node, when: str) -> None:
    for recipe in recipes_for(node, when):
        await _run(run, node, recipe)


async def _run(run: Run, node: Node, recipe: Recipe) -> None:
    title = posixpath.basename(recipe.script)
    path = f"{node.folder}/{keys.recipe_name(recipe.script)}"
    await put_stored(node, run.store, run.key(keys.recipe_name(recipe.script)), path)
    note(f"{node.name}: running the recipe {title}")
    argv, timeout = ["sh", "-c", _LAUNCH, "sh", path, str(recipe.timeout)], recipe.timeout + 60
    if recipe.sudo:
        purpose = f"run the recipe {title} (or give that `sudo: false`)"
        result = await run_as_root(node, argv, purpose, timeout=timeout)
    else:
        # A service that a recipe starts is part of the host, and is not ours to end.
        result = await node.run(unmarked(argv), timeout=timeout)
    for line in result.stdout.splitlines()[-_SHOWN_LINES:]:
        announce(Output(node.name, line))
    if result.code:
        outcome = "ran out of time" if result.code == _TIMED_OUT else f"failed ({result.code})"
        raise GpuflowError(f"{node.name}: the recipe {title} {outcome}:\n{result.last_lines()}")
