"""Decides whether a run's model becomes its job's champion."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime

from gpuflow.core.job.retraining import Compare, Gate
from gpuflow.core.job.schema import runs_own_program
from gpuflow.core.progress import note
from gpuflow.core.registry.versions import Version, Versions
from gpuflow.core.result import Check, Verdict
from gpuflow.core.run.run import Run

# So that 0.3 - 0.1 counts as 0.2.
_ROUNDING = 1e-12


class CannotScore(Exception):
    """The champion does not run on this run's held-out data."""


# Scores a champion on the run's held-out data.
Scorer = Callable[[Version], dict[str, float]]


def pass_through_gate(run: Run, scorer: Scorer) -> Verdict:
    """Safe to repeat: a run gets one version, and is promoted at most once."""
    record, versions = run.record, Versions(run.store, run.record.name)
    own = versions.add(
        Version(
            version=0,
            run_id=run.id,
            created_at=datetime.now(UTC),
            metrics=record.metrics,
            data_version=record.data_version,
            fingerprint=record.fingerprint,
            is_script=runs_own_program(run.job),
        )
    )
    record.version = own.version
    while True:
        promotions = versions.promotions()
        if any(each.version == own.version for each in promotions):
            was_passed = record.verdict is not None and record.verdict.passed
            return record.verdict if record.verdict and was_passed else Verdict(passed=True)
        last = promotions[-1] if promotions else None
        champion = versions.get(last.version) if last else None
        record.verdict = _judge(run, champion, scorer)
        run.save()
        if record.verdict.passed:
            if versions.promote(own.version, after=last, by="gate"):
                return record.verdict
        elif versions.last_promotion() == last:
            return record.verdict
        note("The champion has changed meanwhile, so the model is judged again")


def needs_scoring(run: Run, champion: Version) -> bool:
    """Whether the comparison takes scores that the champion's own run has not recorded."""
    return (
        run.job.gate.compare is not None
        and not (champion.is_script or runs_own_program(run.job))
        and champion.data_version != run.record.data_version
    )


def champion_for_nodes(run: Run) -> Version | None:
    number = run.record.champion
    champion = Versions(run.store, run.record.name).get(number) if number else None
    is_used = champion and (run.job.train.warm_start or needs_scoring(run, champion))
    return champion if is_used else None


def bound_checks(gate: Gate, metrics: dict[str, float]) -> list[Check]:
    checks = []
    for bounds, words, sign in ((gate.min, "at least", 1), (gate.max, "at most", -1)):
        for name, bound in bounds.items():
            has = f"is {metrics[name]:.6g}" if name in metrics else "was not reported"
            passed = name in metrics and sign * (metrics[name] - bound) >= 0
            checks.append(Check(passed=passed, text=f"{name} {has}, and must be {words} {bound:g}"))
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


def _judge(run: Run, champion: Version | None, scorer: Scorer) -> Verdict:
    compare, metrics = run.job.gate.compare, run.record.metrics
    verdict = Verdict(passed=False, checks=bound_checks(run.job.gate, metrics))
    if champion is not None:
        verdict.champion, verdict.champion_metrics = champion.version, champion.metrics
        is_builtin = not (champion.is_script or runs_own_program(run.job))
        verdict.same_data = is_builtin and champion.data_version == run.record.data_version
        try:
            if needs_scoring(run, champion):
                verdict.champion_metrics, verdict.same_data = scorer(champion), True
            if compare:
                verdict.checks.append(comparison(compare, metrics, verdict.champion_metrics))
        except CannotScore as error:
            text = f"the champion cannot be scored on this run's data: {error}"
            verdict.checks.append(Check(passed=False, text=text))
    elif compare and compare.metric not in metrics:
        # As champion, it would be one that no later model could be compared with.
        verdict.checks.append(comparison(compare, metrics, {}))
    verdict.passed = all(check.passed for check in verdict.checks)
    return verdict
