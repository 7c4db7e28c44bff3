"""Checks a model's scores, and its data against the champion's, for the gate."""

from __future__ import annotations

from collections.abc import Sequence

from gpuflow.core.job.retraining import Compare, Gate
from gpuflow.core.result import Check, ClassScores
from gpuflow.core.run.record import DataSummary
from gpuflow.core.units import count, listed, size
from gpuflow.training.formats.booleans import positions_in
from gpuflow.training.tasks.base import Task

# So that 0.3 - 0.1 counts as 0.2.
_ROUNDING = 1e-12
# With fewer held-out samples, one of them moves a score by more than 0.1, or 0.03 for all.
FEW_OF_A_CLASS, FEW_IN_ALL = 10, 30
# A class's size varies more than the whole's, and a small class's by chance alone.
_CLASS_SHRINK, _LARGE_CLASS = 0.5, 20


def bound_checks(gate: Gate, metrics: dict[str, float]) -> list[Check]:
    checks = []
    for bounds, words, sign in ((gate.min, "at least", 1), (gate.max, "at most", -1)):
        for name, bound in bounds.items():
            has = f"is {metrics[name]:.6g}" if name in metrics else "was not reported"
            passed = name in metrics and sign * (metrics[name] - bound) >= 0
            checks.append(Check(passed=passed, text=f"{name} {has}, and must be {words} {bound:g}"))
    return checks


def floor_checks(task: Task, gate: Gate, metrics: dict[str, float]) -> list[Check]:
    """Check the task's own floors, apart from those that gate.min has replaced."""
    checks = []
    for name, (floor, fault) in task.floors.items():
        if name in metrics and name not in gate.min:
            text = f"{name} is {metrics[name]:.2g}, and must be at least {floor:g}"
            passed = metrics[name] >= floor
            checks.append(Check(passed=passed, text=text if passed else f"{fault}: {text}"))
    return checks


def comparison(compare: Compare, own: dict[str, float], champions: dict[str, float]) -> Check:
    name = compare.metric
    if name not in own:
        return Check(passed=False, text=f"{name} was not reported, and gate.compare needs it")
    if name not in champions:
        return Check(passed=False, text=f"the champion has no {name} to compare with")
    lead = (own[name] - champions[name]) * (1 if compare.better == "higher" else -1)
    slack = f", within {compare.tolerance:g}" if compare.tolerance else ""
    return Check(
        passed=lead + compare.tolerance >= -_ROUNDING,
        text=f"{name} is {own[name]:.6g}, and must be as {compare.better[:-2]} as the "
        f"champion's {champions[name]:.6g}{slack}",
    )


def class_checks(gate: Gate, per_class: Sequence[ClassScores]) -> list[Check]:
    checks = []
    for metric, floors in gate.per_class.items():
        if isinstance(floors, dict):
            for each in (each for each in per_class if each.name in floors):
                value, floor = getattr(each, metric), floors[each.name]
                has = f"is {value:.4g}" if each.samples else "has no held-out sample"
                text = f"the {metric} of {each.name} {has}, and must be at least {floor:g}"
                checks.append(Check(passed=value >= floor, text=text))
            continue
        scores = sorted((getattr(each, metric), each.name) for each in per_class if each.samples)
        below = [f"{name} ({value:.4g})" for value, name in scores if value < floors]
        found = f"it is less for {listed(below)}" if below else f"the lowest is {scores[0][0]:.4g}"
        text = f"each class's {metric} must be at least {floors:g}, and {found}"
        checks.append(Check(passed=not below, text=text))
    return checks


def data_checks(gate: Gate, own: DataSummary, champions: DataSummary) -> list[Check]:
    checks = []
    if own.classes and champions.classes and not gate.allow_lost_classes:
        lost = lost_classes(own, champions)
        text = (
            f"the champion knows {listed(lost)}, of which the data has nothing to train on. "
            "If that is meant, set gate.allow_lost_classes"
        )
        checks.append(
            Check(passed=not lost, text=text if lost else "no class of the champion is lost")
        )
    if gate.max_shrink == 1 or bool(own.classes) != bool(champions.classes):
        return checks
    if own.bytes is not None and champions.bytes:
        before, now = champions.bytes, own.bytes
        text = f"the data has {size(now)}, and the champion's had {size(before)}"
    elif before := sum(champions.samples.values()):
        now = sum(own.samples.values())
        things = count(now, "sample" if own.bytes is None else "file")
        text = f"the data has {things}, and the champion's had {before:,}"
    else:
        return checks
    remedy = ". If that is meant, raise gate.max_shrink"
    passed = 1 - now / before <= gate.max_shrink + _ROUNDING
    text += f". It may shrink by {gate.max_shrink:.0%}" + remedy * (not passed)
    checks.append(Check(passed=passed, text=text))
    share = max(gate.max_shrink, _CLASS_SHRINK)
    shrunk = [
        f"{name} (from {was:,} to {left:,})"
        for name, was in champions.classes.items()
        if was
        and was >= _LARGE_CLASS
        and (left := own.classes.get(name))
        and left < (1 - share) * was
    ]
    if shrunk and passed:
        text = f"the training samples of {listed(shrunk)} have shrunk by over {share:.0%}{remedy}"
        checks.append(Check(passed=False, text=text))
    return checks


def lost_classes(own: DataSummary, champions: DataSummary) -> list[str]:
    places = zip(champions.learnt, positions_in(own.learnt, champions.learnt), strict=True)
    return [name for name, at in places if at < 0]


def sample_warnings(data: DataSummary | None, per_class: Sequence[ClassScores]) -> list[str]:
    warnings = []
    if data and 0 < (held_out := data.samples.get("test", 0)) < FEW_IN_ALL:
        warnings.append(f"the scores rest on too few samples: only {held_out} are held out")
    few = [each for each in per_class if each.samples < FEW_OF_A_CLASS]
    few.sort(key=lambda each: (each.recall, each.samples))
    if few:
        names = [
            f"{each.name} ({count(each.samples, 'sample')}, recall {each.recall:.2g})"
            if each.samples
            else f"{each.name} (none)"
            for each in few
        ]
        warnings.append(
            f"too few samples are held out to trust the scores of {listed(names, 5)}. "
            "In precision, recall and f1, each class counts as much as any other"
        )
    return warnings
