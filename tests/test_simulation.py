"""Seeded runs with faults. To replay one: GPUFLOW_TEST_SEED=615 pytest -k replay -s tests"""

import copy
import os
from collections import Counter

import pytest

from support.simulation.wiring import simulating
from support.simulation.world import FAULTS, Fault

BATCH = 250
IN_CI, IN_CHAOS = 2_000, 100_000


@pytest.fixture
def play():
    with simulating() as play:
        yield play


def story(seed, world):
    return "\n".join([f"Seed {seed}:", *world.lines])


def batches():
    long = [
        pytest.param(at, marks=pytest.mark.chaos) for at in range(IN_CI, IN_CI + IN_CHAOS, BATCH)
    ]
    return [*range(0, IN_CI, BATCH), *long]


@pytest.mark.slow
@pytest.mark.parametrize("first", batches())
def test_no_rule_is_broken_whatever_the_faults(play, first):
    played = Counter()
    for seed in range(first, first + BATCH):
        world = play(seed)
        assert not world.rules.breaches, story(seed, world)
        played.update(world.played)
    assert played.total() > BATCH and len(played) > len(set(FAULTS)) - 2


def test_a_seed_replays_step_for_step(play):
    for seed in [int(os.environ.get("GPUFLOW_TEST_SEED", 0)), *range(1, 20)]:
        first, again = play(seed), play(seed)
        if str(seed) == os.environ.get("GPUFLOW_TEST_SEED"):
            print(story(seed, first))
        assert (first.played, first.now, first.steps) == (again.played, again.now, again.steps)
        assert not first.rules.breaches, story(seed, first)


def pause(before):
    return Fault("pause", before, seconds=900)


# Seeds whose store is a folder. With the second, a reaper runs every five minutes.
ALONE, REAPED = 3, 28
WEIGHTS, DESCRIPTION = "create .*/model/model.pt", "create .*/model/gpuflow.json"
SAVE = "create .*/checkpoints/.*/save"
RACES = {
    "a salvage is not taken for training": (ALONE, [Fault("reboot", SAVE, 1), pause(SAVE)]),
    "a late description finds its files": (REAPED, [pause(DESCRIPTION), Fault("lost node")]),
    "a late description completes no other model": (REAPED, [pause(DESCRIPTION), pause(WEIGHTS)]),
    "a late delete spares the next model": (
        REAPED,
        [pause("create .*/model/metrics"), pause("delete .*/model$")],
    ),
    "a late delete spares a late description": (
        REAPED,
        [pause(DESCRIPTION), pause("delete .*/model$")],
    ),
    "a late upload spares the next model": (REAPED, [pause(WEIGHTS)]),
    "a late upload spares the next checkpoint": (REAPED, [pause(SAVE)]),
}


@pytest.mark.parametrize("race", RACES)
def test_a_rare_race_breaks_no_rule(play, race):
    seed, faults = RACES[race]
    world = play(seed, copy.deepcopy(faults))
    assert world.kind == "folder"
    assert world.played[: len(faults)] == [each.name for each in faults], story(seed, world)
    assert not world.rules.breaches, story(seed, world)


def nothing(*_, **__):
    return None


# What is taken out, what stands in its place, and the rule that then has to be broken.
SAFEGUARDS = {
    "the fence": ("training.runner.fence.FencedStorage.require_current", nothing, "one owner"),
    "the wait for the only copy": (
        "infra.attempts.follow.require_expendable",
        nothing,
        "only copy",
    ),
    "the disk kept at the deadline": (
        "infra.targets.machines.cloud.target.keeps_disk_at_deadline",
        nothing,
        "only copy",
    ),
    "the wait for a lagging listing": ("infra.targets.billing.sweep.SETTLE_SECONDS", 0, "billing"),
    "the check of the lease": ("core.run.lease.Lease.raise_if_lost", nothing, "one owner"),
    "the look at earlier promotions": ("core.registry.gate.is_promoted", nothing, "promotion"),
    "the checkpoints that pruning keeps": (
        "training.formats.checkpoints.KEPT_CHECKPOINTS",
        0,
        "stored copy",
    ),
}


@pytest.mark.chaos
@pytest.mark.slow
@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_a_safeguard_that_is_taken_out_is_missed(play, monkeypatch, safeguard):
    name, stand_in, rule = SAFEGUARDS[safeguard]
    monkeypatch.setattr(f"gpuflow.{name}", stand_in)
    for seed in range(IN_CI):
        if any(each.startswith(rule) for each in play(seed).rules.breaches):
            return print(f"Without {safeguard}, seed {seed} breaks the rule: {rule}")
    pytest.fail(f"No seed misses {safeguard}")
