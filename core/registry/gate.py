"""Decides whether a run's model becomes its job's champion."""

from __future__ import annotations

from datetime import UTC, datetime

from gpuflow.core.job.schema import runs_own_program
from gpuflow.core.progress import note
from gpuflow.core.registry.checks import bound_checks, comparison
from gpuflow.core.registry.judging import Scorer, judge, needs_scoring
from gpuflow.core.registry.versions import Promotion, Version, Versions
from gpuflow.core.result import Check, Status, Verdict
from gpuflow.core.run.run import Run
from gpuflow.core.store import keys
from gpuflow.training.formats.model import may_be_model


def pass_through_gate(run: Run, scorer: Scorer) -> Verdict:
    """Register the run's model as a version, judge it, and promote it if it passes.

    This is safe to repeat: a run gets at most one version, and is promoted at most once.
    """
    record, versions = run.record, Versions(run.store, run.record.name)
    has_weights = _has_weights(run)
    # A program that has only scores may keep its model elsewhere.
    if not has_weights and not record.metrics:
        return _without_model(run, versions.champion())
    while True:
        promotions = versions.promotions()
        if is_promoted(record.version, promotions):
            if record.verdict and record.verdict.passed:
                return record.verdict.model_copy(update={"held": None})
            return Verdict(passed=True)
        last = promotions[-1] if promotions else None
        champion = versions.get(last.version) if last else None
        if champion and not has_weights and versions.may_hold_model(champion):
            return _without_model(run, champion)
        if record.version is None:
            record.version = versions.add(draft_version(run)).version
            continue
        record.verdict = verdict = judge(run, champion, scorer)
        if not has_weights:
            verdict.warnings.append("this version holds scores, and no weights")
        if verdict.passed and not verdict.held:
            is_pinned = last is not None and last.pinned
            verdict.held = "pin" if is_pinned else "approval" if run.job.gate.approve else None
        run.save()
        if verdict.passed and not verdict.held:
            why = "; ".join(check.text for check in verdict.checks) or "there was nothing to check"
            if versions.promote(record.version, last, "gate", f"the gate, for {run.id}", why):
                return verdict
        elif versions.last_promotion() == last:
            return verdict
        note("The champion has changed meanwhile, so the model is judged again")


def is_promoted(version: int | None, promotions: list[Promotion]) -> bool:
    return any(each.version == version for each in promotions)


def status_after(run: Run, verdict: Verdict) -> Status:
    """Return the run's final status. With no model, only the job's own checks can reject it."""
    checks = verdict.checks if run.record.version else verdict.checks[1:]
    return "completed" if verdict.held or all(check.passed for check in checks) else "rejected"


def draft_version(run: Run) -> Version:
    return Version(
        version=0,
        run_id=run.id,
        created_at=datetime.now(UTC),
        metrics=run.record.metrics,
        data_version=run.record.data_version,
        fingerprint=run.record.fingerprint,
        is_script=runs_own_program(run.job),
    )


def champion_for_nodes(run: Run) -> Version | None:
    number = run.record.champion
    champion = Versions(run.store, run.record.name).get(number) if number else None
    is_used = champion and (run.job.train.warm_start or needs_scoring(run, champion))
    return champion if is_used else None


def _has_weights(run: Run) -> bool:
    return not runs_own_program(run.job) or may_be_model(run.store.sizes(run.key(keys.MODEL)))


def _without_model(run: Run, champion: Version | None) -> Verdict:
    if fingerprint := run.record.fingerprint:
        run.store.write(keys.run_without_model(run.record.name, fingerprint), run.id.encode())
    text = "no weights were saved, in $GPUFLOW_OUTPUT_DIR or as a checkpoint"
    gate, metrics = run.job.gate, run.record.metrics
    checks = [Check(passed=False, text=text), *bound_checks(gate, metrics)]
    if gate.compare and gate.compare.metric not in metrics:
        checks.append(comparison(gate.compare, metrics, {}))
    return Verdict(passed=False, checks=checks, champion=champion.version if champion else None)
